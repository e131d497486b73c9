"""Makes a `backward()` that a script starts on a tensor-parallel model's output a call of that model."""

import functools
import weakref
from typing import Any

import torch

from parallelx.frontend.parameter_hooks import make_hooks_whole
from parallelx.parallel.comm.recovery import can_recover
from parallelx.parallel.model import ParallelModel
from parallelx.utils.graphs import graph_nodes, nodes_behind

_MODEL = "parallelx model"


def prepare_backward(model: ParallelModel, output: Any) -> Any:
    """Mark `output`, so that a script's own `backward()` from it is a call of the model, which fails on all ranks."""
    if model.mesh.world.size > 1 and (nodes := graph_nodes(output)):
        _wrap_backward()
        make_hooks_whole(model)
        for node in nodes:
            node.metadata[_MODEL] = weakref.ref(model)
    return output


@functools.cache
def _wrap_backward() -> None:
    """autograd has no hook for a backward that fails. One that reaches no marked output runs as before."""
    start = torch.autograd.backward

    @functools.wraps(start)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not can_recover():
            mark = next((node.metadata[_MODEL] for node in nodes_behind(tensors) if _MODEL in node.metadata), None)
            if mark and (model := mark()) is not None:
                with model.together():
                    return start(tensors, *args, **kwargs)
        return start(tensors, *args, **kwargs)

    torch.autograd.backward = backward
