"""The batch, its sources, and its division among ranks and micro-batches."""
