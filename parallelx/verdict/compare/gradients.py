"""Compares each parameter's gradient with the reference's."""

import collections
import math
import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from parallelx.result import Check, LayerError
from parallelx.verdict.compare.distance import explain, norm_of, root_mean_square
from parallelx.verdict.compare.tolerance import Tolerance, verdict_on
from parallelx.verdict.record.tensor_file import Readers, Tensors

# A gradient is measured against its own size, or this share of the model's typical gradient if that is larger.
_GRADIENT_FLOOR = 0.03
# A parameter that is noisier than this many times the median one does not widen the others' limits any further.
_NOISE_CAP = 4
_CHUNK = 2**18
# The plain model's error in fewer values than this is a poor estimate of the noise.
_FEW_VALUES = 8
# Further runs take a replay each, and cannot excuse most parameters for being this many times past their limits.
_BEYOND_LUCK = 1000


@dataclass
class GradientVerdict:
    check: Check
    layers: list[LayerError]
    # The plain model's typical error in a gradient, which bounds that of what is computed from them.
    noise: float
    # Parameters whose limit is so wide that passing proves nothing.
    too_noisy: list[str]
    # The widest limit of the others.
    resolution: float


def judge_gradients(
    actual: Readers,
    truth: Tensors,
    noise_run: Tensors,
    tolerance: Tolerance,
    ranks: tuple[int, ...] = (),
    more_noise: Iterable[Tensors] = (),
) -> GradientVerdict:
    """Compare the actual gradients with the truth's, under limits that come from `noise_run`.

    A gradient that one side lacks must be zero on the other. Before one fails, further runs of the plain model from
    `more_noise` may show that its noise is larger. The check names the first wrong one that the backward reaches.
    """
    sizes, counts = {}, {}
    for name, gradient in truth.items():
        sizes[name], counts[name] = root_mean_square(gradient), gradient.numel()
    least = _GRADIENT_FLOOR * statistics.median([size for size in sizes.values() if size > 0] or [1.0])
    scales = {name: max(sizes.get(name, 0.0), least) for name in reversed([*truth, *sorted(actual.keys() - truth)])}

    def error(name: str, gradient: torch.Tensor | None, expected: Tensors = truth) -> float:
        true = expected.get(name)
        if gradient is None or true is None:
            present = true if gradient is None else gradient
            return 0.0 if present is None else root_mean_square(present) / scales[name]
        if gradient.shape != true.shape:
            return math.inf
        pairs = zip(true.reshape(-1).split(_CHUNK), gradient.reshape(-1).split(_CHUNK), strict=True)
        distance = math.hypot(*(norm_of(part - other.to(part.device)) for part, other in pairs))
        return distance / math.sqrt(max(1, true.numel())) / scales[name]

    noises = {name: error(name, noise_run.get(name)) for name in scales}
    # This raises if the plain model has overflowed.
    tolerance.limit(0.0, *noises.values())
    # A small parameter's error can be small by luck, so the typical error is a floor for each.
    cap = _NOISE_CAP * statistics.median([noise for noise in noises.values() if noise > 0] or [0.0])
    typical = math.sqrt(statistics.fmean([min(noise, cap) ** 2 for noise in noises.values()] or [0.0]))
    noises |= _pooled(counts, noises, scales)
    limits = {name: tolerance.limit(own, typical) for name, own in noises.items()}
    errors = {name: error(name, actual[name]() if name in actual else None) for name in scales}
    wrong = [name for name in scales if not errors[name] <= limits[name]]
    is_hopeless = 2 * sum(errors[name] > _BEYOND_LUCK * limits[name] for name in wrong) > len(scales)
    if wrong and not is_hopeless and all(math.isfinite(errors[name]) for name in wrong):
        for further in more_noise:
            for name in wrong:
                if math.isfinite(noise := error(name, further.get(name))):
                    limits[name] = max(limits[name], tolerance.limit(noise))
            if not (wrong := [name for name in wrong if errors[name] > limits[name]]):
                break
    too_noisy = [name for name in scales if limits[name] > tolerance.too_noisy]
    resolution = max((limit for limit in limits.values() if limit <= tolerance.too_noisy), default=math.inf)
    if not wrong and len(too_noisy) == len(scales) and not tolerance.is_coarse:
        # torch's float32 cross-entropy alone can be this noisy, for a confident model on a CPU. Ranks that are more
        # exact, or that share its error, still meet a limit that is tight enough to decide.
        tight = tolerance.too_noisy / tolerance.multiple
        shared = {name: error(name, actual[name]() if name in actual else None, noise_run) for name in scales}
        closest = min(errors, shared, key=lambda each: max(each.values()))
        if all(each <= tight for each in closest.values()):
            resolution, too_noisy = max(limits.values()), []
            errors, limits = closest, dict.fromkeys(scales, tight)
    decided = [name for name in scales if name not in too_noisy] or list(scales)
    shown = wrong[0] if wrong else max(decided, key=lambda name: errors[name] / limits[name])
    check = verdict_on("gradients", errors[shown], limits[shown], shown)
    if wrong:
        check.detail = f"{len(wrong)} of {len(scales)} parameters differ"
        likeness: str | None = f"only {'the ranks have' if shown in actual else 'the reference has'} this gradient"
        if shown in actual and shown in truth:
            likeness = explain(actual[shown](), truth[shown].cpu(), ranks=ranks)
        if likeness:
            check.detail += f"; {likeness}"
    else:
        check.detail = f"{len(scales)} parameter tensors"
        if too_noisy:
            check.detail += f", {len(too_noisy)} with too much rounding error to decide"
        check.decided = len(too_noisy) < len(scales)
    layers = [LayerError(name, errors[name], limits[name]) for name in scales]
    return GradientVerdict(check, layers, typical, too_noisy, resolution)


def _pooled(counts: Mapping[str, int], noises: Mapping[str, float], scales: Mapping[str, float]) -> dict[str, float]:
    """Estimate the noise of parameters with few values, whose own error may be small by luck.

    Each takes the largest error of the same parameter in any layer, and more if even those are few together.
    """
    kinds = collections.defaultdict(list)
    for name, count in counts.items():
        if 0 < count < _FEW_VALUES:
            kinds[re.sub(r"\d+", "", name)].append(name)
    pooled: dict[str, float] = {}
    for names in kinds.values():
        room = max(1.0, _FEW_VALUES / sum(counts[name] for name in names))
        largest = max(noises[name] * scales[name] for name in names)
        pooled |= {name: room * largest / scales[name] for name in names}
    return pooled
