"""What /proc says about the files that processes are writing."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path


def open_for_writing(pids: Iterable[int]) -> set[tuple[int, int]]:
    """The device and inode of each file that one of these processes has open for writing."""
    files = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    # The link's own mode says how the file was opened.
                    if link.lstat().st_mode & stat.S_IWUSR and stat.S_ISREG((status := link.stat()).st_mode):
                        files.add((status.st_dev, status.st_ino))
    return files


def inodes_written_by(pids: list[int]) -> set[int]:
    """Those of the files that are open or mapped for writing. A mapping's device need not be its file's."""
    inodes = {inode for _, inode in open_for_writing(pids)}
    for pid in pids:
        with contextlib.suppress(OSError):
            mappings = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            inodes |= {int(line.split()[4]) for line in mappings if b" rw-s " in line}
    return inodes


def may_be_in_call(thread: int, number: int) -> bool:
    """False once the thread is known to have returned from its system call: it has ended, or waits somewhere else."""
    try:
        return Path(f"/proc/{thread}/syscall").read_text().split()[0] in ("running", str(number))
    except OSError:
        return os.path.exists(f"/proc/{thread}")
