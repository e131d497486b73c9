"""Checks the norm that gradients were clipped by, and undoes the clipping for their comparison."""

import functools
import math
from collections.abc import Mapping

import torch

from parallelx.check.record import Clip, Step
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.recorded import RecordedStep
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.compare.tolerance import verdict_on
from parallelx.verdict.record.tensor_file import Reader

# One long float32 sum is off by 1e-4, and a 16-bit norm is rounded at least twice.
_NORM_LIMIT, _NARROW_NORM_LIMIT = 2e-3, 2e-2


def gradient(step: Step, name: str, *, clipped: bool) -> torch.Tensor | None:
    """A parameter's recorded gradient without the loss scale, either after or before any clipping by norm."""
    parameter = step.parameters[name]
    if parameter.gradient is None:
        return None
    factor = 1 / parameter.scale
    for clip in (each for each in step.clips if name in each.names and not each.is_early):
        if clip.is_pending == clipped and clip.factor > 0:
            factor *= clip.factor if clipped else 1 / clip.factor
    values = parameter.gradient()
    return values if factor == 1 else values.to(torch.promote_types(values.dtype, torch.float32)).mul_(factor)


def readers(step: Step, names: Mapping[str, str], *, clipped: bool) -> dict[str, Reader]:
    """A reader of each recorded gradient. `names` maps the model's name for a parameter to the step's."""
    read = functools.partial(gradient, step, clipped=clipped)
    return {own: functools.partial(read, name) for own, name in names.items() if step.parameters[name].gradient}  # type: ignore[misc]


def check_clipping(step: RecordedStep, findings: ScriptFindings) -> bool:
    """Check each clipping's norm, and return whether the gradients from before it can be recovered.

    Call it only if the ranks have equal gradients.
    """
    if any(clip.is_early for each in step.ranks for clip in each.clips):
        seen = "gradients are clipped between micro-batches, by the norm of a part of the step's gradient."
        findings.fail("gradient norm", "the clipping", "clipping during accumulation", seen, step.number)
        return all(
            clip.factor == 1 and clip.norm is not None for each in step.ranks for clip in each.clips if clip.is_early
        )
    for at, clip in enumerate(step.first.clips):
        if clip.norm is None:
            continue
        dtypes = [value.dtype for name in clip.names if (value := step.first.parameters[name].gradient)]
        is_narrow = any(dtype.itemsize == 2 for dtype in dtypes) or (clip.is_pending and step.dtype.itemsize == 2)
        limit = _NARROW_NORM_LIMIT if is_narrow else _NORM_LIMIT
        for rank, other in enumerate(step.ranks):
            norm = other.clips[at].norm if at < len(other.clips) else None
            if norm is not None and math.isfinite(norm) and not math.isclose(norm, clip.norm, rel_tol=limit / 100):
                seen = (
                    f"rank 0 clips by a norm of {clip.norm:.4g} and rank {rank} by {norm:.4g}; neither is the model's."
                )
                findings.fail("gradient norm", "the clipping", "clipping by one rank's norm", seen, step.number)
                return all(each.factor == 1 for rank_step in step.ranks for each in rank_step.clips)
        _check_norm(step, clip, limit, findings)
    return True


def _check_norm(step: RecordedStep, clip: Clip, limit: float, findings: ScriptFindings) -> None:
    assert clip.norm is not None
    earlier = step.first.clips[: step.first.clips.index(clip)]
    norms = []
    for name in clip.names:
        if (values := gradient(step.first, name, clipped=False)) is not None:
            norm = norm_of(values) if clip.norm_type == 2 else float(values.double().norm(clip.norm_type))
            norms.append(norm * math.prod(each.factor for each in earlier if name in each.names))
    own = float(torch.tensor(norms or [0.0], dtype=torch.float64).norm(clip.norm_type))
    if not math.isfinite(own) and not math.isfinite(clip.norm):
        return
    check = verdict_on("gradient norm", abs(clip.norm - own) / max(own, 1e-30), limit, "the clipping")
    scale, is_scaled = step.first.loss_scale, False
    if not check.passed:
        check.detail = f"it went by a norm of {clip.norm:.4g}, where the gradients have {own:.4g}"
        if is_scaled := scale != 1 and math.isclose(clip.norm, own * scale, rel_tol=_NARROW_NORM_LIMIT):
            seen = f"a gradient of norm {own:.4g} is clipped as if it had {clip.norm:.4g}; the loss scale is {scale:g}."
            findings.diagnose("clipping scaled gradients", seen)
    findings.step(step.number).grad_norm = clip.norm
    findings.add(check, step.number, is_explained=is_scaled)


def value_limits(step: Step, names: Mapping[str, str]) -> dict[str, float]:
    """The limit to which the script clips each parameter's values, by the model's name for the parameter."""
    limits = {name: clip.limit for clip in step.clips if clip.norm is None for name in clip.names}
    return {own: limits[name] for own, name in names.items() if name in limits}


def limit_of_own_clipping(step: Step) -> float | None:
    """The gradients' norm, if that is so round a number that the script's own code must have clipped them to it."""
    if step.clips:
        return None
    values = (gradient(step, name, clipped=True) for name, each in step.parameters.items() if each.update)
    norm = math.hypot(*(norm_of(each) for each in values if each is not None))
    limit = float(f"{norm:.2g}")
    return limit if norm and math.isclose(norm, limit, rel_tol=2e-5) else None
