import os
import signal
import sys
import time

import psutil
import pytest

from parallelx.jobs.ranks.failures import Raised, Suspicion, WorkerFailed, suspicion
from parallelx.parallel.comm import shared_memory
from tests.ranks.helpers import WORKERS, eventually, listed_pids, running, survivors

# No `if __name__` guard, on purpose.
SCRIPT = f"""
import signal, sys
from pathlib import Path
from parallelx.jobs.ranks import hosts, launcher

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
hosts.STARTUP_MODULES[:] = sys.argv[1:]
launcher.get_launcher().run_ranks(
    "{WORKERS}:start_helpers", Path.cwd(), "hang", world_size=2, logs=Path("logs"), timeout=60
)
"""


def fail(launcher, logs, fault, timeout=30):
    with pytest.raises(WorkerFailed) as caught:
        launcher.run_ranks(f"{WORKERS}:misbehave", fault, 1, world_size=3, logs=logs, timeout=timeout)
    return caught.value


@pytest.mark.parametrize(
    ("fault", "reason", "in_traceback"),
    [
        ("raise_error", "rank 1 raised ValueError: planted fault", "in raise_error"),
        ("raise_after_hanging_up", "rank 1 raised ValueError: planted fault", "in raise_error"),
        ("get_killed", "rank 1 was killed by SIGKILL, probably out of memory", "rank 1 has 6"),
        ("segfault", "rank 1 was killed by SIGSEGV", "in segfault"),
        ("exit_early", "rank 1 exited with code 3", "rank 1 has 6"),
        ("exhaust_memory", "rank 1 ran out of memory", "in exhaust_memory"),
        ("fill_disk", "rank 1 ran out of disk", "in fill_disk"),
    ],
)
def test_the_rank_that_failed_first_is_named_quickly(torch_launcher, tmp_path, fault, reason, in_traceback):
    torch_launcher.call(f"{WORKERS}:echo", None, name="warm", logs=tmp_path, timeout=30)
    start = time.monotonic()
    failure = fail(torch_launcher, tmp_path, fault)
    assert time.monotonic() - start < 10
    assert failure.reason.startswith(reason)
    assert in_traceback in failure.traceback


def test_gpus_that_slurm_hides_from_nccl_are_explained():
    def reason(message):
        return str(Raised.from_exception(RuntimeError(message)).to_exception("rank 1"))

    # As in torch's message, the cause comes last, beyond what a reason quotes.
    nccl = f"NCCL error in: {'/pytorch' * 30}/NCCLUtils.cpp:94, unhandled cuda error, NCCL version 2.28.9\n"
    nccl += "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure "
    explained = reason(nccl + "101 'invalid device ordinal'")
    assert "--gpus-per-node" in explained
    assert "--gres-flags=allow-task-sharing" in explained
    assert "Slurm" not in reason(nccl + "1 'invalid argument'")
    assert "Slurm" not in reason("CUDA error: invalid device ordinal")


def test_a_hang_names_the_stuck_rank_not_those_waiting(torch_launcher, tmp_path):
    failure = fail(torch_launcher, tmp_path, "hang", timeout=1.5)
    assert failure.reason == "rank 1 made no progress for 1.5 s in hang (last report: rank 1 reduced)"
    assert "in misbehave" in failure.traceback
    assert "in barrier" in (tmp_path / "rank0.log").read_text()


def test_a_frozen_rank_is_named(torch_launcher, tmp_path):
    failure = fail(torch_launcher, tmp_path, "freeze", timeout=1.5)
    assert failure.reason.startswith("rank 1 made no progress for 1.5 s and does not respond")


def test_a_rank_that_skips_a_collective_is_mentioned(torch_launcher, tmp_path):
    failure = fail(torch_launcher, tmp_path, "skip_the_collective", timeout=1.5)
    assert failure.reason.endswith("after rank 1 had already returned")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["/lib/python3.11/threading.py", shared_memory.__file__], Suspicion.WAITING),
        (["/site-packages/torch/_ops.py", "/site-packages/torch/distributed/collectives.py"], Suspicion.WAITING),
        (["/site-packages/torch/autograd/graph.py"], Suspicion.MAYBE_WAITING),
        (["/lib/python3.11/site-packages/model.py", "/site-packages/torch/distributed/stage.py"], Suspicion.BUSY),
    ],
)
def test_the_innermost_frame_of_the_main_thread_decides(files, expected):
    dump = 'Thread 0x2 (most recent call first):\n  File "/app/monitor.py", line 1 in run\n\n'
    dump += "Current thread 0x1 (most recent call first):\n"
    assert suspicion(dump + "".join(f'  File "{file}", line 1 in function\n' for file in files)) is expected


@pytest.mark.parametrize("fault", ["raise_error", "get_killed", "kill_server"])
def test_a_failure_ends_every_process_and_the_next_job_runs(launcher, tmp_path, fault):
    with pytest.raises(WorkerFailed, match=r"^rank 0 "):
        launcher.run_ranks(f"{WORKERS}:start_helpers", tmp_path, fault, world_size=2, logs=tmp_path, timeout=30)
    assert len(listed_pids(tmp_path)) == 6
    assert eventually(lambda: not survivors(listed_pids(tmp_path)), seconds=2)
    assert launcher.call(f"{WORKERS}:echo", 1, name="next", logs=tmp_path, timeout=30) == 1


def test_an_interrupt_that_is_caught_ends_the_job_and_the_next_one_runs(launcher, tmp_path):
    def interrupt(text):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        launcher.run_ranks(
            f"{WORKERS}:start_helpers", tmp_path, "hang", world_size=2, logs=tmp_path, timeout=30, on_progress=interrupt
        )
    assert eventually(lambda: not survivors(listed_pids(tmp_path)), seconds=2)
    assert launcher.call(f"{WORKERS}:echo", 1, name="next", logs=tmp_path, timeout=30) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signalled_parent_leaves_nothing(tmp_path, number):
    (tmp_path / "script.py").write_text(SCRIPT)
    with running([sys.executable, "script.py"], tmp_path) as parent:
        assert eventually(lambda: len(listed_pids(tmp_path)) == 6)
        assert_nothing_is_left(parent, number, tmp_path)


def test_a_parent_killed_while_the_server_imports_leaves_nothing(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "endless_import.py").write_text("import time; open('importing', 'w'); time.sleep(600)")
    with running([sys.executable, "script.py", "endless_import"], tmp_path) as parent:
        assert eventually((tmp_path / "importing").exists)
        assert_nothing_is_left(parent, signal.SIGKILL, tmp_path)


def assert_nothing_is_left(parent, number, folder):
    family = [parent.pid, *(child.pid for child in psutil.Process(parent.pid).children(recursive=True))]
    assert list((folder / "temp").iterdir())
    os.killpg(parent.pid, number)  # as a terminal does
    assert eventually(lambda: not survivors(family))
    assert not list((folder / "temp").iterdir())
