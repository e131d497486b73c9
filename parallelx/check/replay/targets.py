"""Checks what the rows teach: faults in labels and packing, which one device would have as well.

The targets are those that the loss really had, as read from its graph, beside the tokens that the model was given.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from parallelx.check.record import WatchedCall
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.losses import Loss
from parallelx.check.replay.plain import ScriptModel, inputs_of
from parallelx.check.values import change_tensors
from parallelx.data.batch import IGNORED_LABEL
from parallelx.jobs.reporting.text import count
from parallelx.models.structure import config_of, is_causal
from parallelx.result import Check
from parallelx.verdict.reference.model import Mode

# The share of the targets that must be some token of the input, for the labels to count as lined up with it.
_LINED_UP = 0.9
# So many equal tokens at a row's end are padding.
_SHORTEST_PADDING = 3


@dataclass
class Rows:
    """One call's tokens. `targets` has what the model is to predict at each position, if that is known."""

    call: WatchedCall
    tokens: torch.Tensor
    mask: torch.Tensor | None
    positions: torch.Tensor | None
    targets: torch.Tensor | None

    @classmethod
    def of(cls, loss: Loss, encoder_decoders: Container[int]) -> list["Rows"]:
        """`encoder_decoders` are the indices of such models, whose rows are taken to be their decoders'."""
        calls = (call for call in loss.batch.calls if not call.is_fed)
        texts = ((call, (_decoders_text if call.model in encoder_decoders else _text_in)(call)) for call in calls)
        entered = [(call, text) for call, text in texts if text]
        # An embedding of positions takes whole numbers too.
        largest = max((text[0].numel() for _, text in entered), default=0)
        entered = [(call, text) for call, text in entered if text[0].numel() == largest or not call.path]
        rows = []
        for call, (tokens, mask, positions) in entered:
            terms = [term for source, term in loss.terms if source is call or len(entered) == 1]
            labels = [term.labels for term in terms if term.labels is not None]
            # A loss in chunks has them in several terms.
            if len(labels) > 1 and len(entered) == 1 and len(loss.main) == len(labels):
                labels = [*labels, *_joined(labels, len(tokens))]
            lined_up = [each for own in labels if (each := _by_position(own, tokens)) is not None]
            # A model may have further heads for the tokens after the next.
            targets = max(
                lined_up, key=lambda each: 2 * _matches(tokens, each, 1) + _matches(tokens, each, 2), default=None
            )
            rows.append(cls(call, tokens, mask, positions, targets))
        return rows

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
    known = [each for each in rows if each.targets is not None]
    _check_start_tokens(rows, _ids(config, None, "bos_token_id"), findings)
    if not (total := sum(int(each.is_target.sum()) for each in known)):
        return
    shares = [sum(_matches(each.tokens, each.targets, ahead) for each in known) / total for ahead in range(3)]
    # The last targets of a row have no token so far ahead in it.
    reach = sum(int(each.is_target[:, :-2].sum()) for each in known) / total
    predicts_next = shares[1] >= _LINED_UP * reach and shares[1] > 0.5
    if shares[2] >= _LINED_UP * reach and shares[2] > 2 * shares[1] and shares[2] > 2 * shares[0] and total >= 8:
        seen = f"{shares[2]:.0%} of the targets are the token after the next, and {shares[1]:.0%} the next."
        return findings.fail("targets", "the labels", "labels shifted twice", seen, size=shares[2])
    _check_padding(known, total, _ids(config, None, "pad_token_id"), findings, ahead=int(predicts_next))
    if predicts_next:
        _check_stop_tokens(known, _ids(config, causal, "eos_token_id"), findings)
        if causal and all(each.is_target[:, :-1].equal(each.is_real[:, 1:] & each.is_real[:, :-1]) for each in known):
            findings.note("Every token of a row is a target, a prompt's too.")
    findings.add(Check("targets", True, None, None, detail=f"{count(total, 'target')} beside their tokens"))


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
        seen = f"{learned} of the {total} targets ({learned / total:.0%}) are padding."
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
    stops, masked = torch.tensor(sorted(stop_ids), dtype=torch.long), 0
    if not stop_ids or any(torch.isin(each.targets, stops).any() for each in rows):  # type: ignore[arg-type]
        return
    for each in rows:
        is_stop = (torch.isin(each.tokens, stops) & each.is_real & ~each.starts())[:, 2:]
        after_target = is_stop & each.is_target[:, :-2]
        # Without a mask, it may be padding that follows a row with no stop token. The longest row has no padding.
        masked += int(after_target.sum()) if each.mask is not None or after_target.any(1).all() else 0
    if masked > 1:
        seen = f"{masked} answers end in the stop token, and it is never a target, so the model will not stop."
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
    other = rows.tokens.where(
        ~is_first, rows.tokens.roll(1, 1).where(rows.tokens.roll(1, 1) != rows.tokens, rows.tokens.flip(1))
    )

    def changed(name: str, value: torch.Tensor) -> torch.Tensor:
        return other if name.endswith("input_ids") and value.shape == other.shape else value

    plain.set_mode(Mode(autocast=rows.call.autocast))
    inputs = inputs_of(rows.call)
    before = plain.call(inputs)
    after = plain.call(inputs | change_tensors(changed, rows.call.inputs()))
    for name, value in before.items():
        if value.is_floating_point() and value.ndim > 1 and value.shape[1] in (other.shape[1], other.shape[1] - 1):
            kept = is_later[:, : value.shape[1]].to(value.device)
            return float((after[name][kept] - value[kept]).norm() / value[kept].norm().clamp(min=1e-30))
    return 0.0


def _text_in(call: WatchedCall) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None] | None:
    """The call's tokens, attention mask and positions. A module of the script's own may give them any name."""
    given = {name.rpartition(".")[2]: each for name, each in reversed(call.tensors().items())}
    whole = [each for each in call.tensors().values() if each.ndim == 2 and each.dtype in (torch.long, torch.int)]
    is_named = any(name in given for name in ("attention_mask", "labels", "pixel_values", "inputs_embeds"))
    tokens = given.get("input_ids", whole[0] if whole and not is_named else None)
    if tokens is None or tokens.ndim != 2:
        return None
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if positions is not None:
        positions = positions.expand_as(tokens) if positions.shape[1:] == tokens.shape[1:] else None
    return tokens.long(), mask if mask is not None and mask.shape == tokens.shape else None, positions


def _decoders_text(call: WatchedCall) -> tuple[torch.Tensor, None, None] | None:
    """A model that is given only labels makes its decoder's tokens by moving those one to the right."""
    given = call.tensors()
    if "decoder_input_ids" in given:
        return given["decoder_input_ids"], None, None
    labels = given.get("labels")
    return None if labels is None or labels.ndim != 2 else (pad(labels[:, :-1], (1, 0), value=-1), None, None)


def _joined(chunks: list[torch.Tensor], rows: int) -> list[torch.Tensor]:
    """The labels of chunks that follow each other, along the flattened rows or along each row. Either order may be."""
    orders = [chunks, chunks[::-1]]
    found = [torch.cat([each.flatten() for each in order]) for order in orders]
    if all(each.numel() % rows == 0 for each in chunks):
        found += [torch.cat([each.reshape(rows, -1) for each in order], 1) for order in orders]
    return found


def _by_position(labels: torch.Tensor | None, tokens: torch.Tensor) -> torch.Tensor | None:
    """The labels in the shape of the tokens. A loss that shifts them leaves out the last position."""
    rows, length = tokens.shape
    if labels is None or length < 3 or labels.numel() not in (rows * length, rows * (length - 1)):
        return None
    return pad(labels.reshape(rows, -1), (0, length - labels.numel() // rows), value=IGNORED_LABEL)


def _matches(tokens: torch.Tensor, targets: Any, ahead: int) -> int:
    """How many targets are the token that comes `ahead` of their position."""
    return int((targets[:, : tokens.shape[1] - ahead] == tokens[:, ahead:]).sum())


def _ids(config: Any, causal: Any, name: str) -> set[int]:
    """A special token's ids, from the config and from the settings for generating."""
    holders = [config and config.get_text_config(), getattr(causal, "generation_config", None)]
    values = [getattr(holder, name, None) for holder in holders]
    return {each for value in values for each in (value if isinstance(value, list) else [value]) if each is not None}
