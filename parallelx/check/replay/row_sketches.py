"""Runs a call on the plain model, and sketches for each row its modules' outputs and the gradient at its targets.

The ranks' own outputs would not do for a kept record: which of them are recorded depends on how the batch was divided.
"""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from parallelx.check.kept import OUTPUT, signed_sums
from parallelx.check.record import WatchedCall
from parallelx.check.replay.plain import ScriptModel, inputs_of
from parallelx.check.row_contents import RowContents, main_input
from parallelx.models.structure import config_of
from parallelx.utils.internals import in_backward
from parallelx.verdict.record.recorder import main_output

_SUMS_FOR_A_POSITION, _SUMS_FOR_A_ROW = 16, 64


@dataclass
class CallSketch:
    """Each tensor has the call's rows, then its positions, and then a few sums of the vector at each."""

    # The rows and the length of the call's main input. One without positions has the length 0.
    rows: int
    length: int
    is_encoder_decoder: bool = False
    modules: dict[str, torch.Tensor] = field(default_factory=dict)
    # Of the logits, or in a model without any of the output that the loss reads.
    logits: torch.Tensor | None = None
    gradient: torch.Tensor | None = None
    width: int = 0

    @classmethod
    def of(cls, plain: ScriptModel, call: WatchedCall, factor: float, scale: float) -> "CallSketch":
        """The model's parameters get `scale` times the call's gradients. `factor` is that of `RecordedStep`."""
        given = call.tensors()
        main, mask = main_input(given), given.get("attention_mask")
        has_positions = main is not None and main.ndim > 1 and (mask is not None or not main.is_floating_point())
        shape = (0, 0) if main is None else (len(main), main.shape[1] if has_positions else 0)
        sketch = cls(*shape, getattr(config_of(plain.model), "is_encoder_decoder", False))
        heads = [each.get_output_embeddings() for each in plain.model.modules() if hasattr(type(each), "can_generate")]
        from_heads: list[torch.Tensor] = []

        def note(name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
            if not in_backward() and (value := main_output(output)) is not None:
                sketch._note_output(name, value)
                if any(module is head for head in heads):
                    from_heads.append(value)

        with contextlib.ExitStack() as hooks:
            for name, module in list(plain.model.named_modules())[1:]:
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
            outputs = plain.call(inputs_of(call))
        read = [outputs[name] for name in ("logits", *call.seeds, *outputs) if name in outputs]
        if (last := next((each for each in [*from_heads[-1:], *read] if each.ndim), None)) is not None:
            sketch._watch(last, scale)
        if names := [name for name in call.seeds if outputs[name].requires_grad]:
            seeds = [(call.seed(name).double() * factor * scale).to(outputs[name]) for name in names]
            torch.autograd.backward([outputs[name] for name in names], seeds)
        return sketch

    @property
    def is_target(self) -> torch.Tensor | None:
        return None if self.gradient is None else self.gradient.any(-1)

    def outputs(self, row: RowContents) -> dict[str, torch.Tensor]:
        """For each module whose output can be told from padding, one vector."""
        span, found = row.span, {}
        if span is not None and self.is_encoder_decoder:
            # These are no padding in the encoder or in the decoder.
            span = torch.arange(min(len(span), len(self.targets(row)[0])))
        for name, sums in self.modules.items():
            is_aligned = span is not None and (self.is_encoder_decoder or sums.shape[1] == self.length)
            if span is not None and is_aligned and 0 < len(span) <= sums.shape[1]:
                found[name] = sums[row.index, span]
            elif span is None or (sums.shape[1] == 1 and len(span) > 1):
                found[name] = sums[row.index]
        if len(at_targets := self.at_targets(self.logits, row)):
            found[OUTPUT] = at_targets
        return {name: signed_sums(each.flatten(), _SUMS_FOR_A_ROW) for name, each in found.items()}

    def targets(self, row: RowContents) -> tuple[torch.Tensor, list[int] | None]:
        """The row's positions that have a gradient: in the logits, and if that is known, among its own tokens."""
        if self.is_target is None:
            return torch.zeros(0, dtype=torch.long), None
        own = self.is_target[row.index]
        if row.span is None or self.is_encoder_decoder or len(own) != self.length:
            return own.nonzero()[:, 0], None
        return row.span[own[row.span]], own[row.span].nonzero()[:, 0].tolist()

    def at_targets(self, sums: torch.Tensor | None, row: RowContents) -> torch.Tensor:
        return torch.zeros(0, _SUMS_FOR_A_POSITION) if sums is None else sums[row.index, self.targets(row)[0]]

    def _note_output(self, name: str, value: torch.Tensor) -> None:
        if name not in self.modules and (sums := self._sums(value)) is not None:
            self.modules[name] = sums

    def _watch(self, last: torch.Tensor, scale: float) -> None:
        def note(gradient: torch.Tensor | None) -> None:
            if gradient is not None and (sums := self._sums(gradient)) is not None:
                self.gradient = sums / scale

        self.logits = self._sums(last)
        self.width = 0 if self.logits is None else last.numel() // self.logits.shape[:2].numel()
        if last.requires_grad:
            last.register_hook(note)

    def _sums(self, value: torch.Tensor) -> torch.Tensor | None:
        """None unless it runs along the rows."""
        if self.length > 1 and value.shape[:-1] == (self.rows * self.length,):
            value = value.unflatten(0, (self.rows, self.length))
        if len(value) != self.rows or not value.numel() or not value.is_floating_point():
            return None
        positions = value.shape[1] if self.length and value.ndim > 2 else 1
        return signed_sums(value.reshape(self.rows, positions, -1), _SUMS_FOR_A_POSITION)
