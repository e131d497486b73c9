"""Rank 0's side of a cluster: admits the followers, and offers each as a host for its rank's worker."""

import contextlib
import socket
import threading
import time
from dataclasses import dataclass

from parallelx.errors import UserError
from parallelx.ranks.channel import Channel, wait
from parallelx.ranks.cluster import network, trust
from parallelx.ranks.cluster.membership import PORT_VARIABLE, Membership
from parallelx.ranks.failures import WorkerFailed
from parallelx.ranks.messages import JOIN_SECONDS, Hello, Preload, Request, Stop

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
        self.channel.send(Stop(job=-1))


class Lead:
    """Rank 0's connections to the followers. They are admitted in the background, while the parent starts up."""

    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self._followers: dict[int, FollowerHost] = {}
        self._refused: set[str] = set()
        self._modules: list[str] = []
        self._listener: socket.socket | None = None
        self._problem: UserError | None = None
        self._changed = threading.Condition()
        self._opened = time.monotonic()
        threading.Thread(target=self._admit_all, daemon=True).start()

    def followers(self, world_size: int) -> list[FollowerHost]:
        """The hosts of ranks 1 to `world_size` - 1, once they have joined."""
        if world_size > self.membership.world_size:
            raise UserError(
                f"The layout needs {world_size} ranks, but only {self.membership.world_size} were started. "
                "Start one process for each rank, or choose a smaller layout."
            )
        ranks = range(1, world_size)
        if missing := self._wait_for(ranks, JOIN_SECONDS):
            raise self._problem or WorkerFailed(self._describe_absence(missing[0]))
        for rank in ranks:
            follower = self._followers[rank]
            follower.channel.receive()
            if follower.channel.closed:
                raise WorkerFailed(f"rank {rank} {follower.describe_loss()}")
        return [self._followers[rank] for rank in ranks]

    def preload(self, modules: list[str]) -> None:
        with self._changed:
            new = [module for module in modules if module not in self._modules]
            self._modules += new
            for follower in self._followers.values() if new else ():
                follower.send(Preload(new))

    def close(self) -> None:
        # A follower learns that the run is over by losing its connection, so it has to have one first.
        self._wait_for(range(1, self.membership.world_size), _FAREWELL_SECONDS)
        self.disown()

    def disown(self) -> None:
        """Close this process's sockets, without waiting for followers that have not joined."""
        if self._listener:
            self._listener.close()
        for follower in list(self._followers.values()):
            follower.channel.close()

    def _wait_for(self, ranks: range, seconds_since_opening: float) -> list[int]:
        def missing() -> list[int]:
            return [rank for rank in ranks if rank not in self._followers]

        with self._changed:
            seconds = self._opened + seconds_since_opening - time.monotonic()
            self._changed.wait_for(lambda: self._problem or not missing(), seconds)
            return missing()

    def _describe_absence(self, rank: int) -> str:
        place = f"{self.membership.lead_address}:{self.membership.lead_port}"
        reason = f"rank {rank} did not reach the lead at {place} within {JOIN_SECONDS:g} s"
        if self._refused:
            reason += f" ({min(self._refused)} was refused: set {trust.KEY_VARIABLE} to one secret on every machine)"
        return reason

    def _admit_all(self) -> None:
        try:
            key = trust.find_key(self.membership)
            self._listener = listener = self._listen()
        except UserError as problem:
            with self._changed:
                self._problem = problem
                self._changed.notify_all()
            return
        with contextlib.suppress(OSError):
            while True:
                connection, address = listener.accept()
                # A thread each, so that a connection that says nothing holds nobody up.
                threading.Thread(target=self._admit, args=(connection, address[0], key), daemon=True).start()

    def _listen(self) -> socket.socket:
        port = self.membership.lead_port
        try:
            return network.listen(self.membership.lead_address, port)
        except OSError as error:
            raise UserError(
                f"Rank 0 cannot listen on port {port} ({error}). Set {PORT_VARIABLE} to a free port on every machine."
            ) from error

    def _admit(self, connection: socket.socket, address: str, key: bytes) -> None:
        try:
            connection.settimeout(trust.HANDSHAKE_SECONDS)
            trust.admit_follower(connection, key)
            network.keep_alive(connection)
            interface = network.gloo_interface(connection)
        except (OSError, trust.KeyMismatch) as error:
            if isinstance(error, trust.KeyMismatch):
                self._refused = self._refused | {address.removeprefix("::ffff:")}
            connection.close()
            return
        channel = Channel(connection)
        while not (messages := channel.receive()):
            if channel.closed:
                return
            wait([channel])
        follower = FollowerHost(channel, messages[0], interface)
        with self._changed:
            follower.send(Preload(self._modules))
            self._followers[follower.hello.rank] = follower
            if len(self._followers) == self.membership.world_size - 1 and self._listener:
                with contextlib.suppress(OSError):
                    self._listener.shutdown(socket.SHUT_RDWR)  # closing alone leaves accept() listening
                self._listener.close()
            self._changed.notify_all()
