import shutil
import sys
import textwrap
import time

import psutil
import pytest

from parallelx.result import Result
from tests.helpers import finish, start
from tests.planted.scripts import SCRIPTS

HEAD = """
import os, torch
from common import *
model = small_model().train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
def train(batch):
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def start_check(folder, *command, flags=(), **options):
    return start(
        ["-m", "parallelx", "check", "--out=out", "--wandb=disabled", *flags, "--", *command], folder, **options
    )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def processes_in(folder):
    found = psutil.process_iter(["cwd", "status"])
    return [each for each in found if each.info["cwd"] == str(folder) and each.info["status"] != "zombie"]


@pytest.fixture
def checked(tmp_path):
    """Checks a script in one process. With `head`, it starts with a model, an optimizer and `train`.

    Without, it starts cold, which costs little where no torch is loaded.
    """

    def run(script, *flags, head=True, command=(sys.executable,), **options):
        shutil.copy(SCRIPTS / "common.py", tmp_path)
        (tmp_path / "train.py").write_text((HEAD if head else "") + textwrap.dedent(script))
        options.setdefault("cold", not head)
        status, run.screen = finish(start_check(tmp_path, *command, "train.py", flags=flags, **options))
        result = Result.load(tmp_path / "out")
        assert status == (result.verdict != "pass"), run.screen
        assert not processes_in(tmp_path) and not list(tmp_path.glob("out/record-*"))
        return result

    return run
