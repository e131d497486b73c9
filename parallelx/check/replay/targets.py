"""Checks what the rows teach: faults in labels and packing, which one device would have as well.

The targets are those that the loss really had, as read from its graph, beside the tokens that the model was given.
"""

import dataclasses
import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from parallelx.check.loss_terms import Term
from parallelx.check.record import WatchedCall
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.losses import Loss
from parallelx.check.replay.plain import ScriptModel, inputs_of
from parallelx.check.values import change_tensors
from parallelx.data.batch import IGNORED_LABEL
from parallelx.jobs.reporting.text import count
from parallelx.models.structure import config_of, is_causal
from parallelx.result import Check
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.record.recorder import main_output

# The share of the targets that must be some token of the input, for the labels to count as lined up with it.
_LINED_UP = 0.9
# So many equal tokens at a row's end are padding.
_SHORTEST_PADDING = 3
# Stands for the first token of a decoder, until the config is at hand.
_START = -1
_WHOLE_NUMBERS = (torch.int64, torch.int32, torch.int16, torch.uint8, torch.uint16, torch.uint32)
_POSITIONS = re.compile(r"(\b|_)pos(itions?)?(\b|_ids)")
_NO_TOKENS = re.compile(f"mask|label|target|type_ids|grid|sizes|{_POSITIONS.pattern}")


@dataclass
class Rows:
    """One call's tokens. `targets` has what the model is to predict at each position, if that is known."""

    call: WatchedCall
    tokens: torch.Tensor
    mask: torch.Tensor | None = None
    positions: torch.Tensor | None = None
    targets: torch.Tensor | None = None
    # Whether the model has the positions along the first dim.
    is_transposed: bool = False
    # The path of the tokens among the call's arguments.
    name: str = ""
    # Whether its cross-entropy has more targets than there are rows.
    predicts_a_sequence: bool = False

    @classmethod
    def of(cls, loss: Loss, encoder_decoders: Container[int]) -> list["Rows"]:
        """`encoder_decoders` are the indices of such models, whose rows are taken to be their decoders'."""
        calls = (call for call in loss.batch.calls if not call.is_fed)
        texts = ((call, (_decoders_text if call.model in encoder_decoders else _texts_in)(call)) for call in calls)
        entered = [(call, own) for call, own in texts if own]
        # An embedding of positions takes whole numbers too.
        largest = max((own[0].tokens.numel() for _, own in entered), default=0)
        entered = [(call, own) for call, own in entered if own[0].tokens.numel() == largest or not call.path]
        rows = []
        for call, candidates in entered:
            terms = [(source, term) for source, term in loss.terms if source is call or len(entered) == 1]
            read = [each.with_targets(terms) for each in candidates]
            rows.append(next((each for each in read if each.predicts_ahead), read[0]))
        return rows

    def with_targets(self, terms: list[tuple[WatchedCall, Term]]) -> "Rows":
        """With the labels that line up best. A model may have further heads for the tokens after the next."""
        labels = [term.labels for _, term in terms if term.labels is not None]
        # A loss in chunks has them in several terms.
        if len(labels) > 1:
            labels += _joined(labels, len(self.tokens))
        lined_up = [each for own in labels if (each := self._by_position(own)) is not None]
        if not lined_up:
            found = (_labels_in_seeds(source, term) for source, term in terms[:1])
            lined_up = [each for own in found if own is not None and (each := self._by_position(own)) is not None]

        def fit(targets: torch.Tensor) -> int:
            return 2 * _matches(self.tokens, targets, 1) + _matches(self.tokens, targets, 2)

        is_sequence = any(term.kind == "labels" and term.targets > len(self.tokens) for _, term in terms)
        targets = max(lined_up, key=fit, default=None)
        return dataclasses.replace(self, targets=targets, predicts_a_sequence=is_sequence)

    def _by_position(self, labels: torch.Tensor) -> torch.Tensor | None:
        """The labels in the shape of the tokens. A loss that shifts them leaves out the last position."""
        rows, length = self.tokens.shape
        if length < 3 or labels.numel() not in (rows * length, rows * (length - 1)):
            return None
        by_row = labels.reshape(-1, rows).T if self.is_transposed else labels.reshape(rows, -1)
        return pad(by_row, (0, length - by_row.shape[1]), value=IGNORED_LABEL)

    @property
    def predicts_ahead(self) -> bool:
        """Whether most targets are the next token, or the one after."""
        if self.targets is None:
            return False
        return 2 * max(_matches(self.tokens, self.targets, ahead) for ahead in (1, 2)) > int(self.is_target.sum())

    def with_targets_moved(self, by: int) -> "Rows":
        assert self.targets is not None
        return dataclasses.replace(self, targets=pad(self.targets, (by, -by), value=IGNORED_LABEL))

    def with_start(self, token: int | None) -> "Rows":
        """With the token that an encoder-decoder puts before its decoder's."""
        if token is None:
            return self
        return dataclasses.replace(self, tokens=self.tokens.masked_fill(self.tokens == _START, token))

    def without_left_padding(self, pad_ids: set[int]) -> "Rows":
        """With a mask for the pad tokens that rows begin with, if the model got none."""
        is_padding = torch.isin(self.tokens, torch.tensor(sorted(pad_ids), dtype=torch.long)).cumprod(1).bool()
        return dataclasses.replace(self, mask=~is_padding) if self.mask is None and is_padding.any() else self

    @property
    def is_real(self) -> torch.Tensor:
        return torch.ones_like(self.tokens, dtype=torch.bool) if self.mask is None else self.mask.bool()

    @property
    def is_target(self) -> torch.Tensor:
        assert self.targets is not None
        return self.targets != IGNORED_LABEL

    def starts(self) -> torch.Tensor:
        """The places at which a document starts after another in the same row."""
        if self.positions is None:
            return torch.zeros_like(self.is_real)
        restarts = (self.positions.diff() < 0) & self.is_real[:, 1:] & self.is_real[:, :-1]
        # Padding may have the position 0 throughout.
        goes_on = pad(self.positions.diff()[:, 1:] == 1, (0, 1))
        return pad(restarts & goes_on, (1, 0))


def check_targets(rows: list[Rows], model: Any, findings: ScriptFindings) -> None:
    """`model` is the plain module, for its config."""
    config = config_of(model)
    causal = next((each for each in model.modules() if is_causal(each)), None)
    start_ids, pad_ids = _ids(config, None, "bos_token_id"), _ids(config, None, "pad_token_id")
    if getattr(config, "is_encoder_decoder", False):
        start: Any = getattr(config, "decoder_start_token_id", None)
        rows, start_ids = [each.with_start(start) for each in rows], start_ids | {start}
    rows = [each.without_left_padding(pad_ids - start_ids) for each in rows]
    known = [each for each in rows if each.targets is not None]
    _check_start_tokens(rows, start_ids, findings)
    if not (total := sum(int(each.is_target.sum()) for each in known)):
        if causal or any(each.predicts_a_sequence for each in rows):
            findings.note("The labels could not be aligned with the input tokens, so they were not checked.")
        return
    ahead = _check_shift(known, total, findings, is_decoder=bool(causal or getattr(config, "is_encoder_decoder", 0)))
    if ahead not in (None, 1) and not findings.has_passed("targets"):
        return
    predicts_next = ahead is not None
    # An accepted shift is undone, so that the other checks apply.
    known = [each.with_targets_moved((ahead or 0) - 1) if predicts_next else each for each in known]
    _check_padding(known, total, pad_ids, findings, ahead=int(predicts_next))
    if predicts_next:
        _check_stop_tokens(known, _ids(config, causal, "eos_token_id"), findings)
        if causal and all(each.is_target[:, :-1].equal(each.is_real[:, 1:] & each.is_real[:, :-1]) for each in known):
            findings.note("Every token is a target token, including any prompt's.")
    findings.add(Check("targets", True, None, None, detail=f"{count(total, 'label')} compared with the inputs"))


def _check_shift(rows: list[Rows], total: int, findings: ScriptFindings, *, is_decoder: bool) -> int | None:
    """How far ahead of its position the token is that each target equals. None if the targets are no such tokens."""
    shares = [sum(_matches(each.tokens, each.targets, ahead) for each in rows) / total for ahead in range(3)]
    # The last targets of a row have no token so far ahead in it.
    least = _LINED_UP * sum(int(each.is_target[:, :-2].sum()) for each in rows) / total
    if shares[2] >= least and shares[2] > 2 * max(shares[:2]) and total >= 8:
        seen = f"{shares[2]:.0%} of the labels are the token after the next, and {shares[1]:.0%} the next."
        findings.fail("targets", "the labels", "labels shifted twice", seen, size=shares[2])
        return 2
    if is_decoder and shares[0] >= _LINED_UP and shares[0] > 2 * shares[1]:
        seen = f"{shares[0]:.0%} of the labels equal the input token at their position, so the model learns to copy."
        findings.fail("targets", "the labels", "labels not shifted", seen, size=shares[0])
        return 0
    return 1 if shares[1] >= least and shares[1] > 0.5 else None


def _check_padding(rows: list[Rows], total: int, pad_ids: set[int], findings: ScriptFindings, *, ahead: int) -> None:
    """The first padding after a row may be learned as its stop token, so only what follows that counts."""
    learned, unmasked = 0, []
    for each in rows:
        assert each.targets is not None
        is_padding = ~pad(each.is_real[:, ahead:], (0, ahead), value=True) & ~each.is_real
        learned += int((is_padding & each.is_target).sum())
        if ahead and each.is_real.all():
            unmasked += [own for row in each.targets if len(own := row[row != IGNORED_LABEL])]
    learned = learned or _padding_at_ends(unmasked, pad_ids)
    if learned > 1:
        seen = f"{learned} of the {total} target tokens ({learned / total:.0%}) are padding."
        findings.fail("targets", "the labels", "padding learned", seen, size=learned / total)


def _padding_at_ends(rows: list[torch.Tensor], pad_ids: set[int]) -> int:
    """How many targets repeat a token at a row's end: the config's pad token, or one that is nowhere else."""
    runs = [(int(row[-1]), int((row == row[-1]).flip(0).cumprod(0).sum())) for row in rows]
    for token in {token for token, length in runs if length >= _SHORTEST_PADDING}:
        lengths = [length for last, length in runs if last == token]
        elsewhere = sum(int((row == token).sum()) for row in rows) - sum(lengths)
        if token in pad_ids or (not elsewhere and len(set(lengths)) > 1):
            return sum(lengths) - len(lengths)
    return 0


def _check_stop_tokens(rows: list[Rows], stop_ids: set[int], findings: ScriptFindings) -> None:
    """Fail if answers end in a stop token that is masked. A row that has none may have been cut before its end."""
    stops = torch.tensor(sorted(stop_ids), dtype=torch.long)
    if not stop_ids or any(torch.isin(each.targets, stops).any() for each in rows):  # type: ignore[arg-type]
        return
    ends = [torch.isin(each.tokens, stops)[:, 2:] & ~each.starts()[:, 2:] & each.is_target[:, :-2] for each in rows]
    # Padding with the stop token may follow rows that have none. But a batch's longest row has no padding.
    if all(each.any(1).all() and each[:, -1].any() for each in ends):
        masked = sum(int(each.sum()) for each in ends)
    else:
        masked = sum(
            int((own & each.is_real[:, 2:]).sum())
            for own, each in zip(ends, rows, strict=True)
            if each.mask is not None
        )
    if masked > 1:
        seen = f"{masked} answers end in the stop token, but its label is masked, so the model will not stop."
        findings.fail("targets", "the labels", "stop token never learned", seen, size=1.0)
    else:
        findings.note("No row had a stop token. If they are whole answers, the model will not learn to end one.")


def _check_start_tokens(rows: list[Rows], start_ids: set[int], findings: ScriptFindings) -> None:
    """Without a config, the start token is one that every row begins with and that is nowhere else."""
    texts = [tokens[real] for each in rows for tokens, real in zip(each.tokens, each.is_real, strict=True)]
    texts = [text for text in texts if len(text) > 2]
    doubled = [text for text in texts if text[0] == text[1] != text[2]]
    for token in {int(text[0]) for text in doubled}:
        own = [text for text in doubled if text[0] == token]
        is_only_there = len(own) == len(texts) >= 4 and not any((text[2:] == token).any() for text in own)
        if len(own) > 1 and 2 * len(own) >= len(texts) and (token in start_ids or is_only_there):
            seen = f"{len(own)} of the {len(texts)} rows begin with the start token twice."
            findings.fail("targets", "the tokens", "two start tokens", seen, size=len(own) / len(texts))


@torch.no_grad()
def leak_between_documents(plain: ScriptModel, rows: Rows) -> float:
    """By what share the outputs of a row's later documents change when its first one's tokens do."""
    is_later = (rows.starts().cumsum(1) > 0) & rows.is_real
    is_first = ~is_later & is_later.any(1, keepdim=True) & rows.is_real
    if rows.targets is not None:
        is_later &= rows.is_target
    rolled = rows.tokens.roll(1, 1)
    other = rows.tokens.where(~is_first, rolled.where(rolled != rows.tokens, rows.tokens.flip(1)))

    def changed(name: str, value: torch.Tensor) -> torch.Tensor:
        return other.to(value.dtype) if name == rows.name else value

    def last_by_position(inputs: dict[str, Any]) -> torch.Tensor | None:
        """The last output of any module that has a vector for each token. The model may return only its loss."""
        found: list[torch.Tensor | None] = [None]

        def note(_module: Any, _inputs: Any, output: Any) -> None:
            if (value := main_output(output)) is not None and value.shape[:-1] == other.shape:
                found[0] = value[is_later.to(value.device)].float()

        with torch.nn.modules.module.register_module_forward_hook(note):
            plain.call(inputs)
        return found[0]

    inputs = inputs_of(rows.call)
    before, after = last_by_position(inputs), last_by_position(inputs | change_tensors(changed, rows.call.inputs()))
    return 0.0 if before is None or after is None else norm_of(after - before) / max(norm_of(before), 1e-30)


def _texts_in(call: WatchedCall) -> list[Rows]:
    """Each input that may be the tokens. A module of the script's own may give them any name, and put rows last."""
    given = call.tensors()
    whole = {name: each.long() for name, each in given.items() if each.ndim == 2 and each.dtype in _WHOLE_NUMBERS}
    named = [name for name in whole if name.rpartition(".")[2] == "input_ids"][:1]
    found = []
    for name in named or [name for name in whole if not _NO_TOKENS.search(name)]:
        tokens, shapes = whole[name], (whole[name].shape, (1, whole[name].shape[1]))
        mask = next((each for key, each in given.items() if key.endswith("attention_mask")), None)
        positions = next((each for key, each in whole.items() if _POSITIONS.search(key) and each.shape in shapes), None)
        mask = mask if mask is not None and mask.shape == tokens.shape else None
        found.append(Rows(call, tokens, mask, None if positions is None else positions.expand_as(tokens), name=name))
        if not named:
            found.append(Rows(call, tokens.T, is_transposed=True))
    return found


def _decoders_text(call: WatchedCall) -> list[Rows]:
    """A model that is given only labels makes its decoder's tokens by moving those one to the right."""
    given = call.tensors()
    if "decoder_input_ids" in given:
        return [Rows(call, given["decoder_input_ids"])]
    labels = given.get("labels")
    return [] if labels is None or labels.ndim != 2 else [Rows(call, pad(labels[:, :-1], (1, 0), value=_START))]


def _labels_in_seeds(call: WatchedCall, term: Term) -> torch.Tensor | None:
    """The labels by the gradient at the logits, for a loss that picks its positions first. It is least at the label."""
    names = (name for name, (first, *_) in call.seeds.items() if first.shape[2:] == (term.classes,))
    if term.kind != "labels" or (name := next(names, None)) is None:
        return None
    least, labels = call.seed(name).min(-1)
    return labels.masked_fill(least >= 0, IGNORED_LABEL)


def _joined(chunks: list[torch.Tensor], rows: int) -> list[torch.Tensor]:
    """The labels of chunks that follow each other, along the flattened rows or along each row. Either order may be."""
    orders = [chunks, chunks[::-1]]
    found = [torch.cat([each.flatten() for each in order]) for order in orders]
    if all(each.numel() % rows == 0 for each in chunks):
        found += [torch.cat([each.reshape(rows, -1) for each in order], 1) for order in orders]
    return found


def _matches(tokens: torch.Tensor, targets: Any, ahead: int) -> int:
    """How many targets are the token that comes `ahead` of their position."""
    return int((targets[:, : tokens.shape[1] - ahead] == tokens[:, ahead:]).sum())


def _ids(config: Any, causal: Any, name: str) -> set[int]:
    """A special token's ids, from the config and from the settings for generating."""
    holders = [config and config.get_text_config(), getattr(causal, "generation_config", None)]
    values = [getattr(holder, name, None) for holder in holders]
    return {each for value in values for each in (value if isinstance(value, list) else [value]) if each is not None}
