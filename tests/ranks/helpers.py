import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[2]
WORKERS = "tests.ranks.workers"


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def survivors(pids: Iterable[int]) -> list[int]:
    return [pid for pid in pids if is_alive(pid)]


def listed_pids(folder: Path) -> list[int]:
    return [int(path.stem) for path in folder.glob("*.pid")]


def listening_addresses(pid: int) -> list[Any]:
    return [each.laddr for each in psutil.net_connections() if (each.pid, each.status) == (pid, psutil.CONN_LISTEN)]


def eventually(condition: Callable[[], Any], seconds: float = 10) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(condition())


@contextlib.contextmanager
def running(command: list[Any], folder: Path, **environment: str) -> Iterator[subprocess.Popen[str]]:
    """A process with `folder` as its working folder and `folder`/temp as its temporary one."""
    (folder / "temp").mkdir(parents=True, exist_ok=True)
    own = {"PYTHONPATH": str(ROOT), "TMPDIR": str(folder / "temp"), "XDG_CONFIG_HOME": str(folder / "config")}
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | own | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children():
                    child.terminate()
                process.kill()
