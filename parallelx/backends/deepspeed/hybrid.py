"""DeepSpeed's hybrid engine, which swaps inference kernels in whenever the model leaves training mode."""

from typing import Any

from parallelx.backends.deepspeed.settings import Settings
from parallelx.backends.deepspeed.training import TrainingEngine
from parallelx.backends.refusals import refusing
from parallelx.jobs.job import Job
from parallelx.parallel.mesh import Mesh


class HybridEngine(TrainingEngine):
    """One rank of DeepSpeed's hybrid engine. Its notes say whether any kernels were injected."""

    title = "DeepSpeed's hybrid engine"
    advice = "backend=deepspeed runs the same loop without kernel injection"

    def __init__(self, deepspeed: Any, job: Job, mesh: Mesh, settings: Settings, model: Any) -> None:
        super().__init__(deepspeed, job, mesh, settings, model)
        if injected := len(self.wrapper._inference_containers):
            with refusing(f"The kernels that {self.title} injects cannot run {type(model).__name__}", self.advice):
                self.generate(job.workload.prompts or {}, max_new_tokens=2, pad_token_id=job.workload.pad_token_id)
            self.notes.append(f"{self.title} injected its kernels into {injected} layers.")
        else:
            self.notes.append(
                f"{self.title} injected no kernels, as it has none for {type(model).__name__}: "
                "it used the model's own generate."
            )

    def set_training(self, training: bool) -> None:
        # Only `eval` swaps the kernels in; `train(False)` does not.
        (self.wrapper.train if training else self.wrapper.eval)()
        super().set_training(training)
