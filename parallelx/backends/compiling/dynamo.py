"""Everything that reads or sets torch's compiler below its public interface."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._inductor.config
from torch._dynamo import config, lookup_backend, utils

from parallelx.backends.compiling.checks import Compilation
from parallelx.errors import first_line
from parallelx.utils import progress
from parallelx.utils.scopes import temporarily

# Dynamo's names for code that it cannot trace. It breaks the graph there; anything else is an error.
_GRAPH_BREAKS = ("Unsupported", "UserError")


def configure(blocks: int, *, ranks_must_agree: bool) -> None:
    # Each process would time kernels for itself, and ranks that chose different ones would round differently.
    torch._inductor.config.deterministic |= ranks_must_agree
    # Blocks share their code, and so one limit, but those that index a cache by layer need a graph each.
    config.recompile_limit *= max(1, blocks)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, config.recompile_limit)
    # Otherwise a block with a hook inside, such as a patch adds, would run the graph of a block without it.
    config.skip_nnmodule_hook_guards = False
    # Each block's backward is a graph of its own already, so DDP can overlap its buckets unaided.
    config.optimize_ddp = False
    # Split layers remember their input during a call, which a recomputed forward need not repeat.
    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    utils.set_compilation_metrics_limit(sys.maxsize)


def limit_fused_loops(count: int) -> None:
    """Have inductor put at most this many loops that read the same input into one, on a CPU."""
    torch._inductor.config.cpp.max_horizontal_fusion_size = count


def compile_graph(graph: Any, inputs: list[Any], *, backend: str, mode: str | None, capture: bool) -> Callable:
    """Compile one of dynamo's graphs; with `capture`, into a CUDA graph."""
    if backend == "cudagraphs" and not capture:
        backend = "aot_eager"
    if backend != "inductor":
        return lookup_backend(backend)(graph, inputs)
    options = torch._inductor.list_mode_options(mode or "default") | {"triton.cudagraphs": capture}
    return lookup_backend(backend)(graph, inputs, config_patches=options)  # type: ignore[call-arg]


@contextlib.contextmanager
def wrapping_cpu_kernels(wrap: Callable[[Callable], Callable]) -> Iterator[None]:
    """Have the code that inductor has written call `wrap(kernel)` in the place of each of its C++ kernels."""
    from torch._inductor.codecache import PyCodeCache

    with contextlib.ExitStack() as undo:
        for module in PyCodeCache.modules:
            kernels = {name: wrap(value) for name, value in vars(module).items() if name.startswith("cpp_fused")}
            undo.enter_context(temporarily(module, **kernels))
        yield


def mode_uses_cuda_graphs(mode: str) -> bool:
    return bool(torch._inductor.list_mode_options(mode).get("triton.cudagraphs"))


class Stopwatch:
    """Times compiling, that of a backward included, and counts each compilation as progress for up to `patience`."""

    def __init__(self, patience: float) -> None:
        self.seconds, self._patience = 0.0, patience
        self._start, self._waiting = 0.0, contextlib.ExitStack()
        torch._dynamo.on_compile_start(self._begin)
        torch._dynamo.on_compile_end(self._end)

    def _begin(self, _: Any) -> None:
        self._start = time.perf_counter()
        self._waiting.enter_context(progress.waiting("compiling", at_most=self._patience))

    def _end(self, _: Any) -> None:
        self._waiting.close()
        self.seconds += time.perf_counter() - self._start


def skipped_cuda_graphs() -> int:
    return utils.counters["inductor"]["cudagraph_skips"]


def read_counters() -> Compilation:
    """What dynamo has done in this process so far."""
    frames = [frame for frame in utils.get_compilation_metrics() if frame.co_name]
    breaks = utils.counters["graph_break"]
    compilation = Compilation(
        graph_breaks=sum(breaks.values()),
        recompiles=sum(bool(frame.accumulated_cache_size) for frame in frames),
        cache_hits=utils.counters["inductor"]["fxgraph_cache_hit"],
    )
    if any("recompile limit" in reason for reason in utils.counters["unimplemented"]):
        compilation.faults["dynamo's recompile limit"] = "later calls ran eagerly; the rank's log names the function"
    for frame in frames:
        if frame.fail_type and frame.fail_type not in _GRAPH_BREAKS:
            compilation.faults.setdefault(
                str(frame.co_name), f"an error was suppressed ({frame.fail_type}: {first_line(frame.fail_reason)})"
            )
    if breaks:
        compilation.notes.append(f"The commonest graph break is: {first_line(breaks.most_common(1)[0][0])}.")
    if compilation.cache_hits:
        compilation.notes.append("Some graphs came from inductor's cache, so compiling them took less time.")
    return compilation
