"""Rank 0's side of a cluster: admits the followers, and offers each as a host for its rank's worker."""

import contextlib
import functools
import socket
import threading
import time
from concurrent import futures
from dataclasses import dataclass
from multiprocessing import AuthenticationError

from parallelx.errors import UserError
from parallelx.jobs.ranks.cluster.membership import Membership
from parallelx.jobs.ranks.cluster.network import KEY_ADVICE, authenticate, find_key, gloo_interface, listen
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.messages import JOIN_SECONDS, Abandon, Channel, Hello, Inbox, Request

_FAREWELL_SECONDS = 30.0


@dataclass(eq=False)
class FollowerHost:
    """The lead's connection to one follower, as a `Host`."""

    channel: Channel
    hello: Hello
    lead_interface: str | None
    """The interface through which the lead's machine reaches this follower."""

    def send(self, request: Request) -> None:
        self.channel.send(request)

    def describe_loss(self) -> str:
        return f"was lost: its process on {self.hello.host_name} ended or can no longer be reached"

    def abandon(self) -> None:
        self.channel.send(Abandon())


class Lead:
    """Rank 0's connections to the followers. They are admitted in the background, while the parent starts up."""

    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self.inbox = Inbox()
        self._arrivals = {rank: futures.Future[FollowerHost]() for rank in range(1, membership.world_size)}
        self._refusal = ""
        self._listener: socket.socket | None = None
        self._opened = time.monotonic()
        threading.Thread(target=self._admit_all, daemon=True).start()

    def followers(self, world_size: int) -> list[FollowerHost]:
        """The hosts of ranks 1 to `world_size` - 1, once they have joined."""
        if world_size > self.membership.world_size:
            raise UserError(
                f"The layout needs {world_size} ranks, but only {self.membership.world_size} were started. "
                "Start one process for each rank, or choose a smaller layout."
            )
        hosts = [self._wait_for(rank) for rank in range(1, world_size)]
        if lost := next((host for host in hosts if host.channel.closed), None):
            raise WorkerFailed(f"rank {lost.hello.rank} {lost.describe_loss()}")
        return hosts

    def joined(self) -> list[FollowerHost]:
        return [arrival.result() for arrival in self._arrivals.values() if arrival.done() and not arrival.exception()]

    def wait_for_all(self) -> None:
        """Before exiting, let late followers connect: they learn of the exit only by losing their connection."""
        futures.wait(self._arrivals.values(), self._opened + _FAREWELL_SECONDS - time.monotonic())

    def disown(self) -> None:
        """In a fork of this process, close its copies of the sockets."""
        if self._listener:
            self._listener.close()
        for follower in self.joined():
            follower.channel.connection.close()

    def _wait_for(self, rank: int) -> FollowerHost:
        try:
            return self._arrivals[rank].result(self._opened + JOIN_SECONDS - time.monotonic())
        except TimeoutError:
            absence = f"rank {rank} did not reach the lead at {self.membership.lead_place} within {JOIN_SECONDS:g} s"
            raise WorkerFailed(absence + self._refusal) from None

    def _admit_all(self) -> None:
        try:
            key = find_key(self.membership)
            self._listener = listener = listen(self.membership.lead_address, self.membership.lead_port)
        except UserError as problem:
            for arrival in self._arrivals.values():
                arrival.set_exception(problem)
            return
        with listener, contextlib.suppress(OSError):
            while True:
                link, address = listener.accept()
                admit = functools.partial(self._admit, listener, link, address[0], key)
                try:
                    # A thread each, so that a connection that says nothing holds nobody up.
                    threading.Thread(target=admit, daemon=True).start()
                except RuntimeError:  # Python 3.12.0 to 3.12.2 start none while exiting
                    admit()

    def _admit(self, listener: socket.socket, link: socket.socket, address: str, key: bytes) -> None:
        with link, contextlib.suppress(EOFError, OSError):
            try:
                connection = authenticate(link, key, is_lead=True)
            except AuthenticationError:
                self._refusal = f" ({address.removeprefix('::ffff:')} was refused. {KEY_ADVICE})"
                return
            hello = connection.recv()
            arrival = self._arrivals[hello.rank]
            try:
                arrival.set_result(FollowerHost(Channel(connection, self.inbox), hello, gloo_interface(link)))
            except RuntimeError as no_threads:
                arrival.set_exception(no_threads)
            if all(each.done() for each in self._arrivals.values()):
                with listener:
                    listener.shutdown(socket.SHUT_RDWR)  # on Linux, closing alone leaves accept() listening
