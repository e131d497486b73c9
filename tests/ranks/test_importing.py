"""The fork server leaves to its workers any module whose import starts the GPU."""

import shutil
import subprocess

import psutil
import pytest

from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.launcher import Launcher
from tests.ranks.helpers import WORKERS

pytestmark = pytest.mark.slow

# As CUDA's: nothing answers before cuInit, and a fork of a process that has called it cannot.
DRIVER = """
#include <unistd.h>
static int owner;
int cuInit(unsigned flags) { if (!owner) owner = getpid(); return owner == getpid() ? 0 : 3; }
int cuDeviceGetCount(int *count) { *count = 1; return owner == getpid() ? 0 : 3; }
"""
LOADS_DRIVER = "import ctypes; driver = ctypes.CDLL({path!r})"
STARTS_DRIVER = """
from loads_driver import driver
driver.cuInit(0)
def start(): return driver.cuInit(0)
"""
# As asyncio does from Python 3.12 on. The worker's pipes say nothing of its end, since they close long before.
UNSETS_WAKEUP = """
import os, signal, time
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
def die_quietly():
    os.closerange(0, 1000)
    time.sleep(0.5)
    os._exit(3)
"""
COUNTS_GPUS = """
import os, torch
os.register_at_fork(after_in_child=lambda: setattr(torch.cuda, "_is_in_bad_fork", lambda: True))
def is_in_bad_fork(): return torch.cuda._is_in_bad_fork()
"""


@pytest.fixture
def call(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return lambda launcher, function: launcher.call(function, name="job", logs=tmp_path, timeout=30)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in driver")
def test_a_module_that_starts_the_driver_without_torch(tmp_path, call):
    library = str(tmp_path / "libcuda.so.1")
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    (tmp_path / "loads_driver.py").write_text(LOADS_DRIVER.format(path=library))
    (tmp_path / "starts_driver.py").write_text(STARTS_DRIVER)
    launcher = Launcher(["loads_driver", "starts_driver", "colorsys"])
    try:
        for _ in range(2):
            assert call(launcher, "starts_driver:start") == 0
            launcher.preload(["starts_driver"])
        modules = call(launcher, f"{WORKERS}:look_around")["modules"]
        assert modules & {"loads_driver", "starts_driver", "colorsys"} == {"loads_driver", "colorsys"}
    finally:
        launcher.close()


def test_a_module_after_which_torch_refuses_forks(tmp_path, call):
    (tmp_path / "counts_gpus.py").write_text(COUNTS_GPUS)
    launcher = Launcher(["torch"])
    try:
        launcher.preload(["counts_gpus"])
        assert call(launcher, "counts_gpus:is_in_bad_fork") is False
        assert "torch" in call(launcher, f"{WORKERS}:look_around")["modules"]
    finally:
        launcher.close()


def test_an_import_that_crashes_is_tried_once_and_costs_no_other(tmp_path, call):
    tries = tmp_path / "tries"
    (tmp_path / "crashes.py").write_text(f"import os; open({str(tries)!r}, 'a', 1).write('x\\n'); os._exit(1)")
    launcher = Launcher(["colorsys", "crashes", "wave"])
    try:
        launcher.preload(["crashes"])
        seen = call(launcher, f"{WORKERS}:look_around")
        assert {"colorsys", "wave"} <= seen["modules"]
        assert tries.read_text() == "x\n"
        assert [each.pid for each in psutil.Process(seen["server"]).parent().children()] == [seen["server"]]
    finally:
        launcher.close()


def test_a_death_is_noticed_after_an_import_has_unset_the_wakeup(tmp_path, call):
    (tmp_path / "unsets.py").write_text(UNSETS_WAKEUP)
    launcher = Launcher(["unsets", "colorsys"])
    try:
        with pytest.raises(WorkerFailed, match="exited with code 3"):
            call(launcher, "unsets:die_quietly")
    finally:
        launcher.close()
