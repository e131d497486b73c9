"""Times the main job from the command to its exit, in turn with an earlier commit's. The weights must be on disk."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from grid import DOCS, checkout, fill, machine
from speed import with_range

from parallelx.result import Result

JOB = ["model=gpt2", "parallel=tp2", "wandb.mode=offline"]


def run(source: Path, folder: Path) -> tuple[float, Result]:
    command = [sys.executable, "-m", "parallelx", *JOB, f"hydra.run.dir='{folder}'"]
    start = time.perf_counter()
    subprocess.run(command, cwd=source, env=os.environ | {"PYTHONPATH": str(source)}, capture_output=True, check=True)
    return time.perf_counter() - start, Result.load(folder)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--commit", default="f54246f", help="what to compare with")
    arguments.add_argument("--rounds", type=int, default=3)
    options = arguments.parse_args()
    times, ratios = [], []
    with tempfile.TemporaryDirectory() as folder:
        earlier = checkout(options.commit, Path(folder, "earlier"))
        # The first round compiles the bytecode and fills the caches.
        for turn in range(1 + options.rounds):
            ours, result = run(DOCS.parent, Path(folder, f"ours{turn}"))
            theirs, earlier_result = run(earlier, Path(folder, f"theirs{turn}"))
            if [check.name for check in result.checks] != [check.name for check in earlier_result.checks]:
                raise SystemExit("The two jobs made different checks.")
            print(f"{ours:.1f} s against {theirs:.1f} s", flush=True)
            if turn:
                times.append(ours)
                ratios.append(ours / theirs)
    print(f"{with_range(ratios, '{:.2f}')} of the time at {options.commit}")
    text = f"The main job takes {statistics.median(times):.1f} s on {machine(result.environment)}."
    fill("performance.md", "main-job", text)


if __name__ == "__main__":
    main()
