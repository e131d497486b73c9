"""Re-exports the input types and helpers at their released import path, for tasks outside this package."""

from parallelx.data.batch import IGNORED_LABEL, batch_rows, batch_tokens, place
from parallelx.data.batch import ModelInputs as Batch
from parallelx.data.inputs import Inputs

__all__ = ["IGNORED_LABEL", "Batch", "Inputs", "batch_rows", "batch_tokens", "place"]
