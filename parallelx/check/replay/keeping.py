"""Makes the kept record from the ranks' own. Weights, gradients and updates are the ranks'; the noise is replayed."""

import functools
import inspect
import math
import pickle
import types
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from parallelx.check.kept import (
    KeptParameter,
    KeptRow,
    KeptRun,
    KeptStep,
    KeptUpdate,
    RecordWriter,
    Values,
    sampling_probe,
    sketched,
)
from parallelx.check.pickled_optimizer import PickledOptimizer
from parallelx.check.record import Clip, MicroBatch, ParameterUpdate, RecordedStep, WatchedCall, WholeTensor
from parallelx.check.replay.forms import PlainForms
from parallelx.check.replay.plain import ScriptModel
from parallelx.check.replay.row_sketches import CallSketch
from parallelx.check.replay.rows import entering_calls
from parallelx.check.row_contents import RowContents, contents_of
from parallelx.models.settings import as_json, settings_with_effect
from parallelx.result import Result
from parallelx.utils.environment import versions_of
from parallelx.utils.optimizers import ELEMENTWISE, is_per_parameter
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.reference.reference import dtype_name

_LIBRARIES = ("torch", "transformers", "peft", "trl", "accelerate", "deepspeed", "bitsandbytes", "lightning")


@dataclass
class _Run:
    """One run of a plain model over a step's calls. Its gradients are sketches, under the step's names."""

    calls: dict[WatchedCall, CallSketch]
    gradients: dict[str, torch.Tensor]


@dataclass
class Keeper:
    """`forms` has, for each model, the form of it that the check has found to compute what the ranks do."""

    steps: list[RecordedStep]
    forms: dict[int, PlainForms]
    folder: Path
    _kept: dict[tuple, Values] = field(default_factory=dict)
    _known_attributes: dict[PickledOptimizer, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._writer = RecordWriter(self.folder)

    def write(self, result: Result, skipped: int) -> None:
        first = self.steps[0]
        skipped_rows: dict[int, list[str]] = {}
        for rank in first.ranks:
            for number, keys in rank.skipped_rows.items():
                skipped_rows.setdefault(number, []).extend(keys)
        settings: dict[str, Any] = {}
        for index in first.first.models:
            own = settings_with_effect(self.forms[index].plain(first).weightless())
            settings |= {f"model {index + 1}: {key}" if index else key: value for key, value in own.items()}
        setup = {"engine": result.config["backend"]["name"], "dtype": result.config["dtype"]}
        setup |= {f"{axis} ranks": size for axis, size in result.config["parallel"].items()}
        models = first.first.models.values()
        is_compiled = any(model.is_compiled for model in models)
        run = KeptRun(
            versions=versions_of(_LIBRARIES),
            setup=setup | {"micro-batches": len(first.micro_batches())},
            settings=settings,
            dropout={name: rate for model in models for name, rate in model.dropout.items()},
            batch_norms={name: kind for model in models for name, kind in model.batch_norms.items()},
            functional_dropout=None if is_compiled else sorted(self.steps[-1].first.functional_dropout),
            random_state=first.first.random_state,
            rounding=dtype_name(first.rounding),
            skipped=skipped,
            skipped_rows=skipped_rows,
            verdict=result.verdict,
            diagnoses=[each["fault"] for each in result.output.get("diagnoses", [])],
            failures={check.name: check.where for check in result.checks if not check.passed},
            steps=[self._step(step) for step in self.steps],
            probe=sampling_probe(),
        )
        self._writer.finish(run)

    def _step(self, step: RecordedStep) -> KeptStep:
        batches = step.micro_batches(with_cleared=False, with_idle=True)
        calls = [call for batch in batches for call in batch.calls]
        truth, noisy = _Run({}, {}), _Run({}, {})
        for index in step.first.models:
            work = functools.partial(_replay, step, index, [call for call in calls if call.model == index])
            for run, own in zip((truth, noisy), self.forms[index].twice(step, work), strict=True):
                run.calls |= own.calls
                run.gradients |= own.gradients
        rows = []
        for batch in batches:
            for call in filter(truth.calls.__contains__, entering_calls(batch)):
                contents = contents_of(call.tensors(), truth.calls[call].is_target)
                rows += [
                    self._row(row, contents, batch, call, truth.calls[call], noisy.calls[call]) for row in contents
                ]
        buffers = {
            f"model {index + 1}: {name}" if index else name: self._values(each)
            for index, own in step.first.buffers.items()
            for name, each in own.items()
        }
        clipping = list(dict.fromkeys(map(_described, step.first.clips)))
        return KeptStep(rows, self._parameters(step, truth, noisy), buffers, clipping)

    def _row(
        self,
        row: RowContents,
        all_rows: list[RowContents],
        batch: MicroBatch,
        call: WatchedCall,
        truth: CallSketch,
        noisy: CallSketch,
    ) -> KeptRow:
        keep = self._writer.keep
        tokens = None if row.tokens is None else keep(row.tokens.int())
        labels = {name: keep(each) for name, each in row.labels.items()}
        kept = KeptRow(
            row.key, batch.label, tokens, labels, row.has_no_mask, has_own_loss=batch.backward.has_other_terms
        )
        # The noise may round a small gradient to zero, so the truth says which positions are targets.
        gradient, noisy_gradient, noisy.gradient = truth.gradient, noisy.gradient, truth.gradient
        outputs, noisy_outputs = truth.outputs(row), noisy.outputs(row)
        noisy.gradient = noisy_gradient
        if names := [name for name in outputs if name in noisy_outputs]:
            kept.modules, kept.outputs = names, keep(torch.stack([outputs[name] for name in names]).float())
            kept.output_noises = keep(torch.tensor([norm_of(outputs[name] - noisy_outputs[name]) for name in names]))
        if truth.logits is None:
            return kept
        targets, kept.positions, kept.width = truth.at_targets(gradient, row), truth.targets(row)[1], truth.width
        kept.targets = keep(targets.float())
        if len(targets) and noisy_gradient is not None and truth.is_target is not None:
            kept.target_noise = norm_of(truth.at_targets(noisy_gradient, row) - targets) / norm_of(targets)
            errors = truth.at_targets(noisy.logits, row) - truth.at_targets(truth.logits, row)
            kept.logit_noise = norm_of(errors) / math.sqrt(len(targets) * truth.width)
            kept.precision = max(torch.finfo(each.dtype).eps for seeds in call.seeds.values() for each in seeds)
            neighbours = [each for each in all_rows if each.index == row.index]
            if row is neighbours[0] and kept.positions is not None:
                inside = sum(len(truth.targets(each)[0]) for each in neighbours)
                kept.padding_targets = int(truth.is_target[row.index].sum()) - inside
        return kept

    def _parameters(self, step: RecordedStep, truth: _Run, noisy: _Run) -> dict[str, KeptParameter]:
        kept, norms = {}, {}
        for name, parameter in step.first.parameters.items():
            kept[name] = KeptParameter(self._values(parameter.weight))
            if parameter.gradient:
                gradient = step.first.gradient(name, clipped=False)
                kept[name].gradient, norms[name] = self._writer.values(gradient), norm_of(sketched(gradient))
                clips = (clip for clip in step.first.clips if name in clip.names and not clip.is_early)
                kept[name].clip_factor = math.prod(clip.factor for clip in clips)
            if parameter.update:
                kept[name].update = self._update(step, name, parameter.update)
        replayed = [name for name in norms if name in truth.gradients and name in noisy.gradients]
        # The script may have scaled its gradients after the backward.
        true_norm = math.hypot(*(norm_of(truth.gradients[name]) for name in replayed))
        scale = math.hypot(*(norms[name] for name in replayed)) / true_norm if true_norm else 1.0
        for name in replayed:
            kept[name].noise = self._writer.keep(((noisy.gradients[name] - truth.gradients[name]) * scale).float())
        return kept

    def _update(self, step: RecordedStep, name: str, update: ParameterUpdate) -> KeptUpdate:
        assert update.optimizer is not None and update.after is not None
        kind, state = pickle.loads(update.optimizer.kind), update.state_before
        later = (each.first.parameters.get(name) for each in self.steps[step.number : step.number + 1])
        after = next((each.weight for each in later if each), update.after)
        counters = {key: _plain(value) for key, value in (state.counters if state else {}).items()}
        return KeptUpdate(
            kind.__name__,
            kind in ELEMENTWISE,
            None if is_per_parameter(kind) else _checksum_of_code(kind),
            as_json(
                {key: _plain(value) for key, value in (self._attributes(update.optimizer) | update.settings).items()}
            ),
            update.has_state,
            {key: float(value) for key, value in counters.items() if isinstance(value, int | float)},
            {key: self._writer.sample(read()) for key, read in ((state and state.tensors) or {}).items()},
            self._values(after).sample,
        )

    def _attributes(self, pickled: PickledOptimizer) -> dict[str, Any]:
        """The settings that an optimizer keeps on itself, and not in its groups."""
        if pickled not in self._known_attributes:
            own = vars(pickled.build({}, {})).items()
            plain = {key: each for key, each in own if type(each) in (bool, float, str) and not key.startswith("_")}
            self._known_attributes[pickled] = plain
        return self._known_attributes[pickled]

    def _values(self, tensor: WholeTensor) -> Values:
        """A weight that has not changed is kept once."""
        assert tensor.stored is not None
        key = tensor.stored.offset, tensor.shape, tensor.dtype
        if key not in self._kept:
            self._kept[key] = self._writer.values(tensor())
        return self._kept[key]


def _replay(step: RecordedStep, model: int, calls: list[WatchedCall], plain: ScriptModel) -> _Run:
    sketches = {call: CallSketch.of(plain, call, step.factor, step.replay_scale) for call in calls}
    gradients, names = plain.take_gradients(step.replay_scale), step.updated_names(model)
    return _Run(sketches, {names[name]: sketched(gradients[name]) for name in gradients if name in names})


def _checksum_of_code(kind: type) -> int:
    """It is the same wherever the class stands in its file, under one version of Python."""

    def parts(code: types.CodeType) -> list[Any]:
        constants = (each for each in code.co_consts if isinstance(each, int | float | types.CodeType))
        return [code.co_code, code.co_names, *(parts(e) if isinstance(e, types.CodeType) else e for e in constants)]

    functions = (inspect.unwrap(each) for each in vars(kind).values() if isinstance(each, types.FunctionType))
    return zlib.crc32(repr([parts(each.__code__) for each in functions]).encode())


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _described(clip: Clip) -> str:
    if clip.norm is None:
        return f"each value to {clip.limit:g}"
    kind = "norm" if clip.norm_type == 2 else f"{clip.norm_type:g}-norm"
    return f"to a {kind} of {clip.limit:g}" + (" between micro-batches" if clip.is_early else "")
