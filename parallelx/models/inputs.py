"""The released import path of the inputs that a task from outside is written against."""

from parallelx.data.batch import IGNORED_LABEL, batch_rows, batch_tokens, place
from parallelx.data.batch import ModelInputs as Batch
from parallelx.data.inputs import Inputs

__all__ = ["IGNORED_LABEL", "Batch", "Inputs", "batch_rows", "batch_tokens", "place"]
