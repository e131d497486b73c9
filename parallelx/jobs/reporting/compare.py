"""Turns a set of results into the comparison table, report.csv and report.html.

The page is one file with no scripts and nothing to fetch, from the templates in templates/.
"""

import csv
import datetime
import functools
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from rich.text import Text

from parallelx.errors import UserError
from parallelx.jobs.reporting import charts, labels, overrides, ranking, tables, text
from parallelx.jobs.reporting.baseline import Changes, typical_of
from parallelx.jobs.reporting.dry_runs import DRY_RUN_MEASURES, dry_run_rows
from parallelx.jobs.reporting.labels import finite, location, peak_memory, setting, speedup
from parallelx.jobs.reporting.leaderboard import (
    Leaderboard,
    Setting,
    advice_to_evaluate,
    leaderboards,
    with_own_curves,
    with_own_ranking,
)
from parallelx.jobs.reporting.overrides import command_line, repeat_hint, shown, swept_keys, value_of
from parallelx.jobs.reporting.ranking import Ranking, RankingEntry, geometric_means, group_results, speed, step_seconds
from parallelx.jobs.reporting.terminal import Screen, plain_table, short_path, verdict_label
from parallelx.result import VERDICTS, Result
from parallelx.utils.files import write_atomically
from parallelx.utils.ownership import Ledger, mentions

CSV_NAME, PAGE_NAME = "report.csv", "report.html"
# Every report has these near its start.
_MARKS = {CSV_NAME: b'"group","place","setup","verdict"', PAGE_NAME: b"<title>parallelx report</title>"}
FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
# Always present, and in this order. Any other metric that a job has follows them.
METRICS = ("timing_valid", "step_seconds", "tokens_per_second", "examples_per_second", "speedup", "peak_memory_bytes")


def report_ledger(folder: Path, instead: str) -> Ledger:
    """Raises FolderInUse if a report in `folder` would replace a file that is not as an earlier report left it."""
    ledger = Ledger(folder, "report")
    if ledger.is_new:
        ledger.adopt([name for name, mark in _MARKS.items() if mentions(folder / name, mark)])
    ledger.refuse_foreign(list(_MARKS), instead)
    return ledger


def publish(
    results: Sequence[Result], folder: Path, *, unreadable: Sequence[str] = (), changes: Changes | None = None
) -> None:
    """Print the table and write both files in `folder`. Raises UserError if they cannot be written."""
    groups, boards, screen = group_results(results), leaderboards(results), Screen()
    for board in boards:
        _show_leaderboard(screen, board)
    for group in with_own_ranking(groups, boards, is_brief=True):
        _show_group(screen, group)
    if advice := advice_to_evaluate(results):
        screen.show()
        screen.show(advice)
    if dry_runs := _dry_runs(results):
        _show_dry_runs(screen, dry_runs)
    if means := geometric_means(results):
        screen.show()
        screen.show(Text("\n".join(means), "bold"))
    if changes:
        screen.show()
        screen.show(Text(changes.summary, "bold red" if changes.regressions else "bold green"))
        for style, title, lines in (("red", "REGRESSION", changes.regressions), ("dim", "note", changes.notes)):
            for line in lines:
                screen.show(Text.assemble((f"  {title} ", style), text.one_line(line, 400)))
    try:
        ledger = report_ledger(folder, "name another folder first")
        folder.mkdir(parents=True, exist_ok=True)
        ledger.claim(_MARKS)
        write_atomically(folder / CSV_NAME, render_csv(groups, boards, folder))
        write_atomically(folder / PAGE_NAME, render_page(results, groups, boards, folder, unreadable, changes))
        ledger.seal()
    except OSError as error:
        raise UserError(f"The report cannot be written in {folder} ({error.strerror}).") from error
    screen.show()
    screen.show(Text.assemble(("Report  ", "bold"), f"{short_path(folder / PAGE_NAME)} (and {CSV_NAME})"))


def _dry_runs(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if setting(result, "dry_run")]


def _show_leaderboard(screen: Screen, board: Leaderboard) -> None:
    header, *rows = board.rows()
    table = plain_table(*header, numeric=("#",))
    for entry, row in zip(board.settings, rows, strict=True):
        table.add_row(*row, style="bold" if board.outcome(entry) else "")
    screen.show()
    screen.show(Text.assemble((board.title, "bold"), ". ", board.answer))
    screen.show(table)
    for remark in board.remarks:
        screen.show(Text(f"   {remark}", "dim"))
    if board.ranked:
        best = board.ranked[0].best
        if best.folder:
            screen.show(Text.assemble(("Best    ", "bold"), short_path(best.folder)))
        _show_command(screen, best)


def _show_command(screen: Screen, result: Result) -> None:
    if command := command_line(result):
        screen.show(Text.assemble(("Repeat  ", "bold"), command))
    if hint := repeat_hint(result):
        screen.show(Text(f"   {hint}", "dim"))


def _show_dry_runs(screen: Screen, results: list[Result]) -> None:
    header, *rows = dry_run_rows(results)
    table = plain_table(*header, numeric=DRY_RUN_MEASURES)
    for row in rows:
        table.add_row(*row)
    screen.show()
    screen.show(Text.assemble(("Dry runs", "bold"), ". These figures were computed, not measured."))
    screen.show(table)
    remarks = [result.reason for result in results if not result.succeeded]
    if any(result.succeeded and not labels.metric(result, "predicted_step_seconds") for result in results):
        remarks.append("A time is predicted only for a job that names its hardware, as in hardware=h100.")
    for remark in dict.fromkeys(filter(None, remarks)):
        screen.show(Text(f"   {text.one_line(remark, 300)}", "dim"))


def _show_group(screen: Screen, group: Ranking) -> None:
    measures = ("throughput", "step", "speed-up", "peak")
    table = plain_table("#", "setup", "verdict", *measures, numeric=("#", *measures))
    for entry in group.entries:
        result = entry.result
        timings = [speed(result), text.seconds(step_seconds(result)), text.ratio(speedup(result))]
        table.add_row(
            str(entry.place or text.MISSING),
            Text(entry.label, "bold" if entry.place == 1 else ""),
            verdict_label(result),
            *(timings if entry.place else [text.MISSING] * len(timings)),
            text.size(peak_memory(result)),
        )
    screen.show()
    screen.show(Text.assemble((group.title, "bold"), ". ", group.answer))
    screen.show(table)
    # Below the table, where a long reason cannot squeeze the columns; jobs with one reason share a line.
    remarks: dict[str, list[str]] = {}
    for entry in group.entries:
        if entry.remark:
            remarks.setdefault(entry.remark, []).append(entry.label)
    for remark, names in remarks.items():
        screen.show(Text(f"   {', '.join(names)}: {text.one_line(remark, 300)}", "dim"))
    if group.winner:
        _show_command(screen, group.winner.result)


def render_csv(groups: Sequence[Ranking], boards: Sequence[Leaderboard], folder: Path) -> str:
    """A row for each job. Those of the leaderboards come first, in their order, and start with their rank."""
    jobs = [(group, entry) for group in groups for entry in group.entries]
    keys = swept_keys(entry.result for _, entry in jobs)
    plain_rows = {id(entry.result): _row(group, entry, folder, keys) for group, entry in jobs}
    rows = []
    for board in boards:
        for ranked in board.settings:
            rows += [_standing(board, ranked, result) | plain_rows.pop(id(result)) for result in ranked.results]
    rows += plain_rows.values()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    file = io.StringIO()
    # Quoted, so that a spreadsheet which splits on semicolons cannot find a formula inside a cell.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return file.getvalue()


def _standing(board: Leaderboard, ranked: Setting, result: Result) -> dict[str, Any]:
    return {
        "rank": ranked.rank,
        "outcome": board.outcome(ranked),
        **_key_columns(result, [*board.keys, "seed"]),
        "objective": board.objective.name,
        "objective_mean": ranked.mean,
        "objective_min": min(ranked.values, default=None),
        "objective_max": max(ranked.values, default=None),
        "leaderboard": board.title,
    }


def _key_columns(result: Result, keys: list[str]) -> dict[str, Any]:
    columns = {}
    for key in keys:
        value = value_of(result, key)
        # The column `hardware` is the machine that ran the job.
        columns["hardware.name" if key == "hardware" else key] = (
            shown(value) if isinstance(value, list | dict) else value
        )
    return columns


def _row(group: Ranking, entry: RankingEntry, folder: Path, keys: list[str]) -> dict[str, Any]:
    result = entry.result
    metrics = {**dict.fromkeys(METRICS), **result.metrics, "peak_memory_bytes": peak_memory(result)}
    metrics |= {name: speedup(result, name) for name in ("speedup", "compile_speedup") if name in metrics}
    row = {
        "group": group.title,
        "place": entry.place,
        "setup": entry.label,
        "verdict": result.verdict,
        **asdict(entry.job),
        "batch_size": setting(result, "task.batch_size"),
        "seq_len": setting(result, "task.seq_len"),
        "reason": result.reason,
        "hardware": group.hardware,
        "work": result.work,
        "commit": result.environment.get("commit"),
        "folder": location(result, folder),
    }
    added = metrics | _key_columns(result, keys) | {"command": command_line(result)}
    return row | {name: value for name, value in added.items() if name not in row}


def _cell(value: Any) -> float | str:
    if isinstance(value, bool):
        return str(value).lower()
    if (number := finite(value)) is not None:
        return number
    if value is None or isinstance(value, float):
        return ""
    cell = text.one_line(value)
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_STARTS) else cell


def render_page(
    results: Sequence[Result],
    groups: Sequence[Ranking],
    boards: Sequence[Leaderboard],
    folder: Path,
    unreadable: Sequence[str],
    changes: Changes | None,
) -> str:
    jobs = [(group, entry) for group in groups for entry in group.entries]
    anchors = {id(entry.result): f"job-{index}" for index, (_, entry) in enumerate(jobs)}
    counts = Counter(result.verdict for result in results)
    setups = {entry.job.setup: entry.job for _, entry in jobs}.values()
    return _template().render(
        groups=groups,
        boards=boards,
        advice=advice_to_evaluate(results),
        speed_groups=with_own_ranking(groups, boards),
        loss_groups=with_own_curves(groups, boards),
        dry_runs=_dry_runs(results),
        jobs=jobs,
        folder=folder,
        unreadable=unreadable,
        changes=changes,
        anchor=lambda result: anchors[id(result)],
        counts={verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]},
        machines=sorted({group.hardware for group in groups if group.hardware}),
        provenance=_provenance(results),
        columns=sorted(
            setups, key=lambda job: (job.backend != "torch", job.backend, job.layout != "single", job.setup)
        ),
    )


def _provenance(results: Sequence[Result]) -> list[str]:
    """When the jobs ran, and on which commits and versions."""
    environments = [result.environment for result in results]
    days = sorted({str(each["date"])[:10] for each in environments if each.get("date")})
    facts = [f"run {' to '.join(dict.fromkeys([days[0], days[-1]]))}" if days else f"written {datetime.date.today()}"]
    found: dict[str, dict[str, None]] = {}
    for each in environments:
        versions = each["versions"] if isinstance(each.get("versions"), dict) else {}
        for name, version in {"commit": str(each.get("commit") or "")[:7], **versions}.items():
            if version:
                found.setdefault(name, {})[str(version)] = None
    return facts + [f"{name} {' and '.join(versions)}" for name, versions in found.items()]


@functools.cache
def _template() -> jinja2.Template:
    def finalize(value: Any) -> Any:
        if value is None:
            return ""
        return value if isinstance(value, Markup) else text.printable(value)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("parallelx.jobs.reporting"),
        autoescape=True,
        finalize=finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"charts": charts, "labels": labels, "ranking": ranking, "tables": tables, "text": text}
    environment.globals |= {
        "dry_run_rows": dry_run_rows,
        "overrides": overrides,
        "typical_of": typical_of,
        "provenance_of": _provenance,
    }
    return environment.get_template("page.html")
