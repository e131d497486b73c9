"""Pairs for `parallelx diff`: each with one planted difference, or with none but rounding, layout or naming.

They are made with plain torch, transformers and peft.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from parallelx.result import Result
from tests.warm import ROOT, start_python


@dataclass(frozen=True)
class Pair:
    """`make` writes both sides into a folder, and returns the arguments of `diff`."""

    make: Callable[[Path], list]
    # The kind of the first difference, a pattern for its place, and one for the words of its cause.
    kind: str | None = None
    where: str = ""
    cause: str = ""
    # What a pair without a difference must get.
    verdict: str = "pass"

    def diff(self, folder: Path) -> Result:
        folder.mkdir(parents=True, exist_ok=True)
        return diff(folder, *self.make(folder))

    def is_right(self, result: Result) -> bool:
        if self.kind is None:
            return result.verdict == self.verdict and bool(re.search(self.cause, result.reason or ""))
        if result.verdict != "fail":
            return False
        first = result.output["differences"][0]
        is_placed = first["kind"] == self.kind and re.search(self.where, first["where"])
        return bool(is_placed and re.search(self.cause, result.reason))


def run_diff(folder: Path, *arguments, cold: bool = False) -> tuple[int, str]:
    command = ["-m", "parallelx", "diff", "--out=compared", "--wandb=disabled", *arguments]
    process = start_python(command, folder, os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}, cold=cold)
    screen, _ = process.communicate()
    return process.returncode, screen


def diff(folder: Path, *arguments) -> Result:
    status, screen = run_diff(folder, *arguments)
    assert status in (0, 1), screen
    result = Result.load(folder / "compared")
    assert status == (result.verdict != "pass"), screen
    return result
