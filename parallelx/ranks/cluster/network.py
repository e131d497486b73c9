"""Connections between machines."""

import os
import socket
import struct
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

import psutil

from parallelx.errors import UserError
from parallelx.ranks.cluster.membership import PORT_VARIABLE

PATIENCE_SECONDS = 20  # for each step of connecting

# A machine that loses power closes nothing. Probing it each second notices within about eight.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 1,
    "TCP_KEEPALIVE": 1,  # macOS's name for the above
    "TCP_KEEPINTVL": 1,
    "TCP_KEEPCNT": 7,
    "TCP_USER_TIMEOUT": 8000,  # probes are not sent while data awaits acknowledgement
}


def listen(lead_address: str, port: int) -> socket.socket:
    """Listen on loopback if that is where followers look for the lead, and otherwise on every interface."""
    try:
        if lead_address.startswith("127."):
            return socket.create_server((lead_address, port))
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))
    except OSError as error:
        raise UserError(
            f"Rank 0 cannot listen on port {port} ({error}). Set {PORT_VARIABLE} to a free port on every machine."
        ) from error


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def authenticate(link: socket.socket, key: bytes, *, is_lead: bool) -> Connection:
    """A connection over `link`, once both sides have proved the key. Raises AuthenticationError.

    `Listener` and `Client` run the same challenges, but would wait for ever for a peer that says nothing.
    """
    link.setblocking(True)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    connection = Connection(os.dup(link.fileno()))
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", PATIENCE_SECONDS, 0))
    try:
        # A key for each role, or one follower's answer could pass as the lead's to another.
        (deliver_challenge if is_lead else answer_challenge)(connection, key + b"follower")
        (answer_challenge if is_lead else deliver_challenge)(connection, key + b"lead")
    except AssertionError as error:  # Python 3.11's answer to a malformed challenge
        raise AuthenticationError from error
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
    return connection


def gloo_interface(link: socket.socket) -> str | None:
    """The network interface for gloo: the user's choice, or else the one that carries `link`.

    Left alone, gloo goes by the host name, which on many machines resolves to loopback.
    """
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return chosen
    own_address = link.getsockname()[0].removeprefix("::ffff:")
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == own_address for address in addresses):
            return interface
    return None
