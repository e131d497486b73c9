"""What makes the replay of torch's CUDA graphs safe, in training and in transformers' `generate`."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from parallelx.parallel.mesh import Mesh


def can_capture(mesh: Mesh) -> bool:
    """Whether CUDA graphs can be used. Ranks that share a GPU copy through the host, which cannot be captured."""
    return mesh.device.type == "cuda" and (mesh.tensor.size == 1 or mesh.tensor.uses_nccl)


def copy_gradients_out(model: nn.Module) -> None:
    """Give each parameter's first gradient memory of its own.

    Autograd would adopt the backward graph's output as `grad`, and the next replay would overwrite it.
    """

    def copied(parameter: nn.Parameter, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient.clone() if gradient is not None and parameter.grad is None else gradient

    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(functools.partial(copied, parameter))


def release_graphs() -> None:
    """Free every recorded graph. NCCL waits forever to destroy a communicator whose kernels a graph still holds."""
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()
    gc.collect()


def declare_compiled(model: Any, is_compiled: Callable[[], bool]) -> None:
    """Tell `generate` that its steps are compiled, without letting it compile them again.

    On CUDA it then launches each step before it has read whether the last one ended the text, so the host's work
    for a token overlaps the device's. That can run one step too many, so a call that returns its logits is left alone.
    """

    def criteria(_arguments: dict[str, Any], settings: GenerationConfig) -> bool:
        return is_compiled() and not settings.return_dict_in_generate

    model._valid_auto_compile_criteria = criteria
    model.get_compiled_call = lambda _settings: model.__call__
