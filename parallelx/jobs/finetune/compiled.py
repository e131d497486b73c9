"""Compiles a fine-tuning run's training steps, and lets no graph run that a verified step has not."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from parallelx.backends.compiling.checks import Compilation, check_compiled, compile_metrics
from parallelx.backends.compiling.compiler import Compiler
from parallelx.jobs.phases.rank import RankWorker
from parallelx.result import Result


class CompiledSteps:
    """The blocks are compiled for any length. Evaluations and samples run eagerly: they would need more graphs."""

    def __init__(self, worker: RankWorker) -> None:
        model = worker.engine.model
        self.compiler = Compiler(model, worker.job, worker.mesh)
        self._world, self._verifies = worker.mesh.world, worker.job.config.verify
        self._after_first_step: Compilation | None = None
        model.forward = functools.wraps(model.forward)(functools.partial(self._forward, model.forward))

    @contextlib.contextmanager
    def step(self, *, is_recorded: bool) -> Iterator[None]:
        """Only a step that will be verified may compile. In another, code that has no graph yet runs eagerly."""
        with torch.compiler.set_stance("default" if is_recorded or not self._verifies else "eager_on_recompile"):
            yield
        self._after_first_step = self._after_first_step or self.compiler.report()

    def add_to(self, result: Result) -> None:
        """Add the compiler's metrics, and the check that the first step ran graphs. All ranks call this together."""
        if self._after_first_step is None:
            return
        first, last = zip(*self._world.gather_objects((self._after_first_step, self.compiler.report())), strict=True)
        result.metrics |= compile_metrics(list(last))
        result.notes += last[0].notes
        check = check_compiled(list(first))
        if self._verifies or not check.passed:
            result.checks.append(check)
        if check.passed and any(each.faults for each in last):
            result.notes.append("Some later steps ran eagerly, as they needed a recompile outside a verified step.")

    def _forward(self, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if torch.is_grad_enabled() else self.compiler.eager():
            return forward(*args, **kwargs)
