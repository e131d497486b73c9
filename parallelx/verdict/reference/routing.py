"""Which experts a mixture chose: recorded on the ranks, and followed by the plain model.

Rounding can send a token to another expert, which changes all that follows by far more than rounding does. So a replay
takes the ranks' choices, and each is accepted only if the reference's scores for it were within the noise of the best.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from parallelx.models.structure import ancestors
from parallelx.result import Check
from parallelx.utils.hooks import WatchingHook
from parallelx.verdict.compare.tolerance import Tolerance
from parallelx.verdict.reference.row_parts import RowParts

# The indices that each routing module chose, in the order it did. An empty tensor stands for an unknown choice.
Choices = dict[str, list[torch.Tensor]]
# Given the module's name, the scores and the chosen indices, all along the last dim; may return other indices.
OnChoice = Callable[[str, torch.Tensor, torch.Tensor], torch.Tensor | None]

_TOP_K = (torch.topk, torch.Tensor.topk)
_MAX = (torch.max, torch.Tensor.max)
_ARGMAX = (torch.argmax, torch.Tensor.argmax)


def routing_modules(model: nn.Module) -> list[str]:
    """The outermost modules that hold experts directly, and so choose among them."""
    holders = {
        name.rpartition(".")[0]
        for name, module in model.named_modules()
        if "expert" in f"{name.rpartition('.')[2]} {type(module).__name__}".lower()
    } - {""}
    return sorted(name for name in holders if holders.isdisjoint(list(ancestors(name))[1:]))


@contextlib.contextmanager
def intercepting_choices(model: nn.Module, names: list[str], on_choice: OnChoice) -> Iterator[None]:
    """Call `on_choice` for each `topk`, `max`, `argmax` or masking along the last dim inside the named modules."""
    with contextlib.ExitStack() as hooks:
        for name in names:
            module, mode = model.get_submodule(name), _Choosing(functools.partial(on_choice, name))
            hooks.enter_context(module.register_forward_pre_hook(WatchingHook(mode.start)))
            hooks.enter_context(module.register_forward_hook(WatchingHook(mode.stop), always_call=True))
        yield


class _Choosing(TorchFunctionMode):
    def __init__(self, on_choice: Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None]) -> None:
        super().__init__()
        self._on_choice, self._active = on_choice, contextlib.ExitStack()

    def start(self, *_: object) -> None:
        self._active.enter_context(self)

    def stop(self, *_: object) -> None:
        self._active.close()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.exponential_:
            # Gumbel noise is off, as dropout is. At a rate of 0, PhiMoE still breaks exact ties with it.
            return args[0].fill_(1)
        if func is torch.Tensor.masked_fill and _rules_out_experts(*args):
            return args[0].masked_fill(self._ruled_out(args[0].detach(), args[1]), -math.inf)
        result = func(*args, **kwargs)
        if func not in (*_TOP_K, *_MAX, *_ARGMAX) or not args or not args[0].is_floating_point():
            return result
        scores = args[0]
        position, default = (2, -1) if func in _TOP_K else (1, None)
        dim = args[position] if len(args) > position else kwargs.get("dim", default)
        if not isinstance(dim, int) or scores.ndim < 2 or dim not in (-1, scores.ndim - 1) or not scores.numel():
            return result
        own = result if func in _ARGMAX else result[1]
        chosen = self._on_choice(scores.detach(), own.reshape(*scores.shape[:-1], -1))
        if chosen is None:
            return result
        indices = chosen.view(own.shape)
        return indices if func in _ARGMAX else type(result)((scores.gather(-1, chosen).view(own.shape), indices))

    def _ruled_out(self, scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Which experts stay in the running is a choice too. The best of them takes the place of each that does not."""
        mask = mask | scores.isneginf()
        best = scores.masked_fill(mask, -math.inf).argmax(-1, keepdim=True)
        kept = self._on_choice(scores, torch.arange(scores.shape[-1], device=scores.device).where(~mask, best))
        if kept is None:
            return mask
        return torch.ones_like(mask).scatter(-1, kept, False) | mask.all(-1, keepdim=True)


def _rules_out_experts(scores: torch.Tensor, mask: Any = None, value: Any = None) -> bool:
    """Whether these arguments of `masked_fill` set some of each token's scores to minus infinity."""
    is_by_token = scores.ndim == 2 and scores.numel() > 0 and getattr(mask, "shape", None) == scores.shape
    return is_by_token and isinstance(value, float) and value == -math.inf


class Follower:
    """Makes one run of the plain model take the ranks' choices, and keeps its own scores for them."""

    def __init__(self) -> None:
        # For each choice: the module, the scores, and by how much each token's choice falls short of the best.
        self.seen: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def following(self, model: nn.Module, traces: list[tuple[slice, Choices]], rows: int, parts: RowParts) -> Any:
        """A context in which `model` runs `rows` rows in `parts`. Each trace has the choices for some rows."""
        counts: collections.Counter[str] = collections.Counter()
        counted, everything = None, slice(0, rows)

        def follow(name: str, scores: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
            nonlocal counted
            if (running := parts.current or everything) is not counted:
                counted = running
                counts.clear()
            number, chosen = counts[name], own.clone()
            counts[name] += 1
            each, odd = divmod(len(own), running.stop - running.start)
            for span, choices in traces:
                first, last = max(span.start, running.start), min(span.stop, running.stop)
                if odd or first >= last or number >= len(choices.get(name, [])):
                    continue
                actual = choices[name][number]
                fits = actual.shape == ((span.stop - span.start) * each, *own.shape[1:])
                if fits and actual.max() < scores.shape[-1]:
                    made = actual[(first - span.start) * each : (last - span.start) * each]
                    chosen[(first - running.start) * each : (last - running.start) * each] = made
            scores = scores.double().nan_to_num(0, 1e30, -1e30)
            best, taken = (scores.gather(-1, indices).sort(-1).values for indices in (own, chosen))
            self.seen.append((name, scores.flatten(0, -2).cpu(), (best - taken).abs().amax(-1).flatten().cpu()))
            return chosen

        return intercepting_choices(model, sorted({name for _, choices in traces for name in choices}), follow)


def check_routing(truth: Follower, noise_run: Follower, tolerance: Tolerance) -> Check | None:
    """Each of the ranks' choices must be the reference's, or tie with it. None if nothing was chosen."""
    worst, ties = None, 0
    for (name, scores, gaps), (_, noisy, _) in zip(truth.seen, noise_run.seen, strict=False):
        if scores.shape != noisy.shape:
            continue
        ordinary = (scores.abs() < 1e4) & (noisy.abs() < 1e4)
        noise = ((scores - noisy).abs() * ordinary).amax(1)
        rounding = tolerance.floor * (scores.abs() * ordinary).amax(1)
        # One score may be too high and the other too low.
        limits = 2 * tolerance.multiple * noise.maximum(rounding).clamp(min=max(float(noise.mean()), 1e-30))
        ties += int(gaps.count_nonzero())
        token = int((gaps / limits).argmax())
        gap, limit = float(gaps[token]), float(limits[token])
        if gap > limit:
            detail = f"token {token + 1} went to an expert whose score is not within rounding error of the best"
            return Check("routing", False, gap, limit, name, detail)
        if worst is None or gap / limit > worst[0] / worst[1]:
            worst = gap, limit
    if worst is None:
        return None
    detail = f"{ties} near ties, decided by rounding" if ties else "the same experts as on one device"
    return Check("routing", True, *worst, detail=detail)
