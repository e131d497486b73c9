"""Ranks the settings of a sweep by its objective, with the seeds of each setting taken together."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from parallelx.errors import ConfigError
from parallelx.jobs.reporting import text
from parallelx.jobs.reporting.labels import JobLabels, has_run, metric, setting, timing_is_valid
from parallelx.jobs.reporting.objective import Objective
from parallelx.jobs.reporting.overrides import all_settings, described, differing_keys, shown, value_of
from parallelx.jobs.reporting.ranking import WORK_SECTIONS, Ranking, hardware, is_within_noise
from parallelx.result import VERDICTS, Result

# Losses this close differ by rounding alone.
_ROUNDING = 1e-4
# What decides a loss's targets, for a result that has no checksum of them.
_TARGET_KEYS = ("model.name_or_path", "model.revision", "model.size", "model.architecture", "task.seq_len", "data.")
_TITLES = {"eval_loss": "evaluation loss", "step_seconds": "step time"}
MAX_NAMED_TIES = 4


@dataclass
class Setting:
    """The jobs that differ only in their seed."""

    objective: Objective
    label: str
    results: list[Result]
    rank: int | None = None

    @cached_property
    def values(self) -> list[float]:
        """One for each seed that has one. A seed that was run twice counts once, and by the runs that passed."""
        values = []
        for runs in self._by_seed.values():
            passed = [run for run in runs if self.objective.score(run) is not None]
            measured = [value for run in passed or runs if (value := self.objective.measured(run)) is not None]
            if measured:
                values.append(statistics.mean(measured))
        return values

    @property
    def mean(self) -> float | None:
        return statistics.mean(self.values) if self.values else None

    @property
    def spread(self) -> float:
        return max(self.values) - min(self.values)

    @property
    def seeds(self) -> list[str]:
        return list(self._by_seed)

    @property
    def unscored(self) -> list[Result]:
        """A job of each seed that has no score. Ranking by the other seeds would reward a setting that diverges."""
        return [runs[-1] for runs in self._by_seed.values() if all(self.objective.score(run) is None for run in runs)]

    @property
    def best(self) -> Result:
        """The job of the best seed, or one that explains why the setting is not ranked."""
        if self.unscored:
            return max(self.unscored, key=lambda result: (not result.succeeded, -VERDICTS.index(result.verdict)))
        return (max if self.objective.maximizes else min)(self.results, key=self.objective.value)

    @property
    def remark(self) -> str:
        """Why the setting is not ranked; empty if it is."""
        if not self.unscored:
            return ""
        result = self.best
        if result.verdict != "pass":
            reason = result.reason or f"The verdict is {result.verdict}."
        elif self.objective.is_timed and metric(result, "step_seconds") and not timing_is_valid(result):
            reason = "Timing not valid."
        else:
            reason = self.objective.why_missing(result) or f"Its {self.objective.name} is not finite."
        if len(self.unscored) < len(self.seeds):
            reason = f"With seed={shown(setting(result, 'seed'))}: {reason}"
        return text.one_line(reason, 300)

    @cached_property
    def _by_seed(self) -> dict[str, list[Result]]:
        runs = defaultdict(list)
        for result in self.results:
            runs[shown(setting(result, "seed"))].append(result)
        return runs


@dataclass
class Leaderboard:
    """Settings whose objectives can be compared, best first. `keys` are those in which they differ."""

    title: str
    objective: Objective
    keys: list[str]
    settings: list[Setting]
    # Why it is apart from the other leaderboards of its objective, if there are any.
    caveat: str = ""

    @property
    def results(self) -> list[Result]:
        return [result for each in self.settings for result in each.results]

    @property
    def ranked(self) -> list[Setting]:
        return [each for each in self.settings if each.rank]

    @cached_property
    def leaders(self) -> list[Setting]:
        """The best setting, and those that tie with it."""
        ranked = self.ranked
        return [each for each in ranked if each is ranked[0] or self._is_tie(ranked[0], each)]

    @property
    def metric_title(self) -> str:
        return text.one_line(_TITLES.get(self.objective.name, self.objective.name))

    @property
    def answer(self) -> str:
        superlative = f"{'highest' if self.objective.maximizes else 'lowest'} {self.metric_title}"
        if not self.leaders:
            return f"No winner: no setting passed with a valid {self.metric_title} for each of its seeds."
        named = [f"{each.label} ({self.format(each.mean)})" for each in self.leaders[:MAX_NAMED_TIES]]
        if len(self.leaders) > MAX_NAMED_TIES:
            named.append(f"and {len(self.leaders) - MAX_NAMED_TIES} more")
        if len(self.leaders) > 1:
            return f"Tie for the {superlative}: {'; '.join(named)}."
        if len(self.ranked) == 1:
            return f"The only setting ranked by {self.metric_title}: {named[0]}."
        return f"Winner, with the {superlative}: {named[0]}."

    @property
    def remarks(self) -> list[str]:
        """What qualifies the answer, and why settings are not ranked. Those with one reason share a line."""
        lines = [self.caveat] if self.caveat else []
        has_one_winner = len(self.leaders) == 1 and len(self.ranked) > 1
        if self.objective.is_loss and has_one_winner and any(len(each.values) < 2 for each in self.ranked[:2]):
            lines.append("With one seed, this lead may be chance. Add seed=0,1,2 to the sweep to find out.")
        labels = defaultdict(list)
        for each in self.settings:
            if each.remark:
                labels[each.remark].append(each.label)
        return lines + [f"Not ranked: {'; '.join(names)}. {remark}" for remark, names in labels.items()]

    def outcome(self, entry: Setting) -> str:
        if not any(entry is leader for leader in self.leaders) or len(self.ranked) == 1:
            return ""
        return "winner" if len(self.leaders) == 1 else "tie"

    def format(self, value: float | None) -> str:
        if value is None:
            return text.MISSING
        if self.objective.name.endswith("seconds"):
            return text.seconds(value)
        if self.objective.name.endswith("bytes"):
            return text.size(value)
        return f"{value:#.5g}" if self.objective.is_loss else text.number(value)

    def rows(self) -> list[list[str]]:
        """The table, with its header. It has the seeds and their range if a setting has several."""
        has_seeds = len({seed for each in self.settings for seed in each.seeds}) > 1
        measures = [f"mean {self.metric_title}", "range", "seeds"] if has_seeds else [self.metric_title]
        rows = [["#", *map(text.one_line, self.keys), *measures, "verdict", ""]]
        for each in self.settings:
            row = [str(each.rank or text.MISSING), *(shown(value_of(each.best, key)) for key in self.keys)]
            row.append(self.format(each.mean))
            if has_seeds:
                ends = [min(each.values), max(each.values)] if len(each.values) > 1 else [None]
                row += [" to ".join(map(self.format, ends)), ",".join(each.seeds)]
            rows.append([*row, each.best.verdict, self.outcome(each)])
        return rows

    def _is_tie(self, best: Setting, other: Setting) -> bool:
        assert best.mean is not None and other.mean is not None
        if abs(best.mean - other.mean) <= max(best.spread, other.spread):
            return True
        if self.objective.is_timed:
            return is_within_noise(best.mean, other.mean, [best.best, other.best])
        if self.objective.is_loss:
            # Every layout and backend that passes computes the same, so none can win by its loss.
            return math.isclose(best.mean, other.mean, rel_tol=_ROUNDING) or _work(best.best) == _work(other.best)
        return False


def leaderboards(results: Sequence[Result]) -> list[Leaderboard]:
    """The leaderboards of each objective that several jobs have.

    Jobs that name no objective and do not evaluate have one only for their seeds: `group_results` ranks their speed.
    """
    by_objective: dict[tuple[Objective, bool], list[Result]] = defaultdict(list)
    for result in results:
        if setting(result, "dry_run") or setting(result, "task.name") in ("check", "diff"):
            continue
        try:
            objective = Objective.of_result(result)
        except ConfigError:
            # The job was refused for that mistake.
            continue
        is_asked_for = result.direction is not None or setting(result, "objective") not in (None, "auto")
        by_objective[objective, objective.is_timed and not is_asked_for].append(result)
    boards = []
    for (objective, is_default_speed), jobs in by_objective.items():
        if is_default_speed:
            parts = _comparable(jobs, objective, same_work=True)
            found = [_leaderboard(objective, part) for part in parts]
            found = [board for board in found if board.ranked and any(len(each.seeds) > 1 for each in board.settings)]
        elif len(jobs) > 1:
            found = [_leaderboard(objective, part) for part in _comparable(jobs, objective, same_work=False)]
        else:
            continue
        _tell_apart(found, needs_caveat=not is_default_speed)
        boards += found
    return boards


def advice_to_evaluate(results: Sequence[Result]) -> str:
    """A sentence if fine-tuning runs that learn in different ways have nothing but their speed to be ranked by."""
    tuned = [result for result in results if setting(result, "task.name") == "finetune" and has_run(result)]
    unevaluated = [
        result for result in tuned if setting(result, "objective") == "auto" and "eval_loss" not in result.metrics
    ]
    if len({_work(result) for result in unevaluated}) < 2:
        return ""
    return (
        "To learn which setting trains best, set data.eval_path or data.eval_split. Until then, only speed is ranked."
    )


def with_own_ranking(
    groups: Sequence[Ranking], boards: Sequence[Leaderboard], *, is_brief: bool = False
) -> list[Ranking]:
    """The groups whose speeds are worth a table. Dry runs have none, and a leaderboard has shown its lone jobs.

    With `is_brief`, a leaderboard's layouts are compared only for its best job, and not again for every setting.
    """
    listed = {id(result) for board in boards for result in board.results}
    best = {id(board.ranked[0].best) for board in boards if board.ranked and not board.objective.is_timed}

    def adds_something(group: Ranking) -> bool:
        results = [entry.result for entry in group.entries]
        if any(id(result) not in listed and not setting(result, "dry_run") for result in results):
            return True
        return len(group.ranked) > 1 and (not is_brief or any(id(result) in best for result in results))

    return list(filter(adds_something, groups))


def with_own_curves(groups: Sequence[Ranking], boards: Sequence[Leaderboard]) -> list[Ranking]:
    """The groups with a job whose losses no leaderboard draws."""
    drawn = {id(result) for board in boards if board.objective.is_loss for result in board.results}
    return [group for group in groups if any(id(entry.result) not in drawn for entry in group.entries)]


def _comparable(results: list[Result], objective: Objective, *, same_work: bool) -> list[list[Result]]:
    """Split the jobs into those whose values can be compared. One without a value joins the jobs most like it."""
    parts: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if objective.measured(result) is not None:
            parts[_basis(result, objective) + (_work(result) if same_work else "")].append(result)
    if not parts:
        return [results]
    measured = [(part, _setting_items(result)) for part in parts.values() for result in part]
    for result in results:
        if objective.measured(result) is None:
            own = _setting_items(result)
            part, _ = max(measured, key=lambda other: len(own & other[1]))
            part.append(result)
    return list(parts.values())


def _setting_items(result: Result) -> set[tuple[str, str]]:
    """Without the seed, so that a failed job is most like the other seeds of its own setting."""
    return {(key, shown(value)) for key, value in all_settings(result).items() if key != "seed"}


def _basis(result: Result, objective: Objective) -> str:
    """What two jobs must share for their values to be compared: the hardware, or the loss and its targets."""
    if not objective.is_about_data:
        return hardware(result)
    config = all_settings(result)
    # Such as model.config.router_aux_loss_coef, which is part of the loss that is reported.
    basis = {key: value for key, value in config.items() if "loss" in key and not key.startswith("parallel.")}
    if objective.name.startswith("eval_") and (checksum := metric(result, "eval_checksum")) is not None:
        basis["targets"] = checksum
    else:
        basis |= {key: value for key, value in config.items() if key.startswith(_TARGET_KEYS)}
    return shown(sorted(basis.items()))


def _work(result: Result) -> str:
    """What the job computes, whatever its seed."""
    work = {key: value for key, value in all_settings(result).items() if key.partition(".")[0] in WORK_SECTIONS}
    for key in ("seed", "task.accumulate", "task.activation_checkpointing"):
        del work[key]
    return shown(sorted(work.items()))


def _leaderboard(objective: Objective, results: list[Result]) -> Leaderboard:
    keys = [key for key in differing_keys(results) if key != "seed"]
    alike: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        alike[described(result, keys)].append(result)
    settings = [Setting(objective, label or JobLabels.of(jobs[0]).name, jobs) for label, jobs in alike.items()]

    def order(entry: Setting) -> tuple[bool, float]:
        mean = entry.mean
        if mean is None:
            return True, math.inf
        return bool(entry.unscored), -mean if objective.maximizes else mean

    settings.sort(key=order)
    for rank, entry in enumerate(settings, start=1):
        entry.rank = None if entry.unscored else rank
    title = ", ".join(dict.fromkeys(JobLabels.of(result).work for result in results))
    return Leaderboard(text.one_line(title, 120), objective, keys, settings)


def _tell_apart(boards: list[Leaderboard], *, needs_caveat: bool) -> None:
    """Add to each title the keys that have one value in that leaderboard, and another in some other."""
    if len(boards) < 2:
        return
    keys = differing_keys([result for board in boards for result in board.results])
    values = [{key: {shown(value_of(result, key)) for result in board.results} for key in keys} for board in boards]
    for board, own in zip(boards, values, strict=True):
        telling = [key for key in keys if len(own[key]) == 1 and any(other[key] != own[key] for other in values)]
        board.title = text.one_line(f"{board.title} {described(board.results[0], telling)}".strip(), 240)
        if needs_caveat:
            shared = "rows, target tokens and kind of loss" if board.objective.is_about_data else "hardware"
            board.caveat = f"Ranked apart from the other jobs, which are not known to have the same {shared}."
