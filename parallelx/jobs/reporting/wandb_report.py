"""Publishes a comparison as a W&B Report over the runs that its jobs logged."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from os.path import commonpath
from pathlib import Path
from typing import Any

from parallelx.config.layout import AXES
from parallelx.errors import UserError
from parallelx.jobs.reporting import text
from parallelx.jobs.reporting.labels import metric, setting
from parallelx.jobs.reporting.leaderboard import Leaderboard, leaderboards, with_own_curves, with_own_ranking
from parallelx.jobs.reporting.overrides import command_line, repeat_hint
from parallelx.jobs.reporting.ranking import Ranking, RankingEntry, group_results
from parallelx.jobs.reporting.terminal import short_path
from parallelx.jobs.reporting.wandb_run import check_row
from parallelx.jobs.reporting.wandb_session import RunLink, call_quietly, client_settings, explain, has_key, shareable
from parallelx.result import Result

PUBLISH_SECONDS = 120.0
MAX_LISTED_RUNS = 3
LAYOUT_KEYS = [f"parallel.{name}" for name in (*(axis.name for axis in AXES), "sequence", "zero")]
# Panels lie on a grid 24 units wide.
HALF, FULL, PANEL_HEIGHT = 12, 24, 9


def publish_to_wandb(results: Sequence[Result]) -> str:
    """Save the Report and return lines for the screen, its URL among them. Raises UserError with the fix."""
    if find_spec("wandb_workspaces") is None:
        raise UserError("--wandb needs wandb-workspaces: pip install 'parallelx[reports]'")
    links = {result.folder: link for result in results if result.folder and (link := RunLink.load(result.folder))}
    if not links:
        raise UserError("None of these jobs has a W&B run. Run them with wandb.mode=online or wandb.mode=offline.")
    waiting = [folder / link.directory for folder, link in links.items() if not _on_server(folder, link)]
    if waiting:
        raise UserError(
            f"{len(waiting)} of {text.count(len(links), 'run')} must be uploaded to W&B first. "
            "Run this, then the report again:\n  " + "\n  ".join(["wandb login", *_sync_commands(waiting)])
        )
    shared = [shareable(result, with_data=False) for result in results]
    groups = group_results([result for result in shared if result.folder in links])
    # Jobs without a run are ranked too, so that the Report names the same winner as the page.
    boards = leaderboards(shared)
    try:
        url = call_quietly(lambda: _save(groups, boards, links), seconds=PUBLISH_SECONDS)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"W&B did not take the report ({explain(error)}). report.html is complete.") from error
    left_out = len(results) - len(links)
    return f"W&B Report: {url}" + (f"\nLeft out: {text.count(left_out, 'job')} with no W&B run." if left_out else "")


def _on_server(folder: Path, link: RunLink) -> bool:
    directory = folder / link.directory
    # `wandb sync` leaves a marker, and `wandb clean` removes only the runs that have one.
    return link.uploaded or not directory.exists() or any(directory.glob("*.wandb.synced"))


def _sync_commands(directories: list[Path]) -> list[str]:
    offline = [directory for directory in directories if directory.name.startswith("offline-")]
    interrupted = [directory for directory in directories if directory not in offline]
    commands = []
    if len(offline) > MAX_LISTED_RUNS:
        root = Path(commonpath([directory.absolute() for directory in offline]))
        # The search must not sweep up, and upload, runs that are not part of this report.
        if len(offline) == sum(not any(run.glob("*.synced")) for run in root.rglob("offline-run-*")):
            commands.append(
                f"find {shlex.quote(short_path(root))} -type d -name 'offline-run-*' -exec wandb sync {{}} +"
            )
            offline = []
    for flags, listed in (([], offline), (["--include-online"], interrupted)):
        if listed:
            commands.append(shlex.join(["wandb", "sync", *flags, *map(short_path, listed)]))
    return commands


def _save(groups: list[Ranking], boards: list[Leaderboard], links: dict[Path, RunLink]) -> str:
    # wandb-workspaces itself ignores offline mode, and would prompt for a missing key.
    if (mode := client_settings().mode) in ("offline", "dryrun", "disabled"):
        raise UserError(f"W&B is set to {mode}. Unset WANDB_MODE or run `wandb online`, then run the report again.")
    if not has_key():
        raise UserError("No W&B key is set up. Run `wandb login`, then the report again.")
    import wandb
    import wandb_workspaces.reports.v2 as wr

    default_entity = "" if all(link.entity for link in links.values()) else wandb.Api().default_entity or ""

    def grid(name: str, results: list[Result], panels: list[Any]) -> Any:
        ids = defaultdict(list)
        for link in (links[result.folder] for result in results if result.folder in links):
            ids[link.entity or default_entity, link.project].append(link.id)
        runsets = [
            wr.Runset(entity=entity, project=project, name=name, filters=f"Metric('ID') in {run_ids!r}")
            for (entity, project), run_ids in ids.items()
        ]
        return wr.PanelGrid(runsets=runsets, panels=panels)

    def training_grids(results: list[Result]) -> list[Any]:
        logged = [result for result in results if result.folder in links]
        trained = [result for result in logged if any(step.loss is not None for step in result.steps)]
        return [grid("Trained", trained, _training_panels(wr, trained))] if trained else []

    blocks: list[Any] = [wr.H1("Best setting")] if boards else []
    for board in boards:
        blocks += _leaderboard_blocks(wr, board)
        if board.objective.is_loss:
            blocks += training_grids(board.results)
    speed_groups, loss_groups = with_own_ranking(groups, boards), with_own_curves(groups, boards)
    if speed_groups:
        blocks.append(wr.H1("Fastest correct configuration"))
        blocks.append(wr.UnorderedList([f"{group.title}. {group.answer}" for group in speed_groups]))
    for group in groups:
        section = []
        if group.ranked and group in speed_groups:
            if group.winner:
                section += _command_blocks(wr, group.winner.result)
            timed = [entry.result for entry in group.ranked]
            section.append(grid("Correct and validly timed", timed, _speed_panels(wr, group.ranked)))
        if group in loss_groups:
            section += training_grids([entry.result for entry in group.entries])
        if section:
            blocks += [wr.H2(group.title), *section]
    every_job = [
        wr.WeavePanelSummaryTable(table_name="checks", layout=wr.Layout(w=FULL, h=PANEL_HEIGHT)),
        wr.RunComparer(diff_only=True, layout=wr.Layout(y=PANEL_HEIGHT, w=FULL, h=PANEL_HEIGHT)),
    ]
    entries = [entry for group in groups for entry in group.entries]
    blocks += [wr.H1("Every job and its checks"), grid("Every job", [entry.result for entry in entries], every_job)]

    home = next(iter(links.values()))
    report = wr.Report(
        entity=home.entity or default_entity,
        project=home.project,
        title="parallelx comparison",
        description=f"{text.count(len(entries), 'job')}: {', '.join(sorted({entry.job.model for entry in entries}))}",
        width="fluid",
        blocks=blocks,
    )
    return str(report.save().url)


def _leaderboard_blocks(wr: Any, board: Leaderboard) -> list[Any]:
    """The answer, the table and the command. The table is a block of code, in which no value can become Markdown."""
    rows = board.rows()
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    blocks = [wr.H2(board.title), wr.P(board.answer), wr.CodeBlock(table, language=None), *map(wr.P, board.remarks)]
    if board.ranked:
        blocks += _command_blocks(wr, board.ranked[0].best)
    return blocks


def _command_blocks(wr: Any, result: Result) -> list[Any]:
    if not result.command:
        return []
    introduction = f"This repeats the best job. {repeat_hint(result)}".strip()
    return [wr.P(introduction), wr.CodeBlock(command_line(result), language=None)]


def _speed_panels(wr: Any, entries: list[RankingEntry]) -> list[Any]:
    """Charts of speed against layout and memory, from the keys that all of these runs have."""

    def shared(*names: str) -> list[str]:
        return [name for name in names if all(metric(entry.result, name) is not None for entry in entries)]

    rate = shared("tokens_per_second", "examples_per_second", "step_seconds")[0]
    axes = [key for key in LAYOUT_KEYS if all(setting(entry.result, key) is not None for entry in entries)]
    columns = [*map(wr.Config, axes), *map(wr.SummaryMetric, shared("peak_memory_bytes", rate))]
    panels = [
        wr.BarPlot(title=rate, metrics=[rate], max_runs_to_show=len(entries), layout=wr.Layout(w=HALF, h=PANEL_HEIGHT)),
        wr.ParallelCoordinatesPlot(
            columns=[wr.ParallelCoordinatesPlotColumn(column) for column in columns],
            layout=wr.Layout(y=PANEL_HEIGHT, w=FULL, h=PANEL_HEIGHT),
        ),
    ]
    if shared("peak_memory_bytes"):
        panels.append(
            wr.ScatterPlot(
                title=f"{rate} against peak memory",
                x=wr.SummaryMetric("peak_memory_bytes"),
                y=wr.SummaryMetric(rate),
                layout=wr.Layout(x=HALF, w=HALF, h=PANEL_HEIGHT),
            )
        )
    return panels


def _training_panels(wr: Any, results: list[Result]) -> list[Any]:
    """The loss; and for fine-tuning its evaluations, its learning rate, and each check's error beside its limit."""
    steps = [step for result in results for step in result.steps]

    def logged(**keys: str) -> list[str]:
        return [key for name, key in keys.items() if any(getattr(step, name) is not None for step in steps)]

    plots = {
        "Loss": logged(loss="train/loss", reference_loss="train/reference_loss"),
        "Evaluation loss": logged(eval_loss="eval/loss"),
        "Learning rate": logged(learning_rate="train/learning_rate"),
    }
    for check in (check for result in results for each in result.verifications for check in each.checks):
        if check.limit and check.error is not None and check.name != "sharding":
            plots[f"Verified {check.name}"] = list(check_row(check))
    shown = [(title, keys) for title, keys in plots.items() if keys]
    width = FULL if len(shown) == 1 else HALF
    return [
        wr.LinePlot(
            title=title,
            x="train/step",
            y=keys,
            log_y=title.startswith("Verified") or None,
            max_runs_to_show=len(results),
            layout=wr.Layout(x=HALF * (index % 2), y=PANEL_HEIGHT * (index // 2), w=width, h=PANEL_HEIGHT),
        )
        for index, (title, keys) in enumerate(shown)
    ]
