"""Gives each process that torchrun or Slurm started its role.

Rank 0 leads. Any other follows: it only forwards messages between the lead and its own machine's fork server.
"""

import contextlib
import os
import socket
import sys
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection

from parallelx.errors import INTERRUPTED, UserError
from parallelx.jobs.ranks import messages
from parallelx.jobs.ranks.cluster.membership import Membership, read_membership
from parallelx.jobs.ranks.cluster.network import KEY_ADVICE, PATIENCE_SECONDS, authenticate, find_key, gloo_interface
from parallelx.jobs.ranks.hosts import STARTUP_MODULES, LocalHost
from parallelx.jobs.ranks.launcher import get_launcher
from parallelx.utils import stopping

_RETRY_SECONDS = 0.2

_has_followed = False


def is_follower() -> bool:
    """Whether to call `follow` and do nothing else. On rank 0 this also starts admitting the followers."""
    try:
        membership = read_membership(os.environ)
    except UserError as error:
        sys.exit(str(error))
    if membership and membership.rank == 0:
        get_launcher()
    return membership is not None and membership.rank > 0


def follow() -> None:
    """Host this rank's workers, and return when the lead has left."""
    global _has_followed
    membership = read_membership(os.environ)
    assert membership and membership.rank > 0, "only a follower can follow"
    if _has_followed:
        return
    _has_followed = True
    try:
        _follow_lead(membership)
    except UserError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _follow_lead(membership: Membership) -> None:
    """Fork this rank's worker for each of the lead's jobs, until the lead leaves."""
    inbox = messages.Inbox()
    job = -1
    with (
        contextlib.closing(LocalHost(STARTUP_MODULES, inbox)) as local,
        contextlib.closing(messages.Channel(_join(membership), inbox)) as lead,
        contextlib.ExitStack() as until_stop,
    ):
        for source, message in iter(inbox.get, (lead, None)):
            if isinstance(message, messages.Abandon | messages.StopJob):
                until_stop.close()
            elif isinstance(message, messages.StartJob) and message.stops_itself:
                until_stop.enter_context(stopping.deferring(lambda: local.channel.send(messages.Interrupt())))
            if isinstance(message, messages.Abandon):
                local.abandon()
            elif source is lead:
                if isinstance(message, messages.StartJob):
                    job = message.job
                local.send(message)
            elif message is not None:
                lead.send(message)
            elif source is local.channel:
                local.abandon()
                lead.send(messages.Event(job, membership.rank, "lost", local.describe_loss()))
                lead.send(messages.Event(job, membership.rank, "stopped"))


def _join(membership: Membership) -> Connection:
    key = find_key(membership)
    rank, place = membership.rank, membership.lead_place
    address = membership.lead_address, membership.lead_port
    deadline = time.monotonic() + messages.JOIN_SECONDS
    while True:
        try:
            with socket.create_connection(address, PATIENCE_SECONDS) as link:
                connection = authenticate(link, key, is_lead=False)
                connection.send(messages.Hello(rank, membership.node, socket.gethostname(), gloo_interface(link)))
                return connection
        except AuthenticationError:
            raise UserError(f"Rank {rank} and the lead at {place} have different keys. {KEY_ADVICE}.") from None
        except (EOFError, OSError) as error:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {rank} could not reach the lead at {place} within {messages.JOIN_SECONDS:g} s ({error!r})."
                ) from error
            time.sleep(_RETRY_SECONDS)
