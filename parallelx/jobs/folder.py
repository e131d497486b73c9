"""Guards a job's folder against a second job."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from parallelx.errors import UserError


class FolderInUse(UserError):
    """Nothing may be written to the folder, not even a result that says so."""


@contextlib.contextmanager
def claiming(folder: Path) -> Iterator[None]:
    """Lock the folder itself. The lock ends with this process, however that ends."""
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderInUse(
                f"Another job is running in {folder}, and one would overwrite the other's files. "
                "Wait for it, or give this one its own hydra.run.dir."
            ) from None
        except OSError:
            # Some network file systems have no locks, and a folder that cannot be made is the job's to report.
            pass
        yield
