"""Runs many untimed jobs, resumably, and writes generated tables into benchmarks/results/."""

import argparse
import collections
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import parallelx
from parallelx.result import FILE_NAME, Result

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
UNTIMED = ["wandb.mode=disabled", "measure.repeats=0"]


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--folder", type=Path, default=Path("outputs") / name, help="finished jobs here are kept")
    arguments.add_argument("--workers", type=int, default=2, help="jobs at a time")
    arguments.add_argument("--retry", action="store_true", help="run again the jobs that did not pass")
    return arguments


def twin(model_type: str) -> list[str]:
    return ["model=auto", "model.size=tiny", f"model.dimensions.model_type={model_type}"]


def run_grid(jobs: dict[str, list[str]], options: argparse.Namespace) -> dict[str, Result]:
    """Each job's name is its folder. Those whose names share a first part run together, to share references."""
    # Idle threads would spin, and take the cores from the other worker.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    batches = collections.defaultdict(list)
    for name, overrides in jobs.items():
        saved = options.folder / name / FILE_NAME
        if not saved.exists() or (options.retry and Result.load(saved).verdict != "pass"):
            batches[name.partition("/")[0]].append((name, [*overrides, f"hydra.run.dir='{saved.parent}'"]))
    with ProcessPoolExecutor(options.workers) as pool:
        list(pool.map(_run_batch, batches.values()))
    return {name: Result.load(options.folder / name) for name in jobs}


def _run_batch(jobs: list[tuple[str, list[str]]]) -> None:
    for name, overrides in jobs:
        result = parallelx.run([*UNTIMED, *overrides])
        print(f"{result.verdict:11} {name} {result.reason or ''}", flush=True)


def tally(results: dict[str, Result]) -> str:
    counts = collections.Counter(result.verdict for result in results.values())
    return f"{len(results)} jobs: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def machine(environment: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    return f"{' and '.join(sorted(set(environment['devices'])))}, {environment['cores']} cores; {versions}"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def fill(page: str, name: str, text: str, environments: Iterable[dict] = ()) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->` in a page of results, and name the commit.

    That is the checkout's. Jobs that were kept from an earlier run may be of another, which their `environments` have.
    """
    commits = {each["commit"] for each in environments if each.get("commit")}
    commits = commits or {subprocess.check_output(["git", "-C", ROOT, "rev-parse", "HEAD"], text=True)}
    text += f"\n\n*From commit {' and '.join(sorted(commit[:7] for commit in commits))}.*"
    path = RESULTS / page
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    filled, count = pattern.subn(lambda found: f"{found[1]}{text}\n{found[2]}", path.read_text())
    if count != 1:
        raise SystemExit(f"{path} needs one <!-- {name} --> ... <!-- end --> section.")
    path.write_text(filled)


def write_parts(description: str | None, page: str, parts: dict[str, Callable[[Path], str]]) -> None:
    """Run the parts that the command line names, or all, each in a temporary folder, and fill in their sections."""
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}")
    for name in arguments.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            text = parts[name](Path(folder))
        print(text, flush=True)
        fill(page, name, text)
