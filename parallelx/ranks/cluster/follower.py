"""A follower, which is any rank but 0: forwards messages between the lead and this machine's fork server."""

import socket
import time

from parallelx.errors import UserError
from parallelx.ranks.channel import Channel, wait
from parallelx.ranks.cluster import network, trust
from parallelx.ranks.cluster.membership import Membership
from parallelx.ranks.hosts import LocalHost
from parallelx.ranks.messages import JOIN_SECONDS, Event, Hello, Start

_RETRY_SECONDS = 0.2


def follow_lead(membership: Membership, modules: list[str]) -> None:
    """Fork this rank's worker for each of the lead's jobs, until the lead leaves."""
    local = LocalHost(modules)
    try:
        connection = _connect(membership)
        hello = Hello(membership.rank, membership.node, socket.gethostname(), network.gloo_interface(connection))
        lead = Channel(connection)
        try:
            lead.send(hello)
            _relay(lead, local, membership.rank)
        finally:
            lead.close()
    finally:
        local.close()


def _connect(membership: Membership) -> socket.socket:
    key = trust.find_key(membership)
    place = f"{membership.lead_address}:{membership.lead_port}"
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            return _connect_once(membership, key)
        except trust.KeyMismatch:
            raise UserError(
                f"Rank {membership.rank} and the lead at {place} have different keys. "
                f"Set {trust.KEY_VARIABLE} to one secret on every machine."
            ) from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {membership.rank} could not reach the lead at {place} within {JOIN_SECONDS:g} s ({error})."
                ) from error
            time.sleep(_RETRY_SECONDS)


def _connect_once(membership: Membership, key: bytes) -> socket.socket:
    connection = socket.create_connection((membership.lead_address, membership.lead_port), trust.HANDSHAKE_SECONDS)
    try:
        trust.greet_lead(connection, key)
        network.keep_alive(connection)
    except BaseException:
        connection.close()
        raise
    return connection


def _relay(lead: Channel, local: LocalHost, rank: int) -> None:
    running: int | None = None
    while not lead.closed:
        wait([lead, local.channel])
        for event in local.channel.receive():
            lead.send(event)
            if event.kind == "stopped" and event.job == running:
                running = None
        if local.channel.closed and running is not None:
            local.abandon()
            lead.send(Event(running, rank, "lost", local.describe_loss()))
            lead.send(Event(running, rank, "stopped"))
            running = None
        for request in lead.receive():
            if isinstance(request, Start):
                local.revive()
                running = request.job
            local.send(request)
