"""DeepSpeed's Ulysses on the context axis."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallelx.backends.deepspeed.settings import DeepSpeedSettings
from parallelx.backends.deepspeed.training import TrainingEngine
from parallelx.backends.engine import part_count, refusing
from parallelx.data.batch import IGNORED_LABEL, batch_rows
from parallelx.errors import Unsupported
from parallelx.jobs.job import Job
from parallelx.parallel.context.partition import with_backward
from parallelx.parallel.mesh import Mesh
from parallelx.utils.hooks import forward_of


def check_ulysses(job: Job) -> None:
    layout, config = job.config.parallel, job.model.config
    shapes = {tuple(batch["input_ids"].shape) for batch in job.workload.batches if "input_ids" in batch}
    parts = layout.data * part_count(job)
    limits = {
        "cannot generate": job.workload.prompts is not None,
        "takes only decoders of text": config.is_encoder_decoder or not job.model.model_class.can_generate(),
        "cannot be combined with AutoTP or a pipeline here": layout.tensor > 1 or layout.pipeline > 1,
        "needs lengths that the context ranks divide": any(length % layout.context for _, length in shapes),
        "needs as many rows in every micro-batch": any(rows % parts for rows, _ in shapes),
    }
    if limit := next((limit for limit, applies in limits.items() if applies), None):
        raise Unsupported(f"DeepSpeed's Ulysses {limit}; use backend=torch.")


class UlyssesEngine(TrainingEngine):
    """The model is called with whole rows, of which each rank runs consecutive positions."""

    title = "DeepSpeed's Ulysses"

    def __init__(self, deepspeed: Any, job: Job, mesh: Mesh, settings: DeepSpeedSettings, model: Any) -> None:
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

        rows = batch_rows(job.workload.example) // (mesh.data.size * part_count(job))
        with refusing(f"{self.title} cannot take {type(model).__name__}"):
            self.mpu = UlyssesSPAttentionHF.register_with_transformers(
                model, model.config._attn_implementation, mesh.context.size, rows
            )
        model.forward = functools.wraps(model.forward)(functools.partial(self._forward, forward_of(model)))
        super().__init__(deepspeed, job, mesh, settings, model)
        self.forward_microbatches = part_count(job)

    def _forward(self, forward: Callable, /, *, input_ids: torch.Tensor, labels: Any = None, **inputs: Any) -> Any:
        """Run this rank's positions, and return the whole sequence's logits and loss.

        Ulysses needs positions given, labels shifted before the cut, and each rank's loss weighted by its targets.
        """
        group = self.mesh.context
        positions = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
        inputs = {"position_ids": positions, "input_ids": input_ids} | inputs
        if labels is not None:
            inputs["labels"] = inputs["shift_labels"] = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        own = {
            name: value.chunk(group.size, 1)[group.rank].contiguous() if isinstance(value, torch.Tensor) else value
            for name, value in inputs.items()
        }
        output = forward(**own)
        output["logits"] = torch.cat(list(group.all_gather(output["logits"].detach().contiguous())), 1)
        if labels is not None:
            targets, total = ((each["labels"] != IGNORED_LABEL).sum() for each in (own, inputs))
            term = output["loss"].where(targets > 0, 0) * targets / total
            # The engine sums these ranks' gradients, so each differentiates only its own term.
            output["loss"] = with_backward(term, lambda each: group.all_reduce(each.clone()), torch.clone)
        return output

    def computes(self, module: str) -> bool:
        """False for all: inside the model, a rank has only its own positions."""
        return False
