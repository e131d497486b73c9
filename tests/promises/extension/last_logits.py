"""A task and a backend from outside the package, which use the names that the docs show."""

from parallelx.backends.base import Backend, Engine
from parallelx.backends.engine import BaseEngine
from parallelx.data.batch import batch_rows, batch_tokens
from parallelx.data.inputs import Inputs
from parallelx.jobs.job import Job, Runner, Workload
from parallelx.models.whole import whole_model
from parallelx.parallel.mesh import Mesh
from parallelx.planning.plan import Plan
from parallelx.result import Check
from parallelx.tasks.base import Run, Task, Timed
from parallelx.verdict.evidence import Evidence


class LastLogits(Task):
    def workload(self, inputs: Inputs) -> Workload:
        return Workload([inputs.batch(*self.shape(), labels=False)])

    def observe(self, run: Run) -> None:
        runner: Runner = run.runner
        assert run.is_reference or run.reference_values is not None
        run.observation.record("last", runner.forward(run.job.workload.batches[0], gather=True).logits[:1, -1])

    def check(self, job: Job, evidence: Evidence) -> list[Check]:
        assert "last" in evidence.noise_run
        return [evidence.output("last")]

    def timed(self, run: Run) -> dict[str, Timed]:
        batch = run.job.workload.batches[0]
        return {"step": Timed(lambda: run.runner.forward(batch, gather=False), batch_tokens(batch), batch_rows(batch))}


class Averaging(Backend):
    def plan(self, config, meta_model, example):
        return Plan()

    def build(self, job: Job, mesh: Mesh) -> Engine:
        assert type(job.model.meta_model()) is job.model.model_class
        return AveragingEngine(job, mesh, whole_model(job.model, job.weight_dtype))


class AveragingEngine(BaseEngine):
    def backward(self, loss, *, is_last):
        (loss * self.loss_scale).backward()
        for parameter in self.model.parameters() if is_last else ():
            self.mesh.data.all_reduce(parameter.grad.div_(self.mesh.data.size))

    def update(self):
        self.notes[:] = [f"It stepped {type(self.optimizer).__name__}."]
        self.checks[:] = [Check("own check", True, None, None)]
        return super().update()
