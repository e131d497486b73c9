"""A split model in a user's hands. No reference watches it, so it refuses what would be silently wrong."""

import contextlib
from pathlib import Path
from typing import Any, NoReturn

import torch

from parallelx.checkpoint.state import save_checkpoint
from parallelx.data import splitting
from parallelx.data.batch import IGNORED_LABEL, ModelInputs, batch_rows
from parallelx.errors import UserError
from parallelx.models.weights import HeldWeights
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.model import ParallelModel
from parallelx.planning.plan import Plan
from parallelx.planning.sketch import Sketch

# These bring no parameter into play that the example's forward did not.
_HARMLESS = {"labels", "start_positions", "end_positions", "attention_mask", "position_ids", "token_type_ids"}
_HARMLESS |= {"decoder_input_ids", "decoder_attention_mask"}
_PROBE_TOKENS = 16


class GuardedModel(ParallelModel):
    def __init__(
        self, module: Any, plan: Plan, mesh: Mesh, example: ModelInputs, *, activation_checkpointing: bool
    ) -> None:
        sketch = Sketch.of(module, example)
        super().__init__(module, plan, mesh, HeldWeights(module), activation_checkpointing=activation_checkpointing)
        self._sketch, self._planned_inputs = sketch, set(example)
        self._weighable: set[frozenset[str]] = set()
        if mesh.world.size > 1:
            module.save_pretrained = _refuse_to_save_a_share

    def forward(self, *, gather: bool = False, **inputs: Any) -> Any | None:
        batch = self._checked(inputs, divides=self._divides_rows)
        if "labels" in batch and self._divides_rows:
            self._learn_weighting(batch)
        return super().forward(gather=gather, **inputs)

    def generate(self, inputs: torch.Tensor | None = None, *, gather: bool = True, **arguments: Any) -> Any:
        given = {} if inputs is None else {self.module.main_input_name: inputs}
        self._checked(given | arguments, divides=self.mesh.data.size > 1)
        return super().generate(inputs, gather=gather, **arguments)

    def step(
        self, batch: ModelInputs, *, accumulate: int = 1, autocast: torch.dtype | None = None, loss_scale: float = 1.0
    ) -> torch.Tensor:
        divides = self._divides_rows or accumulate > 1
        batch = self._checked(dict(batch), divides=divides)
        if divides:
            self._learn_weighting(batch)
        return super().step(batch, accumulate=accumulate, autocast=autocast, loss_scale=loss_scale)

    def save_pretrained(self, folder: Path | str) -> None:
        save_checkpoint(self, folder)

    @property
    def _divides_rows(self) -> bool:
        return self.mesh.data.size > 1 or self.mesh.pipeline.size > 1

    def _checked(self, inputs: dict[str, Any], *, divides: bool) -> ModelInputs:
        batch = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor) and value.ndim}
        if not batch:
            return batch
        for option, is_partial in (
            ("output_hidden_states", self.plan.pipeline),
            ("output_attentions", self.plan.pipeline or self.plan.tensor),
        ):
            if is_partial and inputs.get(option, getattr(self.module.config, option, False)):
                raise UserError(f"{option} would give only one rank's part under this layout. Turn it off.")
        if self.plan.pipeline and (new := sorted(batch.keys() - self._planned_inputs - _HARMLESS)):
            raise UserError(f"The stages were planned without the input {new[0]}. Add it to example_inputs.")
        if divides and (odd := [name for name, value in batch.items() if len(value) not in (1, batch_rows(batch))]):
            raise UserError(f"{odd[0]} has neither one row nor one for each example, so the batch cannot be divided.")
        checksums = self.mesh.world.all_gather(_checksum(batch).to(self.mesh.device))
        if not torch.allclose(checksums, checksums[0], rtol=1e-9, atol=0, equal_nan=True):
            raise UserError(
                "The ranks were given different batches. Pass every rank the whole global batch: seed their data "
                "loaders alike, and use no DistributedSampler."
            )
        return batch

    def _learn_weighting(self, batch: ModelInputs) -> None:
        """Parts of a batch are weighted by their labels, which is right only if the loss is a mean over those.

        The sketch tells whether it is, and whether it skips each row's first label, as most decoders do.
        """
        if frozenset(batch) in self._weighable:
            return
        probe = _uneven_rows(batch, _PROBE_TOKENS)
        # Some inputs cannot be shortened.
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            return self._compare_losses(probe)
        self._compare_losses(_uneven_rows(batch, None))

    def _compare_losses(self, probe: ModelInputs) -> None:
        pieces = splitting.split_batch(probe, rank=0, ranks=1, pieces=2)
        whole, *losses = (float(self._sketch.run(part)["loss"]) for part in [probe, *(each.batch for each in pieces)])

        def error(shifted: bool) -> float:
            weights = [weight for _, weight in splitting.loss_weights(probe, pieces, shifted=shifted)]
            return abs(sum(weight * loss for weight, loss in zip(weights, losses, strict=True)) - whole)

        self._shifts_labels = probe.get("labels", torch.empty(0)).ndim == 2 and error(True) < error(False)
        if not error(self._shifts_labels) <= 2e-6 * abs(whole):
            raise UserError(
                f"The loss of {type(self.module).__name__} is not one mean over its labels or rows, so it cannot be "
                "computed in parts. Drop its auxiliary loss, or use a tensor-parallel layout without accumulation."
            )
        self._weighable.add(frozenset(probe))


def _uneven_rows(batch: ModelInputs, tokens: int | None) -> ModelInputs:
    """Three rows, of which the last has only two labels and the others have all."""
    rows = torch.tensor([0, 0, batch_rows(batch) - 1])
    probe = {name: value.cpu()[rows.clamp(max=len(value) - 1)] for name, value in batch.items()}
    if "input_ids" in probe:
        probe = {
            name: value[:, :tokens] if value.ndim == 2 and not value.is_floating_point() else value
            for name, value in probe.items()
        }
    if "labels" in probe and not probe["labels"].is_floating_point():
        probe["labels"] = labels = probe["labels"].clamp(min=0).contiguous()
        labels.view(3, -1)[2, 2:] = IGNORED_LABEL
    return probe


def _checksum(batch: ModelInputs) -> torch.Tensor:
    samples = [
        value.detach().flatten()[:: value.numel() // 2**16 + 1].double().cpu() for _, value in sorted(batch.items())
    ]
    values = torch.cat(samples).nan_to_num(0, 0, 0).abs()
    return (values @ torch.arange(1, len(values) + 1, dtype=torch.float64).sqrt()).view(1)


def _refuse_to_save_a_share(*_: Any, **__: Any) -> NoReturn:
    raise UserError("This is one rank's share of the model. Call save_pretrained on what parallelize returned.")
