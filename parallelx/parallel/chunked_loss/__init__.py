"""A model's cross-entropy, computed in chunks on each rank's part of the vocabulary, without holding the logits."""

from parallelx.parallel.chunked_loss.logits import ChunkedLoss

__all__ = ["ChunkedLoss"]
