"""Imports DeepSpeed and joins it to the ranks."""

import collections
import importlib.util
import os
from typing import Any

import torch

from parallelx.backends.refusals import refuse_shared_gpu
from parallelx.errors import UserError
from parallelx.parallel.mesh import Mesh


def import_deepspeed(device: str) -> Any:
    if importlib.util.find_spec("deepspeed") is None:
        raise UserError("DeepSpeed is not installed. Install it with: DS_BUILD_OPS=0 pip install deepspeed")
    if device == "cpu":
        # Read once, on import. Without it DeepSpeed takes any GPU that it finds.
        os.environ["DS_ACCELERATOR"] = "cpu"
    return importlib.import_module("deepspeed")


def start_deepspeed(mesh: Mesh, *, compiled_ops: bool) -> Any:
    """Import DeepSpeed, initialise it on the existing process group, and return the module."""
    refuse_shared_gpu(mesh, "DeepSpeed")
    deepspeed = import_deepspeed(mesh.device.type)
    if not compiled_ops:
        # Otherwise it runs the compiler to probe its ops, and on CPU builds its all-reduce, for over a minute.
        deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
    return deepspeed
