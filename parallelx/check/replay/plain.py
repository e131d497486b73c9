"""The reference: the script's own module, unsplit and with its libraries' stock code, and the ranks' weights."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parallelx.check.pickled_module import Patch, attributes_restored
from parallelx.check.record import RecordedStep, WatchedCall
from parallelx.check.values import change_tensors, left_on_modules, tensors_in
from parallelx.data.batch import IGNORED_LABEL, Batch
from parallelx.errors import Unsupported, cause_of
from parallelx.models.calls import without_cache
from parallelx.models.structure import config_of, owner, set_adapter_state
from parallelx.models.weightless import constructing, fill_meta_buffers, parameters_on_meta
from parallelx.utils.trees import map_leaves
from parallelx.verdict.record.tensor_file import LazyTensors, Tensors
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Mode, Precision, ReferenceModel, in_precision, main_dtype
from parallelx.verdict.reference.reference import Reference
from parallelx.verdict.reference.size import ReferenceSize

# The entry of a call's inputs that has its record.
CALL = "the watched call"
# TRL's forward takes these, and then returns the labels' log-probabilities in place of the logits.
_FUSED_HEAD = ("fused_lm_head", "router_aux_loss_coef")


class CannotRun(Unsupported):
    """The plain model raises on what the script gave its own."""


def inputs_of(call: WatchedCall) -> dict[str, Any]:
    return call.inputs() | {CALL: call}


@dataclass
class PlainModel:
    """Builds one of the script's models as it was in one step. It gets only the `patches` that are named."""

    index: int
    step: RecordedStep
    folder: Path
    patches: tuple[Patch, ...] = ()

    def __post_init__(self) -> None:
        self.record = self.step.first.models[self.index]
        assert self.record.module is not None
        self.sent, self.parameters = self.record.module, self.step.parameters_of(self.index)
        self.calls = [call for rank in self.step.ranks for call in rank.calls if call.model == self.index]

    def weightless(self, place: Any = lambda tensor: tensor) -> Any:
        """The module, with its parameters on the meta device."""
        buffers = self.step.first.buffers[self.index]
        made: dict[int, nn.Parameter] = {}

        def tensor(name: str) -> torch.Tensor:
            if name in buffers:
                return buffers[name]()
            each = self.parameters[name]
            empty = torch.empty(each.weight.shape, dtype=each.dtype, device="meta")
            return made.setdefault(id(each), nn.Parameter(empty, each.trains))

        try:
            model = self.sent.build(tensor, place)
        except Exception as error:
            raise Unsupported(f"The unsplit {self.record.name} cannot be built ({cause_of(error)}).") from error
        if self.sent.swapped and all(patch.is_hook for patch in self.patches):
            self._put_stock_classes_back(model, tensor)
        return model

    @functools.cached_property
    def references(self) -> list[Reference]:
        """Those to try, from the one that needs most memory."""
        step, usage = self.step, self.step.first.usage
        device = torch.device(torch.device(usage.device).type if usage else "cpu")
        if step.first.uses_tf32:
            torch.set_float32_matmul_precision("high")
        example = next((call.inputs() for call in self.calls if call.path is not None), {})
        budgets = ReferenceSize(self.weightless(), example).budgets_for_script(device, step.dtype)
        factors = (self.record.setup.layout.get("tensor", 1), len(step.groups))
        build = functools.partial(ScriptModel, self)
        return [
            Reference(functools.partial(build, budget), step.dtype, step.rounding, budget, self.folder, factors)
            for budget in budgets
        ]

    def _put_stock_classes_back(self, model: nn.Module, tensor: Any) -> None:
        for prefix, _, stock in from_configs(model):
            for path, module in list(stock.named_modules(prefix=prefix)):
                own = {name for name, _ in module.named_parameters(path)}
                if path in self.sent.swapped and own == {
                    name for name in self.parameters if name.startswith(f"{path}.")
                }:
                    setattr(*owner(model, path), module)
                    for name in own:
                        setattr(*owner(model, name), tensor(name))


def from_configs(model: Any, seed: int = 0, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each outermost transformers model in it that its config alone can build: its name, itself, and that other."""
    if hasattr(type(model), "can_generate"):
        stock = None
        with contextlib.suppress(Exception), constructing(seed), parameters_on_meta():
            stock = type(model)(copy.deepcopy(model.config))
            fill_meta_buffers(stock)
        if stock is not None:
            yield prefix, model, stock
            return
    for name, child in model.named_children():
        yield from from_configs(child, seed, f"{prefix}.{name}".lstrip("."))


class ScriptModel(ReferenceModel):
    """Repeats a script's calls, and returns the tensors that each gave by their names."""

    def __init__(self, plain: PlainModel, budget: ReferenceBudget, precision: Precision) -> None:
        def place(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(budget.device, precision.dtype_for(tensor.dtype))

        model = in_precision(plain.weightless(place), plain.step.first.buffers[plain.index], precision)
        weights = {name: each.weight for name, each in plain.parameters.items()}
        super().__init__(model, weights, main_dtype(model), precision, budget, plain.folder)
        self._plain, self._place = plain, place
        self._with_patches = plain.sent.apply(list(plain.patches), model, place)
        self.entries = {call.path for call in plain.calls if call.path}
        # Whether the graph is to show the loss, which matters more than to round as the ranks do.
        self.shows_loss = precision.is_truth

    def set_mode(self, mode: Mode) -> None:
        """Each call brings its own mode."""

    def call(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        watched: WatchedCall = inputs[CALL]
        if watched.path is None:
            return {name: self.model.get_parameter(name) for name in watched.seeds}
        module, self.mode = self.model.get_submodule(watched.path), Mode(autocast=watched.autocast)
        given = self.own_copy({name: value for name, value in inputs.items() if name != CALL})
        with self.running(), attributes_restored(self.model), self._with_patches(), self._default_dtype():
            self._take_state(watched)
            with watched.draws.repeating():
                outputs = tensors_in(self._run(module, given, watched.inputs.positional))
            return outputs | {name: getattr(*slot) for name, slot in left_on_modules(module).items()}

    def _take_state(self, watched: WatchedCall) -> None:
        set_adapter_state(self.model, copy.deepcopy(watched.state))
        for name, read in watched.buffers.items():
            setattr(*owner(self.model, name), self._place(read()))
        for (name, attribute), stored in watched.carried.items():
            values = map_leaves(lambda read: None if read is None else self._place(read()), stored)
            vars(self.model.get_submodule(name))[attribute] = values

    def results(self, batch: dict[str, Any]) -> list[torch.Tensor]:
        return list(self.call(batch).values())

    def own_copy(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        # FSDP2 casts a model's inputs inside its call.
        is_cast = "FSDP2" in self._plain.record.setup.engine and self._dtype.itemsize == 2

        def placed(_: str, value: torch.Tensor) -> torch.Tensor:
            return self._place(value.to(self._dtype) if is_cast and value.is_floating_point() else value)

        return change_tensors(placed, copy.deepcopy(dict(inputs)))

    def take_gradients(self, scale: float) -> Tensors:
        """With the rounding of a communication hook, unless this is the truth."""
        dtype, ranks = self._plain.record.setup.hook_dtype, len(self._plain.step.groups)
        if dtype is None or self.precision.is_truth:
            return super().take_gradients(scale)
        exact = super().take_gradients(ranks)

        def rounded(name: str) -> torch.Tensor:
            return exact[name].to(dtype).to(exact[name].dtype) * (ranks / scale)

        return LazyTensors({name: functools.partial(rounded, name) for name in exact})

    def _run(self, module: nn.Module, given: dict[str, Any], positional: list[str]) -> Any:
        is_fused = "fused_lm_head" in given and all(patch.is_hook for patch in self._plain.patches)
        keywords = {name: each for name, each in given.items() if name not in positional}
        if is_fused:
            keywords = {name: each for name, each in keywords.items() if name not in _FUSED_HEAD}
        defaults = {name: each for name, each in without_cache(module).items() if name not in positional}
        output = module(*(given[name] for name in positional), **keywords | defaults)
        return self._fused_head(output, given) if is_fused and given["fused_lm_head"] else output

    def _fused_head(self, output: Any, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
        """What TRL's head returns, from the stock model's logits."""
        if inputs.get("support_ids") is not None:
            raise NotImplementedError("the stock head scores the whole vocabulary")
        labels = inputs["labels"][:, 1:] if inputs.get("shift_labels") is None else inputs["shift_labels"]
        logits = output["logits"][:, : labels.shape[1]]
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32)).mul(1 / self._plain.record.temperature)
        index = labels.clamp(min=0)[..., None]
        if self.shows_loss:
            own = wide.log_softmax(-1).gather(-1, index)[..., 0]
        else:
            # As in TRL, which rounds more than a softmax does.
            own = wide.gather(-1, index)[..., 0] - wide.logsumexp(-1)
        log_probs = own.masked_fill(labels == IGNORED_LABEL, 0)
        count = inputs.get("num_items_in_batch") or max(1, Batch(inputs).count("shifted labels"))
        found = {"loss": -log_probs.sum() / float(count), "log_probs": log_probs}
        if (router_loss := output.get("aux_loss")) is not None:
            own_coefficient = getattr(config_of(self.model).get_text_config(), "router_aux_loss_coef", 0.0)
            coefficient = own_coefficient if (given := inputs.get("router_aux_loss_coef")) is None else given
            found |= {"loss": found["loss"] + coefficient * router_loss, "aux_loss": router_loss}
        return found

    @contextlib.contextmanager
    def _default_dtype(self) -> Iterator[None]:
        """A script's own module may make tensors in that. transformers' models name their dtypes."""
        own = torch.get_default_dtype()
        if config_of(self.model) is None:
            torch.set_default_dtype(self.precision.dtype_for(self._plain.step.first.default_dtype))
        try:
            yield
        finally:
            torch.set_default_dtype(own)
