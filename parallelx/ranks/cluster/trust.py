"""The cluster key, and the handshake in which the lead and a follower prove it before anything is unpickled."""

import contextlib
import hmac
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from parallelx.errors import UserError
from parallelx.ranks.cluster.membership import Membership

KEY_VARIABLE = "PARALLELX_CLUSTER_KEY"
HANDSHAKE_SECONDS = 20.0

_TOKEN_BYTES = 32  # of a challenge, and of a SHA-256 proof

# Its own process, to keep torch out of this one. The first rank to arrive sets the key and the others read it.
_AGREE_THROUGH_STORE = """
import datetime, secrets, sys
from torch.distributed import TCPStore
store = TCPStore(sys.argv[1], int(sys.argv[2]), timeout=datetime.timedelta(seconds=60))
print(store.compare_set("parallelx/key", "", secrets.token_hex()).decode())
"""


class KeyMismatch(Exception):
    """The other side of the handshake has a different cluster key."""

    pass


def find_key(membership: Membership) -> bytes:
    """This launch's key, from a secret in the environment, or else torchrun's store or the user's key file."""
    if not (secret := os.environ.get(KEY_VARIABLE)):
        try:
            secret = _ask_torchrun(*membership.torchrun_store) if membership.torchrun_store else _read_key_file()
        except (OSError, subprocess.CalledProcessError) as error:
            cause = error if isinstance(error, OSError) else "torchrun's store did not answer"
            raise UserError(f"No cluster key ({cause}). Set {KEY_VARIABLE} to one secret on every machine.") from error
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


def admit_follower(connection: socket.socket, key: bytes) -> None:
    """The lead's half of the handshake. Raises KeyMismatch."""
    challenge = secrets.token_bytes(_TOKEN_BYTES)
    connection.sendall(challenge)
    challenges = challenge + _read_token(connection)
    if not hmac.compare_digest(_read_token(connection), _proof(key, b"follower", challenges)):
        connection.sendall(bytes(_TOKEN_BYTES))  # so that it can tell a refusal from a network fault
        raise KeyMismatch
    connection.sendall(_proof(key, b"lead", challenges))


def greet_lead(connection: socket.socket, key: bytes) -> None:
    """A follower's half of the handshake. Raises KeyMismatch."""
    challenge = secrets.token_bytes(_TOKEN_BYTES)
    challenges = _read_token(connection) + challenge
    connection.sendall(challenge + _proof(key, b"follower", challenges))
    if not hmac.compare_digest(_read_token(connection), _proof(key, b"lead", challenges)):
        raise KeyMismatch


def _proof(key: bytes, role: bytes, challenges: bytes) -> bytes:
    return hmac.digest(key, role + challenges, "sha256")


def _read_token(connection: socket.socket) -> bytes:
    token = b""
    while len(token) < _TOKEN_BYTES:
        if not (piece := connection.recv(_TOKEN_BYTES - len(token))):
            raise ConnectionError("the connection closed during the handshake")
        token += piece
    return token
