"""Undoes what a command did to files, and nothing that another program did."""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from parallelx.check.files.vault import OriginalFile, SavedPath, Vault, status_of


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


# Other running programs may already rely on what the command has compiled into these.
_COMPILERS_CACHES = ("__pycache__", ".triton", "torchinductor_")
_CHUNK_BYTES = 2**24


def restore(vault: Vault, appended: Path) -> list[str]:
    """Put back the older files, remove the new ones that must go, and return notes on what could not be undone.

    What is cut from the end of an older file is added to `appended`, as another program's lines may be among it.
    """
    entries = sorted(vault.entries(), key=lambda entry: entry.path)
    if not entries:
        return []
    in_use = open_for_writing(psutil.pids())
    shared = [entry for entry in entries if _is_shared(entry, in_use)]
    shared_paths = {entry.path for entry in shared}
    own = [entry for entry in entries if entry.path not in shared_paths]
    notes: list[str] = []
    failed: set[str] = set()

    @contextlib.contextmanager
    def restoring(entry: SavedPath) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            failed.add(entry.path)
            notes.append(
                f"{entry.path} could not be restored ({error.strerror}). The original is kept in {vault.folder}. "
                "Fix the cause, and run a check with the same --out to restore it."
            )

    for entry in own:
        if entry.original and _is_open(entry, in_use) and not _is_unchanged(entry):
            with restoring(entry):
                shutil.copy(entry.path, beside := _free_name(f"{entry.path}.during-check"))
                notes.append(
                    f"{entry.path} was restored while another program had it open. The newer copy is {beside}."
                )
    for entry in reversed(_to_remove([entry for entry in own if entry.path not in failed], vault)):
        with restoring(entry):
            _remove(entry.path)
    for entry in own:
        if entry.path not in failed:
            with restoring(entry):
                _put_back(entry, appended)
    for entry in shared:
        with restoring(entry):
            notes += keep_both(entry)
    # A folder may have been read-only, so its mode comes back after its contents.
    for entry in reversed(own):
        if entry.original and entry.path not in failed:
            with restoring(entry):
                _set_attributes(entry.path, entry.original)
    for entry in entries:
        if entry.path not in failed:
            shutil.rmtree(entry.folder)
    if not failed:
        for file in [*vault.folder.glob("*.link"), *vault.folder.glob("*.copy")]:
            file.unlink()
    return notes


def keep_both(entry: SavedPath) -> list[str]:
    """Leave a path that another program has changed too, and put its earlier version beside it. Returns a note."""
    if entry.original is None or entry.original.is_folder or _is_unchanged(entry):
        return []
    note = f"{entry.path} was left as it is, since another program may have changed it too."
    if _has_grown(entry):
        return [f"{note} It may end in lines of the script's."]
    beside = _free_name(f"{entry.path}.before-check")
    os.makedirs(os.path.dirname(beside), exist_ok=True)
    _place(entry.contents, beside)
    _set_attributes(beside, entry.original)
    return [f"{note} Its earlier version is {beside}."]


def _free_name(path: str) -> str:
    names = itertools.chain([path], (f"{path}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name))


def _is_open(entry: SavedPath, in_use: set[tuple[int, int]]) -> bool:
    status = status_of(entry.path)
    return status is not None and (status.st_dev, status.st_ino) in in_use


def _is_shared(entry: SavedPath, in_use: set[tuple[int, int]]) -> bool:
    """Whether another program has written there after the command, or is appending there."""
    if (status := status_of(entry.path)) is None:
        return False
    if entry.original and entry.original.is_folder and stat.S_ISDIR(status.st_mode):
        return False
    return not entry.is_as_left or (_is_open(entry, in_use) and (entry.original is None or _has_grown(entry)))


def _to_remove(entries: list[SavedPath], vault: Vault) -> list[SavedPath]:
    """The entries, parents first, at whose path something stands that must go.

    What the script's setup has finished stays, such as a download. But not in a folder where older files come back,
    since a mix of both could be wrong: an old data file under a new index, say.
    """
    changed = [entry for entry in entries if entry.original and not _is_unchanged(entry)]
    cleared = {os.path.dirname(entry.path) for entry in changed if not _was_empty(entry)}
    changed_paths = {entry.path for entry in changed}
    going = []
    for entry in entries:
        if (status := status_of(entry.path)) is None:
            continue
        if entry.original:
            if entry.path in changed_paths and not _is_same_file(entry):
                cleared.add(entry.path)
                going.append(entry)
        elif os.path.dirname(entry.path) in cleared:
            cleared.add(entry.path)
            going.append(entry)
        elif any(part.startswith(_COMPILERS_CACHES) for part in entry.path.split(os.sep)):
            continue
        elif entry.has_seen_training or vault.holds(status.st_ino) or stat.S_ISDIR(status.st_mode):
            going.append(entry)
    return going


def _remove(path: str) -> None:
    """Remove a file, or a folder if nothing is left in it."""
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif not os.listdir(path):
        os.rmdir(path)


def _put_back(entry: SavedPath, appended: Path) -> None:
    if entry.original is None or _is_unchanged(entry):
        return
    if entry.original.is_folder:
        os.makedirs(entry.path)
        return
    if _has_grown(entry):
        appended.parent.mkdir(exist_ok=True)
        with open(entry.path, "rb") as file, appended.open("ab") as log:
            file.seek(entry.copy.stat().st_size)
            log.write(os.fsencode(f"\n==> {entry.path} <==\n") + file.read(_CHUNK_BYTES))
    if not _is_same_file(entry):
        os.makedirs(os.path.dirname(entry.path), exist_ok=True)
        _place(entry.link if os.path.lexists(entry.link) else entry.copy, entry.path)
    if not _is_unchanged(entry) and stat.S_ISREG(entry.original.mode):
        # In place, for the file's other names and for programs that have it open.
        if not os.access(entry.path, os.W_OK):
            os.chmod(entry.path, stat.S_IRUSR | stat.S_IWUSR)
        with entry.copy.open("rb") as copy, open(entry.path, "r+b") as file:
            shutil.copyfileobj(copy, file, _CHUNK_BYTES)
            file.truncate()


def _place(kept: Path, path: str) -> None:
    try:
        os.link(kept, path, follow_symlinks=False)
    except FileExistsError:
        raise
    except OSError:
        shutil.copyfile(kept, path, follow_symlinks=False)


def _set_attributes(path: str, original: OriginalFile) -> None:
    status = os.lstat(path)
    # Only its owner may set these, and a file that others may write to need not be this user's.
    with contextlib.suppress(PermissionError):
        if not original.is_folder and status.st_mtime_ns != original.modified_ns:
            os.utime(path, ns=(status.st_atime_ns, original.modified_ns), follow_symlinks=False)
        if status.st_mode != original.mode and not stat.S_ISLNK(status.st_mode):
            os.chmod(path, stat.S_IMODE(original.mode))
        if (status.st_uid, status.st_gid) != (original.user, original.group):
            os.chown(path, original.user, original.group, follow_symlinks=False)


def _is_same_file(entry: SavedPath) -> bool:
    """Whether the original itself is at the path, whatever its contents are now."""
    status, original = status_of(entry.path), entry.original
    if status is None or original is None or stat.S_IFMT(status.st_mode) != stat.S_IFMT(original.mode):
        return False
    if original.is_folder:
        return True
    # Without a link to hold it, the inode may have been reused. That is harmless only for a regular file, which
    # can be rewritten from its copy.
    return status.st_ino == original.inode and (os.path.lexists(entry.link) or stat.S_ISREG(original.mode))


def _is_unchanged(entry: SavedPath) -> bool:
    if not _is_same_file(entry):
        return False
    if not _has_copy(entry):
        return True
    return os.path.getsize(entry.path) == entry.copy.stat().st_size and _starts_with_copy(entry)


def _has_grown(entry: SavedPath) -> bool:
    """Whether the file is the original with more at its end."""
    if not (_is_same_file(entry) and _has_copy(entry)):
        return False
    return os.path.getsize(entry.path) > entry.copy.stat().st_size and _starts_with_copy(entry)


def _has_copy(entry: SavedPath) -> bool:
    return bool(entry.original and stat.S_ISREG(entry.original.mode) and entry.copy.exists())


def _starts_with_copy(entry: SavedPath) -> bool:
    with contextlib.suppress(PermissionError), entry.copy.open("rb") as copy, open(entry.path, "rb") as file:
        return all(chunk == file.read(len(chunk)) for chunk in iter(lambda: copy.read(_CHUNK_BYTES), b""))
    return False


def _was_empty(entry: SavedPath) -> bool:
    """True of a lock file, which libraries make and remove as they work."""
    if entry.original is None or entry.original.is_folder:
        return False
    return entry.contents.lstat().st_size == 0
