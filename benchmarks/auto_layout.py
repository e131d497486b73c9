"""Compares the choice of `parallel=auto` with an exhaustive sweep, for GPT-2 on two devices. Needs a quiet machine.

Arguments are overrides for every job. Checks are off, since they change no timing and take most of the time.
"""

import sys
import tempfile

from grid import fill, machine, table

import parallelx
from parallelx.result import Result

LIMIT = 0.10
COMMON = ["model=gpt2", "verify=false", "measure.baseline=false", "task.steps=1", "task.max_new_tokens=10"]


def run(*overrides: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        result = parallelx.run([*COMMON, *overrides, *sys.argv[1:], "wandb.mode=disabled", f"hydra.run.dir={folder}"])
    if not result.succeeded or not result.metrics["timing_valid"]:
        sys.exit(f"{' '.join(overrides)} has no valid timing ({result.verdict}: {result.reason})")
    return result


def compare(task: str, rows: list[list[str]]) -> bool:
    """The choice is judged by the sweep's own timing of it, so that no run is both chosen and scored by one timing."""
    candidates = run(f"task={task}", "parallel=auto", "parallel.devices=2").candidates
    swept = {
        candidate.name: run(f"task={task}", *candidate.overrides.split()).metrics["step_seconds"]
        for candidate in candidates
        if candidate.status not in ("invalid", "too large")
    }
    chosen, best = next(each.name for each in candidates if each.status in ("pass", "unverified")), min(swept.values())
    for name, seconds in sorted(swept.items(), key=lambda item: item[1]):
        mark = "chosen" if name == chosen else ""
        rows.append([f"`{task}`", f"`{name}`", f"{seconds * 1000:,.0f}", f"{seconds / best - 1:+.1%}", mark])
    return swept[chosen] <= best * (1 + LIMIT)


def main() -> int:
    rows: list[list[str]] = []
    close = [compare(task, rows) for task in ("generate", "train")]
    text = table(["Task", "Layout", "Step, ms", "Behind the best", "`auto`"], rows)
    print(text)
    if len(sys.argv) == 1:
        fill("predictions.md", "auto", f"{text}\n\nMeasured on {machine(run('model.size=tiny').environment)}.")
    print(f"\nThe choice is within {LIMIT:.0%} of the best for {sum(close)} of {len(close)} tasks.")
    return int(not all(close))


if __name__ == "__main__":
    sys.exit(main())
