"""Makes a `backward()` that a script starts on a tensor-parallel model's output a call of that model.

One rank's exception in it then reaches all. autograd has no hook for a backward that fails, so this wraps torch's
function. A backward that reaches no such output runs as it would have.
"""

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
    """Returns the output of a forward that has recorded its gradients."""
    if model.mesh.world.size > 1 and (nodes := graph_nodes(output)):
        _install()
        make_hooks_whole(model)
        for node in nodes:
            node.metadata[_MODEL] = weakref.ref(model)
    return output


@functools.cache
def _install() -> None:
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
