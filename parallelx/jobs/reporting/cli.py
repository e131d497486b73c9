"""`parallelx report DIR...`: compare the results under some folders."""

import argparse
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from parallelx.errors import UserError
from parallelx.jobs.reporting.baseline import compare_with_baseline
from parallelx.jobs.reporting.compare import publish
from parallelx.jobs.reporting.ranking import DEFAULT_TOLERANCE, group_results
from parallelx.jobs.reporting.terminal import Screen
from parallelx.jobs.reporting.text import number_option, printable
from parallelx.jobs.reporting.wandb_report import publish_to_wandb
from parallelx.result import FILE_NAME, Result

# What a job writes beside its result. These can be large, and hold no results.
JOB_FOLDERS = {"wandb", "logs", "model", ".hydra"}


def find_results(folders: Iterable[Path]) -> list[Path]:
    """Every result.json at or below `folders`, once each, in job order."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not folder.exists():
            raise UserError(f"{folder} does not exist.")
        if folder.is_file():
            found.setdefault(folder.resolve(), folder)
        for parent, children, files in os.walk(folder):
            if FILE_NAME in files:
                path = Path(parent, FILE_NAME)
                found.setdefault(path.resolve(), path)
                children[:] = set(children) - JOB_FOLDERS
            children.sort(key=lambda name: name.zfill(12) if name.isdigit() else name)
    return list(found.values())


def load_results(paths: Iterable[Path]) -> tuple[list[Result], list[str]]:
    """The results that can be read, and a sentence for each that cannot."""
    results, unreadable = [], []
    for path in paths:
        try:
            results.append(Result.load(path))
        except UserError as error:
            unreadable.append(str(error))
    return results, unreadable


OK, REGRESSED, NOT_DONE = 0, 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _report(options)
    except UserError as error:
        _complain(error)
        return NOT_DONE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="parallelx report",
        description="Compare results: prints a table, and writes report.csv and report.html in the first folder.",
        epilog="Exits 1 on a regression against the baseline, and 2 if the request could not be carried out.",
    )
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path, help=f"searched for {FILE_NAME} at any depth")
    parser.add_argument("--baseline", metavar="DIR", type=Path, help="flag new failures and slow-downs against these")
    parser.add_argument(
        "--tolerance",
        metavar="FRACTION",
        type=number_option(float, 0, "a fraction: write 0.1 for 10%"),
        default=DEFAULT_TOLERANCE,
        help="the slow-down that --baseline always accepts (default: %(default)s)",
    )
    parser.add_argument("--wandb", action="store_true", help="also publish the comparison as a W&B Report")
    return parser


def _report(options: argparse.Namespace) -> int:
    paths = find_results(options.folders)
    baseline = None
    if options.baseline:
        earlier = find_results([options.baseline])
        # Where one folder lies inside the other, the results in the inner one belong to it alone.
        inner = options.baseline.resolve()
        if any(folder.resolve() in inner.parents for folder in options.folders):
            paths = _except(paths, earlier)
        else:
            earlier = _except(earlier, paths) or earlier
        baseline, _ = _load(earlier, [options.baseline])
    results, unreadable = _load(paths, options.folders)

    changes = None
    if baseline:
        changes = compare_with_baseline(group_results(results), baseline, tolerance=options.tolerance)
        # A damaged result could be hiding a failure.
        changes.regressions += unreadable
    first = options.folders[0]
    publish(results, first if first.is_dir() else first.parent, unreadable=unreadable, changes=changes)
    if options.wandb:
        Screen().show(printable(publish_to_wandb(results)))
    if changes and changes.regressions:
        return REGRESSED
    if changes and not changes.matched:
        raise UserError(f"No job has the same config as one in {options.baseline}, so nothing was compared.")
    return OK


def _except(paths: list[Path], others: list[Path]) -> list[Path]:
    taken = {path.resolve() for path in others}
    return [path for path in paths if path.resolve() not in taken]


def _load(paths: list[Path], folders: list[Path]) -> tuple[list[Result], list[str]]:
    results, unreadable = load_results(paths)
    for problem in unreadable:
        _complain(problem)
    if not results:
        raise UserError(f"There is no readable {FILE_NAME} in {', '.join(map(str, folders))}.")
    return results, unreadable


def _complain(problem: object) -> None:
    Screen(stderr=True).show(printable(problem))
