"""Decides each rank's place on its machine, and how the ranks of a job find each other."""

import sys
from pathlib import Path

from parallelx.ranks.cluster.lead import FollowerHost
from parallelx.ranks.cluster.network import free_port
from parallelx.ranks.context import Rank

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}

RankSlot = tuple[Rank, dict[str, str]]
"""A rank, and what to add to its environment."""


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
