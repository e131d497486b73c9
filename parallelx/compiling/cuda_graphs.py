"""CUDA graphs: a backend that replays eager kernels, and what makes any replay safe."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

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


def replaying_eager_kernels(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable:
    """A dynamo backend that records a graph's own operators with torch's CUDA graph trees.

    It differs from torch's `cudagraphs` backend in taking weights and a static cache for inputs of fixed address.
    That one copies them into the graph at every call, and the cache back out.
    """
    from torch._dynamo.backends import cudagraphs
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop
    from torch._inductor.compile_fx import get_static_input_idxs
    from torch._inductor.cudagraph_utils import get_placeholder_info, log_cudagraph_skip_and_bump_counter
    from torch._inductor.utils import count_tangents

    obstacles: list[str] = []

    def compile_pass(
        module: torch.fx.GraphModule, examples: list[Any], *, is_backward: bool = False, is_inference: bool = False
    ) -> Callable:
        # Writes to inputs are left for the trees to judge, which know the static ones.
        if obstacle := cudagraphs.check_for_skip(module, len(examples)):
            obstacles.append(obstacle)
            log_cudagraph_skip_and_bump_counter(obstacle)
        # A backward's static inputs are what a recorded forward saved.
        if obstacles:
            return boxed_nop(module, examples)
        static = list(range(count_tangents(module))) if is_backward else get_static_input_idxs(0)
        options = {
            "device_index": cudagraphs.get_device_index(module),
            "is_backward": is_backward,
            "is_inference": is_inference,
            "stack_traces": cudagraphs.get_stack_traces(module),
            "placeholders": get_placeholder_info(module.graph),
            "mutated_input_idxs": tuple(cudagraphs.find_input_mutations(module.graph)),
        }
        return _recorded(boxed_nop(module, examples), static, options)

    return aot_autograd(
        fw_compiler=compile_pass,
        bw_compiler=functools.partial(compile_pass, is_backward=True),
        inference_compiler=functools.partial(compile_pass, is_inference=True),
        keep_inference_input_mutations=True,
    )(graph, inputs)


def _recorded(function: Callable, static_inputs: list[int], options: dict[str, Any]) -> Callable:
    """Hand a function to the trees at its first call. Only real inputs show them which ones are sizes."""
    from torch._inductor.cudagraph_trees import cudagraphify_impl

    replay: Callable | None = None

    def run(inputs: list[Any]) -> Any:
        nonlocal replay
        replay = replay or cudagraphify_impl(function, inputs, static_inputs, **options)
        return replay(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
