"""Proves that a model's output and loss for a batch can be put together from those for its micro-batches."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode

from parallelx.data.batch import IGNORED_LABEL, TARGETS, Batch, ModelInputs
from parallelx.data.splitting import STALE_OUTPUTS, join_batches, join_outputs, split_batch
from parallelx.errors import UserError
from parallelx.models.randomness import batch_norms, set_training
from parallelx.models.structure import transformers_model
from parallelx.parallel.training.model_loss import ModelLoss, Reduction
from parallelx.planning.sketch import Sketch
from parallelx.utils.hooks import changing_hooks
from parallelx.utils.internals import LOSS_FUNCTION
from parallelx.utils.trees import named_tensors, tensors

_PROBE_TOKENS = 16
_PROBED_CLASSES = 16
_REDUCTIONS: tuple[Reduction, ...] = (*TARGETS, "sum")


class Division(NamedTuple):
    """How the model's loss reduces its rows, or why they must run together."""

    reduction: Reduction = "labels"
    obstacle: str | None = None


class Divisibility:
    """Runs three rows through the model's sketch, whole and in two micro-batches, once for each form of batch."""

    def __init__(self, model: Any, example: ModelInputs) -> None:
        """`model` is not split yet."""
        self._model, self._inner = model, transformers_model(model)
        self._sketch = Sketch.of(model, example)
        self._embeddings = [each for each in model.modules() if isinstance(each, torch.nn.Embedding)]
        self._known: dict[Hashable, Any] = {}
        self.accept_changes()

    def accept_changes(self) -> None:
        """Record the model's present `forward` and hooks as known. Any that come later are not in the sketch."""
        self._forward = vars(self._inner).get("forward")
        self._hooks = set(self._inner._forward_hooks)

    def forget(self) -> None:
        """Drop the answers so far. A batch that the model cannot run says nothing of others of its form."""
        self._known.clear()

    def of(self, batch: Batch) -> Division:
        """How the batch can be divided. The answer is kept for batches of the same form under the same settings."""
        if obstacle := self._obstacle(batch):
            return Division(obstacle=obstacle)
        settings = [_plain_attributes(each) for each in self._holders(self._inner)]
        has_own_function = LOSS_FUNCTION in vars(self._inner)
        key = repr([sorted((name, _form(value)) for name, value in batch.items()), settings, has_own_function])
        if key not in self._known:
            copy = transformers_model(self._sketch.model)
            for holder, values in zip(self._holders(copy), settings, strict=True):
                vars(holder).update(values)
            set_training(copy, self._inner.training)
            vars(copy).pop(LOSS_FUNCTION, None)
            # The user's function may keep state, and is always given the whole batch. What counts is how it is used.
            if has_own_function:
                vars(copy)[LOSS_FUNCTION] = _no_mean
            self._known[key] = self._prove(batch.to(torch.device("cpu")))
        return self._known[key]

    def needs_positions(self, batch: Batch) -> bool:
        """Whether rows like these need `position_ids` to keep their output when padding is put before them.

        Some models count positions from the first column, some by the mask, and some use only distances.
        """
        name = "input_ids" if batch.get("input_ids") is not None else "inputs_embeds"
        if ("positions", name) not in self._known:
            row = batch[name][:1, -_PROBE_TOKENS:].cpu()
            found = next((given for given in (False, True) if self._ignores_left_padding(name, row, given)), None)
            self._known["positions", name] = found
        if self._known["positions", name] is None:
            raise UserError(
                "This call must concatenate the data ranks' batches, and more padding on the left would change this "
                "model's output. Pad all ranks' batches to one length, or pad on the right."
            )
        return self._known["positions", name]

    def shifts_labels(self, batch: Batch) -> bool:
        """Whether the model's own loss never has a row's first label for a target."""
        return batch["labels"].ndim == 2 and self.of(batch).reduction == "shifted labels"

    def _ignores_left_padding(self, name: str, row: torch.Tensor, with_positions: bool) -> bool:
        config, length = self._inner.config, row.shape[1]
        own = Batch({name: row, "attention_mask": torch.ones(1, length, dtype=torch.long)}, config)
        longer = Batch({key: torch.cat([value, value], 1) for key, value in own.items()}, config)
        parts = [own, longer]
        if with_positions:
            parts = [each.with_options(position_ids=torch.arange(each[name].shape[1])[None]) for each in parts]
        # Eager attention's float32 softmax turns a float64 mask into NaN, but some models do not run wholly in float64.
        for precision in (_InFloat64, contextlib.nullcontext):
            with contextlib.suppress(Exception), precision():
                alone = tensors(self._run(own))[0]
                padded = tensors(self._run(join_batches(parts, pad_left=True).take(0, 1)))[0]
                if padded.shape != alone.shape:
                    padded = padded[:, -length:]
                return bool((padded - alone).norm() <= 1e-4 * alone.norm())
        return False

    def _obstacle(self, batch: Batch) -> str | None:
        """Why the batch must run whole, for the reasons that a run of the sketch would not show."""
        if any(norm.training for norm in batch_norms(self._model)):
            return "batch norm in training mode takes its statistics over all rows (put it in eval mode)"
        if any(table.scale_grad_by_freq and table.weight.requires_grad for table in self._embeddings):
            return "an embedding scales its gradient by how often a token occurs in the whole batch"
        new_hooks = set(changing_hooks(self._inner._forward_hooks)) - self._hooks
        if vars(self._inner).get("forward") is not self._forward or new_hooks:
            return "the model's forward was changed or hooked after parallelize (do that before)"
        positions = [batch[name] for name in ("start_positions", "end_positions") if batch.get(name) is not None]
        if "input_ids" in batch and any((each >= batch["input_ids"].shape[1]).any() for each in positions):
            return "the loss leaves out answers that lie past the end of their row"
        return None

    def _prove(self, batch: Batch) -> Division:
        why = "the model's output for a row depends on the others, or its loss is not a mean over labels or rows"
        # Some inputs cannot be shortened, and some models do not run wholly in float64.
        for tokens, precise in ((_PROBE_TOKENS, True), (None, True), (_PROBE_TOKENS, False), (None, False)):
            with contextlib.suppress(Exception), _InFloat64() if precise else contextlib.nullcontext():
                with _ClassWeights() as weights:
                    found = {self._find_reduction(probe, precise=precise) for probe in self._probes(batch, tokens)}
                reduction = None if len(found) > 1 or (weights.found and "labels" in batch) else found.pop()
                return Division(reduction) if reduction else Division(obstacle=f"{why} (pass a loss_fn instead)")
        return Division(obstacle="the model could not be tried on a few of its rows")

    def _probes(self, batch: Batch, tokens: int | None) -> list[Batch]:
        """The small batches to try. Rows with one label each are tried with many classes, which a loss may weigh."""
        first, labels = _uneven_rows(batch, tokens), batch.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or labels.numel() != batch.rows:
            return [first]
        classes = self._run(first)["logits"].shape[-1]
        starts = range(min(classes, _PROBED_CLASSES))
        return [first.with_options(labels=((torch.arange(3) + at) % classes).view_as(first["labels"])) for at in starts]

    def _find_reduction(self, probe: Batch, *, precise: bool) -> Reduction | None:
        whole = self._run(probe)
        microbatches = split_batch(probe, rank=0, ranks=1).microbatches(2)
        own_loss = ModelLoss(self._sketch.model, probe)
        with own_loss.deferred():
            results = [own_loss.result(microbatch, self._run(microbatch.batch)) for microbatch in microbatches]
        for reduction in _REDUCTIONS:
            own_loss.reduction = reduction
            for result, microbatch in zip(results, microbatches, strict=True):
                result["targets"] = own_loss.targets(microbatch)
            # Outputs that have no rows cannot even be concatenated.
            with contextlib.suppress(RuntimeError):
                if _matches(own_loss.join(results), whole, precise=precise):
                    return reduction
        return None

    def _run(self, batch: Batch) -> Any:
        # Some models write into their labels.
        return self._sketch.run({name: v.clone() if isinstance(v, torch.Tensor) else v for name, v in batch.items()})

    @staticmethod
    def _holders(model: Any) -> list[Any]:
        return [model, model.config, model.config.get_text_config()]


class _InFloat64(TorchFunctionMode):
    """Keeps in float64 what transformers computes in float32, so that a term with a tiny coefficient still shows."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [torch.float64 if value is torch.float32 else value for value in args]
        kwargs = {name: torch.float64 if value is torch.float32 else value for name, value in (kwargs or {}).items()}
        return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **kwargs)


class _ClassWeights(TorchFunctionMode):
    """Notices a mean that is divided by the weights of the labels' classes, which a few rows need not show."""

    found = False

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (cross_entropy, nll_loss) and kwargs["reduction"] == "mean":
            self.found |= kwargs["weight"] is not None or kwargs["ignore_index"] >= 0
        return func(*args, **kwargs)


def _uneven_rows(batch: Batch, tokens: int | None) -> Batch:
    """Three of the batch's rows. The last has only a few labels, and the others have all, even at padding."""
    probe = _three_rows(batch)
    is_text = "input_ids" in probe and not batch.media_names
    for name, value in probe.items():
        if is_text and isinstance(value, torch.Tensor) and value.ndim == 2 and not value.is_floating_point():
            probe[name] = value[:, :tokens].clone()
    mask: Any = probe.get("attention_mask")
    if is_text and mask is not None and mask.ndim == 2 and mask.shape[1] > 3:
        mask.fill_(1)[1, -1] = 0
    for name, kept in (("labels", 2), ("shift_labels", 3)):
        labels = probe.get(name)
        if isinstance(labels, torch.Tensor) and not labels.is_floating_point():
            # The lowest classes in turn, in case the loss treats one of them apart.
            classes = max(int(batch[name].max()) + 1, 2)
            probe[name] = labels = (torch.arange(labels.numel()) % classes).to(labels).view(labels.shape)
            labels.view(3, -1)[2, kept:] = IGNORED_LABEL
    for name in probe.keys() & {"start_positions", "end_positions"}:
        probe[name] = probe[name].clamp(max=1)
    return Batch(probe, batch.config)


def _three_rows(batch: Batch) -> ModelInputs:
    rows = [0, batch.rows // 2, batch.rows - 1]

    def select(name: str, value: Any) -> Any:
        if (dim := batch.row_dim(name)) is None:
            return value
        return [value[row] for row in rows] if isinstance(value, list) else value.index_select(dim, torch.tensor(rows))

    # A local batch that cannot be parted is still one of several.
    kept = {name: v for name, v in batch.items() if batch.row_dim(name) is not None or batch.is_option(name)}
    if not batch.indivisible:
        taken = [batch.take(row, row + 1) for row in rows]
        kept |= {name: join_outputs([each.get(name) for each in taken]) for name in batch.media_names}
    return {name: select(name, value) for name, value in kept.items()}


def _matches(joined: Any, whole: Any, *, precise: bool) -> bool:
    found = dict(named_tensors(joined))
    for path, expected in named_tensors(whole):
        if path[0] in STALE_OUTPUTS:
            continue
        if path not in found or found[path].shape != expected.shape:
            return False
        exact = 1e-9 if precise and expected.dtype == torch.float64 else 2e-6
        actual, expected = (each.double().nan_to_num(0, 0, 0) for each in (found[path], expected))
        if not (actual - expected).norm() <= (1e-4 if expected.ndim else exact) * expected.norm():
            return False
    return all(value.isfinite() for _, value in named_tensors(whole) if not value.ndim)


def _no_mean(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Stands in for a user's `loss_function`."""
    values = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
    return next(value for value in values if value.is_floating_point()).nan_to_num(0, 0, 0).tanh().norm()


def _plain_attributes(holder: Any) -> dict[str, Any]:
    """The settings that a user may change between steps, such as a coefficient."""
    is_plain = (type(None), bool, int, float, str)
    return {name: value for name, value in vars(holder).items() if isinstance(value, is_plain) and name[0] != "_"}


def _form(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {value.ndim}"
    return repr(value) if value is None or isinstance(value, bool) else type(value).__name__
