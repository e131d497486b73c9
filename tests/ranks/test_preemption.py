"""What a scheduler's signals leave behind, and what the requeued job makes of it."""

import contextlib
import signal
import sys

import psutil
import pytest

from parallelx import sweep
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.result import Result
from tests.ranks.helpers import WORKERS, eventually, running

pytestmark = pytest.mark.slow

CONTROLLER = "submitit.local._local"
STALL_TWICE = """
import os, time
from pathlib import Path

def apply(model):
    if len(list(Path().glob("*.stalled"))) < 2:
        Path(f"{os.getpid()}.stalled").touch()
        time.sleep(120)
"""


def signal_step(submitter, number):
    """Signal submitit's task and all that it started, as Slurm can."""
    controllers = [each for each in psutil.Process(submitter.pid).children() if CONTROLLER in each.cmdline()]
    for process in [process for controller in controllers for process in controller.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.breadth
def test_a_preempted_submitit_job_waits_for_its_requeue_and_then_passes(tmp_path):
    (tmp_path / "stall.py").write_text(STALL_TWICE)
    overrides = "model=gpt2 model.size=tiny task=forward measure.repeats=0 wandb.mode=disabled patch=stall.apply"
    command = [sys.executable, "-m", "parallelx", "-m", "hydra/launcher=submitit_local", *overrides.split()]

    def stalled():
        return len(list(tmp_path.glob("*.stalled")))

    with running(command, tmp_path) as submitter:
        for count, number in enumerate([signal.SIGTERM, signal.SIGUSR2], start=1):
            eventually(lambda count=count: stalled() == count or submitter.poll() is not None, seconds=120)
            assert submitter.poll() is None, submitter.communicate()
            signal_step(submitter, number)
        screen = submitter.communicate(timeout=120)
    assert submitter.returncode == 0, screen
    assert [Result.load(path).verdict for path in tmp_path.glob("outputs/**/result.json")] == ["pass"]


@pytest.mark.parametrize(
    ("fault", "is_kept"),
    [("get_terminated", False), ("kill_server", False), ("get_killed", True), ("raise_error", True)],
)
def test_a_resumed_sweep_keeps_only_errors_of_the_jobs_own_making(launcher, tmp_path, fault, is_kept):
    with pytest.raises(WorkerFailed) as caught:
        launcher.run_ranks(f"{WORKERS}:meet_fault", fault, 1, world_size=2, logs=tmp_path, timeout=30)
    Result("error", caught.value.reason).save(tmp_path)
    sweep.mark_finished(tmp_path, "digest")
    assert (sweep.finished_result(tmp_path, "digest") is not None) == is_kept
