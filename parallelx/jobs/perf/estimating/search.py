"""`parallel=auto`: times the most promising layouts, then checks them, fastest first, until one passes."""

from collections.abc import Callable
from pathlib import Path

from parallelx.config.layout import AXES
from parallelx.config.schema import Config
from parallelx.errors import Unsupported
from parallelx.jobs.handoff import Surveyed
from parallelx.result import Candidate, Result

RunJob = Callable[[Config, Path], Result]

# The cost model is rough, but a layout that it puts this many times behind the best will not win.
_WORTH_TIMING = 4


def choose_layout(config: Config, surveyed: Surveyed, folder: Path, run: RunJob) -> Result:
    """Run the best candidates until one passes, and return its result with what became of the others.

    Raises Unsupported if there is none to try. If none fits, a dry run shows the smallest, and recommends none.
    """
    candidates, notes = surveyed.candidates, list(surveyed.notes)
    if candidates[0].status == "invalid":
        raise Unsupported(f"No layout suits this job. {candidates[0].name}: {candidates[0].reason}")
    if surveyed.shortage and not config.dry_run:
        raise Unsupported(surveyed.shortage)
    fitting = [candidate for candidate in candidates if candidate.status == "fits"]
    if not fitting:
        result = run(_with_layout(config, candidates[0]), folder)
        result.notes += [*notes, f"This layout needs the least memory. {surveyed.shortage}"]
        result.candidates = candidates
        return result
    shortlist = _shortlist(fitting, config.parallel.candidates)
    if len(fitting) > 1 and (obstacle := _time(config, shortlist, folder, run)):
        notes.append(f"The layouts are ranked by predicted speed and not by measured speed, because {obstacle}.")
    else:
        shortlist.sort(key=lambda candidate: candidate.measured_seconds or float("inf"))

    results = []
    for candidate in shortlist:
        results.append(result := run(_with_layout(config, candidate), folder))
        candidate.status, candidate.reason = result.verdict, None if result.succeeded else result.reason
        if result.succeeded:
            result.output["overrides"] = candidate.overrides + _kept_overrides(config)
            break
    else:
        # A difference that was found says more than another layout's crash.
        result = next((each for each in reversed(results) if each.verdict == "fail"), result)
        notes.append("None of the layouts that were tried passed, so none is recommended.")
    notes += [
        f"{candidate.name} was rejected, with the verdict {candidate.status}: {candidate.reason}"
        for candidate, earlier in zip(shortlist, results, strict=False)
        if earlier is not result
    ]
    result.notes += notes
    result.candidates = shortlist + [candidate for candidate in candidates if candidate not in shortlist]
    return result


def _shortlist(fitting: list[Candidate], count: int) -> list[Candidate]:
    """Pick at most `count` candidates to time.

    The cost model errs most between different meshes, so each mesh is picked once before any gets a second ZeRO stage.
    """
    slowest = _WORTH_TIMING * min(candidate.estimated_seconds or 0 for candidate in fitting)
    fitting = [candidate for candidate in fitting if (candidate.estimated_seconds or 0) <= slowest]
    first_of_mesh: dict[tuple[int, ...], Candidate] = {}
    for candidate in fitting:
        first_of_mesh.setdefault(tuple(candidate.layout.get(axis.name, 1) for axis in AXES), candidate)
    firsts = list(first_of_mesh.values())
    return (firsts + [candidate for candidate in fitting if candidate not in firsts])[:count]


def _time(config: Config, shortlist: list[Candidate], folder: Path, run: RunJob) -> str | None:
    """Time each layout without checks, which cost far more. Returns why that cannot be done, if it cannot."""
    if config.dry_run:
        return "a dry run measures nothing"
    if not config.measure.repeats:
        return "measure.repeats is 0"
    config = config.as_short_job(1)
    quick = config.model_copy(
        update={
            "verify": False,
            "save_tensors": False,
            "profile": False,
            "measure": config.measure.model_copy(update={"baseline": False}),
            "task": config.task.model_copy(update={"steps": 1, "save": False}),
        }
    )
    for candidate in shortlist:
        result = run(_with_layout(quick, candidate), folder / "candidates" / candidate.name)
        if not result.succeeded:
            candidate.status, candidate.reason = result.verdict, result.reason
        elif "step_seconds" not in result.metrics:
            return "this task is not timed"
        elif not result.metrics.get("timing_valid"):
            return "ranks share a core or a GPU, or other programs took it, which makes their timing invalid"
        else:
            candidate.measured_seconds = result.metrics["step_seconds"]
    return None


def _with_layout(config: Config, candidate: Candidate) -> Config:
    layout = config.parallel.model_copy(update={**candidate.layout, "auto": False, "devices": None})
    return config.model_copy(update={"parallel": layout, "task": config.task.model_copy(update=candidate.task)})


def _kept_overrides(config: Config) -> str:
    kept = config.parallel.model_dump(include={"schedule", "microbatches", "replicas"}, exclude_defaults=True)
    return "".join(f" parallel.{key}={value}" for key, value in kept.items())
