"""Small functions for the tests to run in workers."""

import ctypes
import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from parallelx.jobs.ranks.messages import Rank
from parallelx.utils import progress
from tests.ranks.helpers import listening_addresses


def echo(value: Any) -> Any:
    return value


def echo_rank(rank: Rank, value: Any = None) -> tuple[Rank, Any]:
    return rank, value


def throw(error: BaseException) -> None:
    raise error


def speak(rank: Rank) -> None:
    print(f"stdout of {rank.rank}")
    print(f"stderr of {rank.rank}", file=sys.stderr)
    ctypes.CDLL(None).printf(b"native of %d", rank.rank)


def look_around(rank: Rank | None = None) -> dict[str, Any]:
    return {"folder": os.getcwd(), "environment": dict(os.environ), "modules": set(sys.modules), "server": os.getppid()}


def report_for(seconds: float) -> None:
    progress.report("first")
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        progress.report()
        time.sleep(0.01)
    progress.report("last")


def report_until(rank: Rank, file: str) -> None:
    Path(f"{os.getpid()}.pid").touch()
    while not Path(file).exists():
        report_for(0.05)


def all_reduce(rank: Rank) -> dict[str, Any]:
    import torch

    torch.distributed.init_process_group("gloo", rank.init_method, rank=rank.rank, world_size=rank.world_size)
    total = torch.tensor([rank.rank + 1.0])
    torch.distributed.all_reduce(total)
    progress.report(f"rank {rank.rank} reduced")
    print(f"rank {rank.rank} has {total.item()}")
    listening = [address.ip for address in listening_addresses(os.getpid())]
    return {"total": total.item(), "local": [rank.local_rank, rank.local_world_size], "listening": listening}


def misbehave(rank: Rank, fault: str, culprit: int) -> None:
    """The culprit meets `fault` while the others wait for it in a collective."""
    import torch

    all_reduce(rank)
    if rank.rank == culprit:
        globals()[fault]()
    else:
        torch.distributed.barrier()


def meet_fault(rank: Rank, fault: str, culprit: int) -> None:
    """Like `misbehave`, without the cost of importing torch."""
    print("started")
    globals()[fault if rank.rank == culprit else "hang"]()


def raise_error() -> None:
    raise ValueError("planted\nfault")


def raise_after_hanging_up() -> None:
    import torch

    try:
        raise_error()
    finally:
        torch.distributed.destroy_process_group()
        time.sleep(0.3)


def get_killed() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def get_terminated() -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def segfault() -> None:
    ctypes.string_at(0)


def exit_early() -> None:
    os._exit(3)


def exhaust_memory() -> None:
    import torch

    torch.empty(2**60, dtype=torch.uint8)


def fill_disk() -> None:
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def hang() -> None:
    time.sleep(600)


def freeze() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def skip_the_collective() -> None:
    pass


def kill_server() -> None:
    os.kill(os.getppid(), signal.SIGKILL)
    hang()


def freeze_server() -> None:
    time.sleep(0.2)  # for it to report this worker's start
    os.kill(os.getppid(), signal.SIGSTOP)
    hang()


def kill_follower() -> None:
    keeper = psutil.Process(os.getsid(0))
    keeper.parent().kill()
    hang()


def start_helpers(rank: Rank, folder: Path, fault: str) -> None:
    """Start children, as a compiler would, and list them in `folder`. Once all ranks have, rank 0 meets `fault`."""
    helpers = [subprocess.Popen(["sleep", "600"], start_new_session=apart) for apart in (False, True)]
    for pid in (os.getpid(), *(helper.pid for helper in helpers)):
        (folder / f"{pid}.pid").touch()
    while len(list(folder.glob("*.pid"))) < 3 * rank.world_size:
        time.sleep(0.01)
    progress.report("ready")
    globals()[fault if rank.rank == 0 else "hang"]()
