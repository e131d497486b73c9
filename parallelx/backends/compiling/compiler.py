"""Compiles a model in place, block by block or whole, and notices every call that ran no graph."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import Cache

from parallelx.backends.capturing.operators import Capture
from parallelx.backends.compiling import cuda_graphs, dynamo
from parallelx.backends.compiling.checks import Compilation
from parallelx.backends.compiling.support import can_compile_whole
from parallelx.backends.kept_cache import KeptCache
from parallelx.errors import Unsupported
from parallelx.jobs.job import Job
from parallelx.models.structure import block_names
from parallelx.parallel.matmul.deferred_weight_grads import keep_gradients_dense
from parallelx.parallel.matmul.in_graphs import use_in_graphs
from parallelx.parallel.matmul.kernels import stream_count
from parallelx.parallel.mesh import Mesh
from parallelx.utils.scopes import temporarily
from parallelx.utils.trees import leaves, map_tensors

_MODEL = "the model's forward"


class Compiler:
    """Compiles a rank's model in place, and reports whether compiled code really ran.

    It replaces `forward` and leaves `__call__` alone, where pipeline stages, FSDP and gradient hooks do their work.
    Identical blocks share one graph. A decoding step is too short to leave the code between blocks to Python, so it
    is compiled whole where the layout allows. The prompt, which fills the cache, runs eagerly. Only the whole model
    is ever a CUDA graph: identical blocks would share one, and each replay would overwrite the last block's output.
    """

    def __init__(self, model: nn.Module, job: Job, mesh: Mesh, *, only_blocks: bool = False) -> None:
        self._job, self._settings = job, job.config.compile
        self.blocks = block_names(model)
        self._can_capture = cuda_graphs.can_capture(mesh)
        if self._settings.name == "cudagraphs" and not self._can_capture:
            raise Unsupported("compile=cudagraphs needs a GPU for each tensor rank; choose compile=inductor.")
        self._decodes_whole = can_compile_whole(job.config.parallel) and not only_blocks
        self._is_whole = self._decodes_whole and (
            self._settings.whole or self._settings.name == "cudagraphs" or not self.blocks
        )
        self._is_eager = self._is_capturing = False
        self.has_cuda_graphs = False
        self._around_graph: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
        self.expect_prompt()
        self._has_prefilled = self._has_decoded = False
        # How often each graph has run.
        self._runs: list[int] = []
        self._total_runs = 0
        self._checked_runs: list[int] | None = None
        self._faults: dict[str, str] = {}

        dynamo.configure(len(self.blocks), ranks_must_agree=mesh.tensor.size > 1)
        if mesh.matmul.is_traced:
            dynamo.limit_fused_loops(stream_count(job.weight_dtype.itemsize))
        # A mode of inductor tunes its own kernels, and a decoding step has too few rows to gain.
        if self._settings.name == "inductor" and not self._settings.mode and job.workload.prompts is None:
            use_in_graphs(mesh.matmul)
        self._stopwatch = dynamo.Stopwatch(self._settings.timeout)
        for name in self.blocks:
            self._compile_block(name, model.get_submodule(name))
        self._compile_model(model)
        if self._is_whole:
            keep_gradients_dense(model)
        self._kept: KeptCache | None = None
        if self._decodes_whole and job.workload.prompts is not None and job.config.task.cache == "static":
            self._kept = KeptCache.keep(model, self.expect_prompt)
            cuda_graphs.declare_compiled(model, lambda: not self._is_eager)
        if job.trains and self._is_whole and self._wants_cuda_graphs(None):
            cuda_graphs.copy_gradients_out(model)

    def eager(self) -> contextlib.AbstractContextManager:
        return temporarily(self, _is_eager=True)

    @property
    def is_eager(self) -> bool:
        return self._is_eager

    @contextlib.contextmanager
    def capturing(self, capture: Capture) -> Iterator[None]:
        """Capture the kernels and operators that one call of the model runs in its graph.

        Dynamo's guards and the Python that calls the kernels take a fifth of a decoding step on a CPU.
        """
        before = self._total_runs
        with temporarily(self, _around_graph=capture.running), dynamo.wrapping_cpu_kernels(capture.as_kernel):
            yield
        if self._total_runs != before + 1 or dynamo.read_counters().graph_breaks:
            capture.obstacle = capture.obstacle or "the step is not one compiled graph"

    def is_outside_graphs(self, module: str) -> bool:
        """Whether a hook on the named module runs outside all compiled code, and so leaves it as it is."""
        if self._is_whole or (self._decodes_whole and self._job.workload.prompts is not None):
            return not module
        return not any(module.startswith(f"{block}.") for block in self.blocks)

    def end_checked_run(self) -> None:
        """Mark the end of the verified run. A graph that first runs later is unverified, and counts as a fault."""
        self._checked_runs = list(self._runs)
        if not self._total_runs:
            self._faults.setdefault(_MODEL, "no compiled graph ran")
        if self._has_prefilled and not self._has_decoded:
            self._faults.setdefault(_MODEL, "no decoding step ran, and the prompt is not compiled")

    def release(self) -> None:
        """Free the CUDA graphs, which must go before the process group does. The model cannot run afterwards."""
        if self.has_cuda_graphs:
            cuda_graphs.release_graphs()

    def report(self) -> Compilation:
        compilation = dynamo.read_counters()
        compilation.seconds, compilation.graphs = self._stopwatch.seconds, len(self._runs)
        compilation.faults |= self._faults
        if self._checked_runs is not None and sum(map(bool, self._runs)) > sum(map(bool, self._checked_runs)):
            compilation.faults["the timed run"] = "it ran a graph that the verified run did not"
        if dynamo.skipped_cuda_graphs() and self._settings.name == "cudagraphs":
            compilation.faults["CUDA graphs"] = "torch declined to capture a graph; the rank's log says why"
        elif dynamo.skipped_cuda_graphs():
            compilation.notes.append("Some compiled graphs ran without CUDA graphs; the rank's log says why.")
        elif self._asks_for_cuda_graphs and self._can_capture and not self.has_cuda_graphs:
            if self._settings.name == "cudagraphs":
                compilation.faults["CUDA graphs"] = "none was recorded, as the model has no static cache"
            else:
                compilation.notes.append("No CUDA graph was recorded: that takes compile.whole=true or a static cache.")
        return compilation

    def expect_prompt(self) -> None:
        """The next call with a cache fills it, even if that cache is the last call's."""
        self._filled_cache: Callable[[], object] = lambda: None

    def _compile_block(self, name: str, block: nn.Module) -> None:
        for module in block.modules():
            if module is not block and isinstance(vars(module).get("forward"), functools.partial):
                module.forward = _as_function(module.forward)
        forward = block.forward
        compiled = self._watched(name, forward)

        @functools.wraps(forward)
        def choose(*args: Any, **kwargs: Any) -> Any:
            # While the whole model is traced, a block is part of its graph.
            is_plain = torch.compiler.is_compiling() or self._is_eager
            return (forward if is_plain else compiled)(*args, **kwargs)

        block.forward = choose

    def _compile_model(self, model: nn.Module) -> None:
        forward = model.forward
        compiled = self._watched(_MODEL, forward)

        @functools.wraps(forward)
        def choose(*args: Any, **kwargs: Any) -> Any:
            cache = next((leaf for leaf in leaves(kwargs) if isinstance(leaf, Cache)), None)
            is_decoding = cache is not None and cache is self._filled_cache()
            if cache is not None:
                self._filled_cache = weakref.ref(cache)
                self._has_prefilled = True
                self._has_decoded |= is_decoding
            if self._is_eager or (cache is not None and not is_decoding):
                with self.eager():
                    return forward(*args, **kwargs)
            if not (self._is_whole or (is_decoding and self._decodes_whole)):
                return forward(*args, **kwargs)
            if not self._wants_cuda_graphs(cache):
                return compiled(*args, **kwargs)
            torch.compiler.cudagraph_mark_step_begin()
            self.has_cuda_graphs = True
            with temporarily(self, _is_capturing=True):
                # The next replay overwrites the graph's own outputs.
                return map_tensors(torch.clone, compiled(*args, **kwargs))

        model.forward = choose

    def _watched(self, name: str, forward: Callable) -> Callable:
        dynamic = None if self._shapes_vary else False
        # The lengths of a stream's later batches are not known, so its first graph must take any.
        is_streamed = self._job.config.task.traits.streams_data
        compiled = torch.compile(forward, backend=self._backend, dynamic=is_streamed or dynamic)

        def run(*args: Any, **kwargs: Any) -> Any:
            before = self._total_runs
            output = compiled(*args, **kwargs)
            if self._total_runs == before:
                self._faults.setdefault(name, "it ran eagerly, with no compiled graph")
            return output

        return run

    @functools.cached_property
    def _backend(self) -> Callable:
        """One object for all blocks, since dynamo shares a graph only under the same backend."""

        def backend(graph: Any, inputs: list[Any]) -> Callable:
            settings, index = self._settings, len(self._runs)
            compiled = dynamo.compile_graph(
                graph, inputs, backend=settings.name, mode=settings.mode, capture=self._is_capturing
            )
            self._runs.append(0)

            def counted(*args: Any) -> Any:
                self._runs[index] += 1
                self._total_runs += 1
                with self._around_graph():
                    return compiled(*args)

            return counted

        return backend

    def _wants_cuda_graphs(self, cache: object) -> bool:
        """Whether to capture a call of the whole model. A cache must keep its size and its addresses."""
        if cache is None:
            return self._can_capture and self._asks_for_cuda_graphs
        is_default = self._settings.name == "inductor" and not self._settings.mode
        is_kept = self._kept is not None and cache is self._kept.cache
        return self._can_capture and is_kept and (is_default or self._asks_for_cuda_graphs)

    @functools.cached_property
    def _asks_for_cuda_graphs(self) -> bool:
        name, mode = self._settings.name, self._settings.mode
        return name == "cudagraphs" or (name == "inductor" and dynamo.mode_uses_cuda_graphs(mode or "default"))

    @functools.cached_property
    def _shapes_vary(self) -> bool:
        """Whether to allow dynamic shapes. Static ones are faster, so only where the sizes keep changing."""
        if self._settings.name == "cudagraphs":
            # torch's backend does not see a symbolic size change, and would replay the graph of another size.
            return False
        workload = self._job.workload
        shapes = {tuple(value.shape for value in batch.values()) for batch in workload.batches}
        # Even a static cache counts its length in a Python number, where it has a sliding window.
        return len(shapes) > 1 or workload.prompts is not None


def _as_function(forward: Callable) -> Callable:
    """Dynamo knows a function by its code, but a partial by its identity, so that each block would compile anew."""
    return lambda *args, **kwargs: forward(*args, **kwargs)
