"""Finds the secret that the lead and its followers prove to each other."""

import contextlib
import hmac
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from parallelx.errors import UserError
from parallelx.ranks.cluster.membership import Membership

KEY_VARIABLE = "PARALLELX_CLUSTER_KEY"
KEY_ADVICE = f"Set {KEY_VARIABLE} to one secret on every machine"

# Its own process, to keep torch out of this one. The first rank to arrive sets the key and the others read it.
_AGREE_THROUGH_STORE = """
import datetime, secrets, sys
from torch.distributed import TCPStore
store = TCPStore(sys.argv[1], int(sys.argv[2]), timeout=datetime.timedelta(seconds=60))
print(store.compare_set("parallelx/key", "", secrets.token_hex()).decode())
"""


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
