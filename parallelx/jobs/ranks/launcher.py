"""Places ranks on machines, and runs functions there in forks of a server that has done the slow imports."""

import atexit
import contextlib
import itertools
import os
import pickle
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parallelx.jobs.ranks.cluster.lead import FollowerHost, Lead
from parallelx.jobs.ranks.cluster.membership import read_membership
from parallelx.jobs.ranks.cluster.network import free_port
from parallelx.jobs.ranks.hosts import STARTUP_MODULES, Host, LocalHost
from parallelx.jobs.ranks.messages import Inbox, Interrupt, Preload, Rank, StartJob
from parallelx.jobs.ranks.watcher import JobMonitor, OnProgress, Worker
from parallelx.utils import stopping

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}

RankSlot = tuple[Rank, dict[str, str]]
"""A rank, and what to add to its environment."""


class Launcher:
    """Runs a function in fresh worker processes and watches them, one job at a time.

    `call` and `run_ranks` raise a worker's UserError or Unsupported as it is, and WorkerFailed for anything else.
    `timeout` is the seconds for which no worker may call `progress.report`, and `on_progress` gets its texts.
    """

    def __init__(self, modules: list[str], lead: Lead | None = None) -> None:
        self._inbox = lead.inbox if lead else Inbox()
        self._local = LocalHost(modules, self._inbox)
        self._lead = lead
        self._job_numbers = itertools.count()
        self._lock = threading.Lock()
        self.scratch: Path = self._local.scratch
        self.world_size: int | None = lead.membership.world_size if lead else None

    def preload(self, modules: list[str]) -> None:
        """Have the servers import these, so that later workers need not. Returns at once."""
        with self._lock:
            self._local.send(Preload(modules))
            if self._lead:
                for follower in self._lead.joined():
                    follower.send(Preload(modules))

    def call(
        self, function: str, *args: Any, name: str, logs: Path, timeout: float, on_progress: OnProgress | None = None
    ) -> Any:
        """Return "module:function"(*args) from one fresh process on this machine."""
        with self._lock:
            number = next(self._job_numbers)
            worker = Worker(name, logs / f"{name}.log", self._local)
            request = StartJob(number, function, pickle.dumps(args, pickle.HIGHEST_PROTOCOL), [None], LOOPBACK_ONLY)
            return JobMonitor(number, [worker], self._inbox, timeout, on_progress).run({self._local: request})[0]

    def run_ranks(
        self,
        function: str,
        *args: Any,
        world_size: int,
        logs: Path,
        timeout: float,
        on_progress: OnProgress | None = None,
        stops_itself: bool = False,
    ) -> list[Any]:
        """Return "module:function"(Rank, *args) from each of `world_size` fresh processes, in rank order.

        With `stops_itself`, SIGTERM and Ctrl-C end nothing, and the function must poll `stopping.is_requested`.
        """
        with self._lock:
            number = next(self._job_numbers)
            store = self.scratch / f"store-{number}"
            pickled_args = pickle.dumps(args, pickle.HIGHEST_PROTOCOL)
            workers: list[Worker] = []
            requests: dict[Host, StartJob] = {}
            for host, (rank, environment) in self._place(world_size, store):
                workers.append(Worker(f"rank {rank.rank}", logs / f"rank{rank.rank}.log", host))
                request = StartJob(number, function, pickled_args, [], environment, stops_itself=stops_itself)
                requests.setdefault(host, request).ranks.append(rank)
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(store.unlink, missing_ok=True)
                if stops_itself:
                    cleanup.enter_context(stopping.deferring(lambda: self._local.channel.send(Interrupt())))
                return JobMonitor(number, workers, self._inbox, timeout, on_progress).run(requests)

    def _place(self, world_size: int, store: Path) -> list[tuple[Host, RankSlot]]:
        if self._lead is None:
            return [(self._local, place) for place in place_on_one_machine(world_size, store)]
        followers = self._lead.followers(world_size)
        if any(follower.hello.node != 0 for follower in followers):
            places = place_across_machines(followers, self._lead.membership.lead_address)
        else:
            places = place_on_one_machine(world_size, store)
        hosts: list[Host] = [self._local, *followers]
        return list(zip(hosts, places, strict=True))

    def close(self) -> None:
        if self._lead:
            self._lead.wait_for_all()
        self._local.close()

    def disown(self) -> None:
        if self._lead:
            self._lead.disown()
        self._local.disown()


def place_on_one_machine(world_size: int, store: Path) -> list[RankSlot]:
    return [(Rank(rank, world_size, rank, world_size, f"file://{store}"), LOOPBACK_ONLY) for rank in range(world_size)]


def place_across_machines(followers: list[FollowerHost], lead_address: str) -> list[RankSlot]:
    nodes = [0, *(follower.hello.node for follower in followers)]
    remote = [follower for follower in followers if follower.hello.node != 0]
    interfaces = {0: remote[0].lead_interface} | {follower.hello.node: follower.hello.interface for follower in remote}
    port = free_port()
    init_method = f"tcp://[{lead_address}]:{port}" if ":" in lead_address else f"tcp://{lead_address}:{port}"
    places = []
    for rank, node in enumerate(nodes):
        environment = {"MASTER_ADDR": lead_address, "MASTER_PORT": str(port)}
        if interface := interfaces[node]:
            environment["GLOO_SOCKET_IFNAME"] = interface
        places.append((Rank(rank, len(nodes), nodes[:rank].count(node), nodes.count(node), init_method), environment))
    return places


_launcher: Launcher | None = None


def get_launcher() -> Launcher:
    """This process's launcher. The first call starts the server and admits any followers, and waits for neither."""
    global _launcher
    if _launcher is None:
        membership = read_membership(os.environ)
        _launcher = Launcher(STARTUP_MODULES, Lead(membership) if membership and membership.rank == 0 else None)
    return _launcher


def _drop_launcher(end: Callable[[Launcher], None]) -> None:
    global _launcher
    launcher, _launcher = _launcher, None
    if launcher:
        end(launcher)


atexit.register(_drop_launcher, Launcher.close)
# A fork of the parent must neither talk to its server nor keep it alive.
os.register_at_fork(after_in_child=lambda: _drop_launcher(Launcher.disown))
