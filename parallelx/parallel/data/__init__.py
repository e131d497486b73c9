"""The data axis: gradients averaged in buckets, or weights sharded by torch's FSDP2."""

from parallelx.parallel.data.axis import DataAxis
from parallelx.parallel.data.fsdp import local, scale_gradients, unshard

__all__ = ["DataAxis", "local", "scale_gradients", "unshard"]
