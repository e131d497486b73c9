"""Times the main job from the command to its exit. The weights must be on disk."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from grid import ROOT, fill, machine
from speed import with_range

from parallelx.result import Result

JOB = ["model=gpt2", "parallel=tp2", "wandb.mode=offline"]


def seconds(folder: Path) -> float:
    command = [sys.executable, "-m", "parallelx", *JOB, f"hydra.run.dir='{folder}'"]
    start = time.perf_counter()
    subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
    return time.perf_counter() - start


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--rounds", type=int, default=3)
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # The first run compiles the bytecode and fills the caches.
        _, *times = [seconds(Path(folder, str(turn))) for turn in range(1 + options.rounds)]
        environment = Result.load(Path(folder, "0")).environment
    print(text := f"The main job takes {with_range(times, '{:.1f} s')} on {machine(environment)}.")
    fill("speed.md", "main-job", text)


if __name__ == "__main__":
    main()
