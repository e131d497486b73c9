"""Sockets between machines."""

import os
import socket

import psutil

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
    if lead_address.startswith("127."):
        return socket.create_server((lead_address, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def keep_alive(connection: socket.socket) -> None:
    """Turn on TCP keep-alive, so that a lost machine is noticed within seconds."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def gloo_interface(connection: socket.socket) -> str | None:
    """The network interface for gloo: the user's choice, or else the one that carries `connection`.

    Left alone, gloo goes by the host name, which on many machines resolves to loopback.
    """
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return chosen
    own_address = connection.getsockname()[0].removeprefix("::ffff:")
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == own_address for address in addresses):
            return interface
    return None
