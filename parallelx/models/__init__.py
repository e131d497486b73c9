"""Models and their inputs: configs, tiny twins, weights and batches."""
