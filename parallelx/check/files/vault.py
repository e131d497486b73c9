"""A folder that holds what each path was before the command first changed it.

A file that loses its name is kept by a hard link, which costs nothing, so each file system has a vault of its own.
Only a file that is opened for writing is copied. All of it is on disk, so that it outlasts a killed check, and so that
checks on several machines agree on what was there first.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

# What tells one state of a path from another: empty if nothing is there, and only the type for a folder.
Stamp = list[int]
_FICLONE = 0x40049409


@dataclass(frozen=True)
class OriginalFile:
    inode: int
    mode: int
    user: int
    group: int
    modified_ns: int

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


@dataclass(frozen=True)
class SavedPath:
    """What a vault knows of one path. Its files lie in `folder`."""

    folder: Path
    path: str
    # None if the path is new.
    original: OriginalFile | None

    @property
    def link(self) -> Path:
        """The original file itself, if the file system has hard links."""
        assert self.original
        return self.folder.with_name(f"{self.original.inode}.link")

    @property
    def copy(self) -> Path:
        """The original's contents, if the command could have changed them."""
        return self.link.with_suffix(".copy")

    @property
    def contents(self) -> Path:
        """The file in the vault that has the original's contents."""
        return self.copy if os.path.lexists(self.copy) else self.link

    def begin_change(self, writer: str) -> bool:
        """Note that `writer`'s command may change the path. Returns whether another program has meanwhile."""
        own = self.folder / f"changing-{writer}"
        own.touch()
        left, stamp = self._left(), stamp_of(self.path)
        return left is not None and stamp not in left and list(self.folder.glob("changing-*")) == [own]

    def end_change(self, writer: str, stamps: list[Stamp]) -> None:
        """Note that the command has left the path in one of these states."""
        partial = self.folder / f"partial-{writer}"
        partial.write_text(json.dumps(stamps))
        partial.replace(self.folder / "left.json")
        (self.folder / f"changing-{writer}").unlink(missing_ok=True)

    @property
    def is_as_left(self) -> bool:
        """Whether it is known that no other program has changed the path since the command did."""
        return stamp_of(self.path) in (self._left() or []) and not any(self.folder.glob("changing-*"))

    def mark_training(self) -> None:
        (self.folder / "training").touch()

    @property
    def has_seen_training(self) -> bool:
        return (self.folder / "training").exists()

    def _left(self) -> list[Stamp] | None:
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / "left.json").read_text())
        return None

    @classmethod
    def load(cls, folder: Path) -> "SavedPath":
        path, original = json.loads((folder / "entry.json").read_text())
        return cls(folder, path, original and OriginalFile(**original))


class Vault:
    """Every check that uses it holds a shared lock. `restore` is run by the last to leave, and returns notes."""

    def __init__(self, folder: Path, restore: Callable[["Vault"], list[str]]) -> None:
        self.folder, self._restore = folder, restore
        self._notes: list[str] = []
        self._open()
        if self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
            # Whatever it holds is from a check that was killed.
            self._notes = restore(self)
        while self._lock(fcntl.LOCK_SH) and not os.fstat(self._descriptor).st_nlink:
            os.close(self._descriptor)
            self._open()

    def leave(self) -> list[str]:
        self._lock(fcntl.LOCK_UN)
        is_last = self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB) is not False and self.folder.exists()
        notes = self._notes + (self._restore(self) if is_last else [])
        is_empty = is_last and not any(self.entries())
        # NFS cannot remove a folder while a file in it is open.
        os.close(self._descriptor)
        if is_empty:
            shutil.rmtree(self.folder, ignore_errors=True)
        return notes

    def entries(self) -> Iterator[SavedPath]:
        return (SavedPath.load(file.parent) for file in self.folder.glob("*/entry.json"))

    def save(self, path: str) -> SavedPath:
        """The entry of `path`, which is made now unless it has one."""
        folder = self.folder / digest(path)
        if not (folder / "entry.json").exists():
            folder.mkdir(exist_ok=True)
            original = self._set_aside(path)
            with self._publishing(folder / "entry.json") as partial:
                partial.write_text(json.dumps([path, original and asdict(original)]))
        return SavedPath.load(folder)

    def holds(self, inode: int) -> bool:
        return os.path.lexists(self.folder / f"{inode}.link")

    def save_contents(self, path: str, inode: int) -> None:
        if not os.path.lexists(copy := self.folder / f"{inode}.copy"):
            with self._publishing(copy) as partial:
                _copy(path, partial)

    def _set_aside(self, path: str) -> OriginalFile | None:
        if (status := status_of(path)) is None:
            return None
        if not stat.S_ISDIR(status.st_mode):
            link = self.folder / f"partial-{secrets.token_hex(8)}"
            try:
                os.link(path, link, follow_symlinks=False)
            except FileNotFoundError:
                return None
            except OSError:
                self.save_contents(path, status.st_ino)
            else:
                # On an overlay, linking may give the file another inode.
                status = link.lstat()
                link.replace(self.folder / f"{status.st_ino}.link")
        return OriginalFile(status.st_ino, status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns)

    @contextlib.contextmanager
    def _publishing(self, file: Path) -> Iterator[Path]:
        """Yield a name to write under, which then becomes `file` unless another machine's has.

        The first writer saw the original: no command may change a file until its check has seen `file`.
        """
        partial = self.folder / f"partial-{secrets.token_hex(8)}"
        try:
            yield partial
            try:
                os.link(partial, file, follow_symlinks=False)
            except OSError:
                if not os.path.lexists(file):
                    partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)

    def _open(self) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if self.folder.lstat().st_uid != os.geteuid() and self.folder.parent.stat().st_mode & stat.S_ISVTX:
            raise PermissionError(f"{self.folder} is another user's")
        self._descriptor = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)

    def _lock(self, operation: int) -> bool | None:
        """Whether the lock was taken; None on a file system that has no locks."""
        try:
            fcntl.flock(self._descriptor, operation)
        except BlockingIOError:
            return False
        except OSError:
            return None
        return True


def digest(text: Any) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def status_of(path: str) -> os.stat_result | None:
    """None if nothing is at `path`, or if a link has taken the place of a folder on the way to it."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status if os.path.realpath(os.path.dirname(path)) == os.path.dirname(path) else None


def stamp_of(path: str) -> Stamp:
    if (status := status_of(path)) is None:
        return []
    if stat.S_ISDIR(status.st_mode):
        return [stat.S_IFDIR]
    return [status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns]


def _copy(source: str, target: Path) -> None:
    """Copy a file or a symbolic link. On Btrfs, XFS and ZFS the copy shares its blocks."""
    if stat.S_ISREG(os.lstat(source).st_mode):
        with contextlib.suppress(OSError), open(source, "rb") as reader, target.open("wb") as writer:
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
            return
    shutil.copyfile(source, target, follow_symlinks=False)
