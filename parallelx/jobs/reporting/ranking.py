"""Sorts results into groups of like work, and ranks the correct, validly timed jobs of each."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from parallelx.jobs.reporting import text
from parallelx.jobs.reporting.labels import (
    JobLabels,
    has_run,
    metric,
    setting,
    settings,
    speedup,
    throughput,
    timing_is_valid,
)
from parallelx.jobs.reporting.overrides import swept_keys, value_of
from parallelx.result import VERDICTS, Result

# The config sections that say what is computed.
WORK_SECTIONS = ("model", "task", "adapter", "optimizer", "loss", "data", "seed", "dtype")
DEFAULT_TOLERANCE = 0.1
# A gap in speed up to this share is never a win.
_NOISE = 0.02


@dataclass
class RankingEntry:
    result: Result
    job: JobLabels
    # The setup, with whatever else tells it from others in its group.
    label: str
    place: int | None = None

    @property
    def remark(self) -> str:
        """Why the job is not ranked; empty if it is."""
        if self.place:
            return ""
        if self.result.verdict != "pass":
            return self.result.reason or ("Checks were off." if self.result.succeeded else "")
        if metric(self.result, "step_seconds") and not timing_is_valid(self.result):
            return "Timing not valid."
        return "Not timed."


@dataclass
class Ranking:
    """Jobs that did the same work on the same hardware, fastest first."""

    title: str
    work: str | None
    hardware: str
    entries: list[RankingEntry] = field(default_factory=list)

    @property
    def ranked(self) -> list[RankingEntry]:
        return [entry for entry in self.entries if entry.place]

    @property
    def winner(self) -> RankingEntry | None:
        """The fastest job, if it had others to beat."""
        return self.ranked[0] if self.ranked and len(self.entries) > 1 else None

    @property
    def ties(self) -> list[RankingEntry]:
        """The runners-up that noise does not separate from the fastest."""
        ranked = self.ranked
        return [entry for entry in ranked[1:] if not is_slower(entry.result, ranked[0].result, tolerance=_NOISE)]

    @property
    def loses_to_plain_model(self) -> bool:
        """Whether even the fastest job is slower than the model on one device."""
        return bool(self.ranked) and round(speedup(self.ranked[0].result) or 1, 2) < 1

    @property
    def answer(self) -> str:
        if not self.ranked:
            passed = any(entry.result.verdict == "pass" for entry in self.entries)
            return "Nothing is ranked: " + ("no job that passed has a valid timing." if passed else "no job passed.")
        best = self.ranked[0]
        facts = [speed(best.result)]
        if (gain := speedup(best.result)) is not None:
            facts.append(f"{text.ratio(gain)} one device")
        answer = f"Fastest correct: {best.label} ({', '.join(facts)})."
        if self.loses_to_plain_model:
            answer += " It is slower than the unsplit model on one device."
        if self.ties:
            answer += f" Too close to tell apart: {', '.join(entry.label for entry in self.ties)}."
        return answer


def group_results(results: Sequence[Result]) -> list[Ranking]:
    entries = [RankingEntry(result, job := JobLabels.of(result), job.setup) for result in results]
    groups: dict[tuple[str | None, str, str], Ranking] = {}
    # Jobs that never ran come last, so that they can join the group that they were meant for.
    for entry in sorted(entries, key=lambda entry: not has_run(entry.result)):
        result = entry.result
        group = None if has_run(result) else _intended_group(entry, groups.values())
        if group is None:
            key = (result.work, entry.job.work, hardware(result))
            group = groups.setdefault(key, Ranking(entry.job.work, result.work, hardware(result)))
        group.entries.append(entry)
    for group in groups.values():
        _rank(group)
        _tell_entries_apart(group.entries)
    _tell_groups_apart(groups.values())
    return sorted(groups.values(), key=lambda group: group.title)


def is_rankable(result: Result) -> bool:
    timed = timing_is_valid(result) and step_seconds(result) > 0
    return result.verdict == "pass" and timed and result.work is not None


def is_slower(result: Result, other: Result, *, tolerance: float) -> bool:
    """Whether the gap between the medians exceeds both the tolerance and the two spreads together."""
    noise = sum(metric(one, "step_seconds_spread") or 0 for one in (result, other))
    return step_seconds(result) - step_seconds(other) > max(tolerance * step_seconds(other), noise)


def is_within_noise(first: float, second: float, results: Iterable[Result]) -> bool:
    """Whether two timed values are apart by no greater share than the steps of their jobs vary by."""
    spreads = [(metric(one, "step_seconds_spread") or 0) / (step_seconds(one) or 1) for one in results]
    return math.isclose(first, second, rel_tol=max(_NOISE, sum(spreads)))


def step_seconds(result: Result) -> float:
    return metric(result, "step_seconds") or 0


def speed(result: Result) -> str:
    rate = throughput(result)
    return text.rate(rate) if rate else f"{text.seconds(step_seconds(result))} a step"


def hardware(result: Result) -> str:
    """The kind of machine and device, but not how many devices a layout took: that is what is being compared."""
    on_gpu = any(usage.device.startswith("cuda") for usage in result.ranks)
    return _machine(result) + (" (CUDA)" if on_gpu else "")


def agree(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two jobs' `settings` ask for the same. A job that died early has not resolved its task."""
    unresolved = {"task.name": "auto", "task._target_": None, "task.batch_size": None, "task.seq_len": None}
    return all(
        first[key] == second[key] or (key in unresolved and unresolved[key] in (first[key], second[key]))
        for key in first.keys() & second.keys()
    )


def _machine(result: Result) -> str:
    devices, cores = result.environment.get("devices"), result.environment.get("cores")
    listed = devices if isinstance(devices, list) else []
    names = sorted({re.sub(r"^cuda:\d+", "cuda", str(device)) for device in listed})
    if cores:
        names.append(text.count(cores, "core"))
    return text.one_line(", ".join(names))


def _work_settings(result: Result) -> dict[str, Any]:
    return {key: value for key, value in settings(result).items() if key.split(".")[0] in WORK_SECTIONS}


def _intended_group(entry: RankingEntry, groups: Iterable[Ranking]) -> Ranking | None:
    wanted, machine = _work_settings(entry.result), _machine(entry.result)
    fitting = [
        group
        for group in groups
        if (first := group.entries[0]).job.model == entry.job.model
        and entry.result.work in (None, group.work)
        and machine in ("", _machine(first.result))
        and agree(wanted, _work_settings(first.result))
    ]
    return fitting[0] if len(fitting) == 1 else None


def _rank(group: Ranking) -> None:
    def order(entry: RankingEntry) -> tuple[int, float]:
        result = entry.result
        return (0, step_seconds(result)) if is_rankable(result) else (1, VERDICTS.index(result.verdict))

    group.entries.sort(key=order)
    for place, entry in enumerate(group.entries, start=1):
        entry.place = place if is_rankable(entry.result) else None


def _tell_entries_apart(entries: list[RankingEntry]) -> None:
    namesakes = defaultdict(list)
    for entry in entries:
        namesakes[entry.label].append(entry)
    for same in namesakes.values():
        configs = [_setup_settings(entry.result) for entry in same]
        # `hardware` changes nothing that is measured, but is all that some dry runs differ in.
        for entry, config in zip(same, configs, strict=True):
            config["hardware"] = setting(entry.result, "hardware.name") if config.get("dry_run") else None
        for entry, difference in zip(same, _differences(configs), strict=True):
            entry.label = f"{entry.label} {difference}".strip()


def _tell_groups_apart(groups: Iterable[Ranking]) -> None:
    namesakes = defaultdict(list)
    for group in groups:
        namesakes[group.title].append(group)
    for same in namesakes.values():
        differences = _differences([_work_settings(group.entries[0].result) for group in same])
        mixed_hardware = len({group.hardware for group in same}) > 1
        for group, difference in zip(same, differences, strict=True):
            where = f"on {group.hardware}" if mixed_hardware and group.hardware else ""
            group.title = " ".join(filter(None, [group.title, difference, where]))
        titles = [group.title for group in same]
        for group in same:
            if titles.count(group.title) > 1 and group.work:
                group.title += f" (work {text.one_line(group.work, 16)})"


def _setup_settings(result: Result) -> dict[str, Any]:
    """What may differ between jobs of like work. That includes a swept key such as `task.accumulate`."""
    setup = {key: value for key, value in settings(result).items() if key.split(".")[0] not in WORK_SECTIONS}
    return setup | {key: value_of(result, key) for key in swept_keys([result]) if key.split(".")[0] in WORK_SECTIONS}


def _differences(configs: list[dict[str, Any]]) -> list[str]:
    """For each config, as overrides, its values for the keys on which the configs differ."""
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = [key for key in keys if len({repr(config.get(key)) for config in configs}) > 1]
    return [
        " ".join(text.one_line(f"{key}={config[key]}", 60) for key in differing if config.get(key) not in (None, {}))
        for config in configs
    ]


def geometric_means(results: Sequence[Result]) -> list[str]:
    """A sentence for each compiler and task that was timed in several jobs. It says how many had no speed-up."""
    groups: dict[tuple[str, str], list[float | None]] = {}
    for result in results:
        if (job := JobLabels.of(result)).compile != "none":
            groups.setdefault((job.compile, job.task), []).append(speedup(result, "compile_speedup"))
    lines = []
    for (compiler, task), jobs in groups.items():
        if len(jobs) > 1 and (gains := [gain for gain in jobs if gain is not None and gain > 0]):
            mean = text.ratio(statistics.geometric_mean(gains))
            line = f"{compiler}, {task}: {mean} over eager, the geometric mean of {text.count(len(gains), 'job')}"
            if len(gains) < len(jobs):
                line += f" ({len(jobs) - len(gains)} more did not pass or had no valid timing)"
            lines.append(f"{line}.")
    return lines
