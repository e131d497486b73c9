"""Tables for both the terminal and the page: predicted memory, the layouts that were considered, and the profile."""

from parallelx.config.layout import AXES
from parallelx.jobs.reporting import text
from parallelx.jobs.reporting.labels import metric, setting
from parallelx.result import VERDICTS, Candidate, PredictedMemory, Profile, RankProfile, Result

_PARTS = ("weights", "gradients", "optimizer", "activations", "cache", "buffers", "process", "peak")
# Up to this many layouts are all listed.
_FEW_CANDIDATES = 16
MAX_RANKS = 16


def memory_rows(prediction: list[PredictedMemory]) -> list[list[str]]:
    """The table of predicted memory, with its header."""
    rows = [["rank", *_PARTS]]
    for group in prediction:
        first, last = group.first_rank, group.first_rank + group.ranks - 1
        sizes = [text.size(getattr(group, f"{part}_bytes") or None) for part in _PARTS]
        rows.append([f"{first}-{last}" if last > first else str(first), *sizes])
    return rows


def _listed(candidates: list[Candidate]) -> list[Candidate]:
    """The layouts that were run, then the others from the best down; of many, only the best of each kind.

    The fastest few are mostly one layout with small changes, and would hide what the other kinds cost.
    """
    tried = [each for each in candidates if each.measured_seconds or each.status in VERDICTS]
    fitting = [each for each in candidates if each.status == "fits" and not each.measured_seconds]
    others = sorted(fitting, key=lambda each: each.estimated_seconds or 0)
    others += [each for each in candidates if each.status not in ("fits", *VERDICTS)]
    if len(candidates) <= _FEW_CANDIDATES:
        return tried + others
    listed, kinds = tried, {_kind(each) for each in tried if each.status in ("fits", "pass", "unverified")}
    for candidate in others:
        if _kind(candidate) not in kinds:
            kinds.add(_kind(candidate))
            listed.append(candidate)
    return listed


def _kind(candidate: Candidate) -> tuple[str, ...]:
    """The axes that the layout uses. A data axis that shards the weights counts as another."""
    axes = tuple(axis.name for axis in AXES if candidate.layout.get(axis.name, 1) != 1)
    return (*axes, "fsdp") if "data" in axes and candidate.layout.get("zero") in (2, 3) else axes


def candidate_rows(result: Result) -> list[list[str]]:
    """The table of layouts, with its header. Without `hardware`, predicted times are only relative to the best."""
    fitting = [each for each in result.candidates if each.status != "too large"]
    least = min(filter(None, (each.estimated_seconds for each in fitting)), default=None)
    rows = [["layout", "predicted peak", "predicted time", "measured step", "status"]]
    for each in _listed(result.candidates):
        time = text.ratio(each.estimated_seconds / least if each.estimated_seconds and least else None)
        if metric(result, "predicted_step_seconds"):
            time = text.seconds(each.estimated_seconds)
        settings = {key: value for key, value in each.layout.items() if key == "microbatches"} | each.task
        name = " ".join([each.name, *(f"{key}={value}" for key, value in settings.items())])
        status = text.one_line(": ".join(filter(None, [each.status, each.reason])), 120)
        peak, measured = text.size(each.predicted_peak_bytes), text.seconds(each.measured_seconds)
        rows.append([text.one_line(name), peak, time, measured, status])
    return rows


def predicted_speed(result: Result) -> str | None:
    if not (step := metric(result, "predicted_step_seconds")):
        return None
    facts = [f"{text.seconds(step)} a step"]
    if tokens := metric(result, "predicted_step_tokens"):
        facts[0] += f" of {tokens:,.0f} tokens"
    if rate := metric(result, "predicted_tokens_per_second"):
        facts.append(text.rate((rate, "tokens/s")))
    if utilisation := metric(result, "predicted_mfu"):
        facts.append(f"{utilisation:.1%} of peak FLOP/s")
    return f"predicted for hardware={text.one_line(setting(result, 'hardware.name'))}: {', '.join(facts)}"


def predicted_run(result: Result) -> list[str]:
    """A dry run's lines on the whole run: its time, and the size of a checkpoint."""
    lines = []
    if result.config.get("dry_run") and (steps := metric(result, "total_steps")):
        training, whole = metric(result, "predicted_training_seconds"), metric(result, "predicted_run_seconds")
        line = f"{steps:,.0f} {'step' if steps == 1 else 'steps'}"
        if training:
            line += f" in {_duration(training)}"
        if training and whole and whole > training:
            line += f", or {_duration(whole)} with verification"
        elif training and setting(result, "verify"):
            line += ", without verification, whose time cannot be predicted"
        lines.append(line)
    if size := metric(result, "predicted_checkpoint_bytes"):
        lines.append(f"a checkpoint takes {text.size(size)}")
    return lines


def _duration(seconds: float) -> str:
    for unit, name in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{text.number(seconds / unit)} {name}"
    return text.seconds(seconds)


def profile_rows(profile: Profile) -> list[list[str]]:
    """Each rank's shares of the step, under a header. Of many ranks, those that worked longest are shown."""
    busiest = sorted(profile.ranks, key=lambda rank: -rank.working)[:MAX_RANKS]
    step = profile.seconds or 1
    titles = ["matmuls" if part == "products" else part for part in RankProfile.PARTS]
    return [["rank", "stage", *titles]] + [
        [str(rank.rank), str(rank.stage), *(f"{getattr(rank, part) / step:.0%}" for part in RankProfile.PARTS)]
        for rank in sorted(busiest, key=lambda rank: rank.rank)
    ]
