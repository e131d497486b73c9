"""Connections between machines, and the secret that the lead and its followers prove to each other over them."""

import contextlib
import hmac
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path

import psutil

from parallelx.errors import UserError
from parallelx.jobs.ranks.cluster.membership import PORT_VARIABLE, Membership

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
KEY_VARIABLE = "PARALLELX_CLUSTER_KEY"
KEY_ADVICE = f"Set {KEY_VARIABLE} to one secret on every machine"

# Its own process, to keep torch out of this one. The first rank to arrive sets the key and the others read it.
_AGREE_THROUGH_STORE = """
import datetime, secrets, sys
from torch.distributed import TCPStore
store = TCPStore(sys.argv[1], int(sys.argv[2]), timeout=datetime.timedelta(seconds=60))
print(store.compare_set("parallelx/key", "", secrets.token_hex()).decode())
"""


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
        if is_lead:
            deliver_challenge(connection, key + b"follower")
            answer_challenge(connection, key + b"lead")
        else:
            answer_challenge(connection, key + b"follower")
            deliver_challenge(connection, key + b"lead")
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


def find_key(membership: Membership) -> bytes:
    """This launch's key, from a secret in the environment, or else torchrun's store or the user's key file."""
    if not (secret := os.environ.get(KEY_VARIABLE)):
        try:
            secret = _ask_torchrun(*membership.torchrun_store) if membership.torchrun_store else _read_key_file()
        except (OSError, subprocess.CalledProcessError) as error:
            cause = error if isinstance(error, OSError) else "torchrun's store did not answer"
            raise UserError(f"No cluster key ({cause}). {KEY_ADVICE}.") from error
    # A key may outlive a launch. This keeps one launch's followers out of another's.
    return hmac.digest(secret.encode(), membership.launch_id.encode(), "sha256")


def _ask_torchrun(address: str, port: int) -> str:
    command = [sys.executable, "-P", "-c", _AGREE_THROUGH_STORE, address, str(port)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]


def _read_key_file() -> str:
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "parallelx" / "cluster-key"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # All ranks get here at once. Linking is atomic, on NFS too, so one whole key wins.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(secrets.token_hex())
            draft.flush()
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    secret = path.read_text().strip()
    if not secret or path.stat().st_mode & 0o077:
        raise PermissionError(f"{path} must hold a secret that only its owner can read")
    return secret
