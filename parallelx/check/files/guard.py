"""Sets a file aside before each system call of the command that could change it."""

import collections
import contextlib
import functools
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from parallelx.check.files.restore import inodes_written_by, keep_both, may_be_in_call, restore
from parallelx.check.files.seccomp import SystemCall
from parallelx.check.files.vault import SavedPath, Stamp, Vault, digest, stamp_of, status_of
from parallelx.check.folder import RECORD_PREFIX, RecordFolder
from parallelx.errors import UserError

_VAULT_PREFIX = ".parallelx-undo-"
_RENAME_EXCHANGE = 2


@dataclass
class _Change:
    """A change that the command may still be making."""

    entry: SavedPath
    call: SystemCall
    # The path's state at the last look, if the command then seemed to be done with it.
    seen: Stamp | None = None


class FileGuard:
    """Guards the files of this process's descendants.

    It also notes the state in which the command leaves each path, so that what another program writes there later
    is not undone.
    """

    def __init__(self, record: RecordFolder) -> None:
        self._record = Path(os.path.realpath(record.path))
        self._out = self._record.parent
        self._name = secrets.token_hex(8)
        self._vault_name = _VAULT_PREFIX + digest(self._out)[:8]
        self._mount_points = {each.mountpoint for each in psutil.disk_partitions(all=True)}
        self._vaults: dict[Path, Vault] = {}
        self._changes: dict[str, _Change] = {}
        # The paths that the command is done with, by their files' inodes.
        self._done: dict[int, set[str]] = collections.defaultdict(set)
        self._last_calls: dict[int, SystemCall] = {}
        self._pretended_gone: set[str] = set()
        self._is_training = False
        self._notes: list[str] = []
        # A check that was killed has left links to its vaults on other file systems.
        for link in list(self._vault_in(self._out).folder.glob("vault-*")):
            if link.exists():
                self._vault_in(link.readlink().parent)

    def before(self, call: SystemCall, paths: list[str]) -> bool:
        """Set aside what the call could change. Returns False if it must only seem to succeed."""
        self._last_calls[call.thread] = call
        action = call.signature.action
        named = [_locate(call, path, follow=action in ("open", "truncate")) for path in paths]
        path = named[0]
        if any(map(self._is_own, named)) or (action == "rename" and self._holds_own(path)):
            return self._before_own(call, named)
        if path.startswith(("/proc/", "/sys/")):
            return True
        match action:
            case "open" | "truncate":
                self._before_writing(call, path)
            case "create" if path in self._pretended_gone:
                self._pretended_gone.remove(path)
                return False
            case "create" if not os.path.lexists(path):
                self._before_naming(call, path)
            case "remove" if self._holds_own(path):
                self._pretended_gone.add(path)
                return False
            case "remove":
                self._before_removing(call, path)
            case "rename":
                self._before_renaming(call, *named)
            case "link" | "attributes":
                # Whether the call follows a symbolic link depends on its flags. Both ends are cheap to keep.
                for each in {path, os.path.realpath(path)}:
                    if _is_stored(each):
                        self._begin_change_in_place(call, each)
                if action == "link" and not os.path.lexists(named[1]):
                    self._before_naming(call, named[1])
        return True

    def look(self) -> None:
        """Note the state of each path that the command has been done with for two looks in a row."""
        if not self._changes:
            return
        returned = {path for path, change in self._changes.items() if self._has_returned(change.call)}
        written = self._files_being_written()
        for path, change in list(self._changes.items()):
            stamp, status = stamp_of(path), status_of(path)
            if path not in returned or (status and status.st_ino in written):
                change.seen = None
            elif change.seen == stamp:
                self._end_change(path, [stamp])
            else:
                change.seen = stamp

    def command_has_ended(self) -> None:
        for path in list(self._changes):
            self._end_change(path, [stamp_of(path)])

    def restore(self) -> list[str]:
        """Undo the command's changes, unless a check on another machine is still at work and will. Returns notes."""
        return self._notes + [note for vault in reversed(self._vaults.values()) for note in vault.leave()]

    def _before_own(self, call: SystemCall, paths: list[str]) -> bool:
        """The ranks write the record, but a script that clears the folder around it must not remove it."""
        action = call.signature.action
        is_in_vault = self._vault_name in paths[0]
        if (action == "rename" and not all(map(self._is_own, paths))) or (action == "open" and is_in_vault):
            raise UserError(
                f"The script was stopped before it changed {paths[0]}, where the check keeps its own files. "
                "Give --out a folder that the script leaves alone."
            )
        if paths[-1] == str(RecordFolder(self._record).file("lead")) and not self._is_training:
            self._is_training = True
            written = self._files_being_written()
            for path, change in self._changes.items():
                if (status := status_of(path)) and status.st_ino in written:
                    change.entry.mark_training()
        # A vault's links are the user's files, which a `chmod -R` must not reach that way.
        return action != "remove" and not is_in_vault

    def _before_writing(self, call: SystemCall, path: str) -> None:
        flags = call.flags if call.signature.action == "open" else os.O_WRONLY | os.O_CREAT
        if (status := status_of(path)) is None:
            if flags & os.O_CREAT:
                self._before_naming(call, path)
            return
        will_fail = (flags & os.O_CREAT and flags & os.O_EXCL) or not os.access(path, os.W_OK)
        if will_fail or not stat.S_ISREG(status.st_mode) or not flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
            return
        self._begin_change_in_place(call, path)
        status = status_of(path) or status
        for vault in self._vaults.values():
            if vault.holds(status.st_ino) and vault.folder.stat().st_dev == os.stat(os.path.dirname(path)).st_dev:
                vault.save_contents(path, status.st_ino)

    def _before_naming(self, call: SystemCall, path: str) -> None:
        if os.access(os.path.dirname(path), os.W_OK):
            self._begin_change(call, path)

    def _before_removing(self, call: SystemCall, path: str) -> None:
        if _is_stored(path) and os.access(os.path.dirname(path), os.W_OK) and path not in self._changes:
            self._begin_change(call, path)
            # It will be gone, or as it is now if the call fails.
            self._end_change(path, [[], stamp_of(path)])

    def _before_renaming(self, call: SystemCall, source: str, target: str) -> None:
        if call.flags & _RENAME_EXCHANGE:
            for old, new in ((source, target), (target, source)):
                for path in _tree(old):
                    self._begin_change(call, path)
                    self._begin_change(call, new + path.removeprefix(old))
        else:
            for path in _tree(source):
                self._before_removing(call, path)
                self._begin_change(call, target + path.removeprefix(source))

    def _begin_change_in_place(self, call: SystemCall, path: str) -> None:
        """Begin a change of the file's contents or attributes, which its other hard links see too."""
        inode = os.lstat(path).st_ino
        others = (name for name in self._done.pop(inode, ()) if (status := status_of(name)) and status.st_ino == inode)
        for name in {path, *others}:
            self._begin_change(call, name)

    def _begin_change(self, call: SystemCall, path: str) -> None:
        if change := self._changes.get(path):
            entry = change.entry
        else:
            vault = self._vault_for(path)
            if (entry := vault.save(path)).begin_change(self._name):
                entry = self._start_afresh(vault, entry)
        self._changes[path] = _Change(entry, call)
        if self._is_training:
            entry.mark_training()

    def _start_afresh(self, vault: Vault, entry: SavedPath) -> SavedPath:
        """Another program has written to the path since the command did, so that is now the version to put back."""
        self._notes += keep_both(entry)
        if entry.original:
            entry.copy.unlink(missing_ok=True)
        shutil.rmtree(entry.folder)
        entry = vault.save(entry.path)
        entry.begin_change(self._name)
        return entry

    def _end_change(self, path: str, stamps: list[Stamp]) -> None:
        self._changes.pop(path).entry.end_change(self._name, stamps)
        if status := status_of(path):
            self._done[status.st_ino].add(path)

    def _has_returned(self, call: SystemCall) -> bool:
        return self._last_calls[call.thread] is not call or not may_be_in_call(call.thread, call.number)

    def _files_being_written(self) -> set[int]:
        return inodes_written_by([child.pid for child in psutil.Process().children(recursive=True)])

    def _is_own(self, path: str) -> bool:
        return path.startswith(str(self._out / RECORD_PREFIX)) or f"/{self._vault_name}" in path

    def _holds_own(self, path: str) -> bool:
        return any(folder.is_relative_to(path) for folder in self._vaults)

    def _vault_for(self, path: str) -> Vault:
        """The vault from which `path` can be linked: in --out, or else in the highest folder that can be written."""
        folders = self._folders_above(Path(path))
        if folders[-1] != self._folders_above(self._record)[-1]:
            for folder in reversed(folders):
                if os.access(folder, os.W_OK):
                    with contextlib.suppress(OSError):
                        return self._vault_in(folder)
        return self._vault_in(self._out)

    def _folders_above(self, path: Path) -> list[Path]:
        """The folders that hold `path`, up to the top of its mount."""
        folders: list[Path] = []
        for folder in filter(os.path.isdir, path.parents):
            if folders and (str(folders[-1]) in self._mount_points or os.path.ismount(folders[-1])):
                break
            folders.append(folder)
        return folders

    def _vault_in(self, folder: Path) -> Vault:
        if folder not in self._vaults:
            appended = self._record / "appended.log"
            vault = Vault(folder / self._vault_name, functools.partial(restore, appended=appended))
            self._vaults[folder] = vault
            if folder != self._out:
                with contextlib.suppress(OSError):
                    (self._vaults[self._out].folder / f"vault-{digest(folder)}").symlink_to(vault.folder)
        return self._vaults[folder]


def _locate(call: SystemCall, path: str, *, follow: bool) -> str:
    """The path without links, as this process sees it. Its last part is followed only with `follow`."""
    folder, name = os.path.split(path)
    is_descriptor = folder == f"/proc/{call.thread}/fd"
    if follow or is_descriptor or name in (".", ".."):
        located = os.path.realpath(path)
    else:
        located = os.path.join(os.path.realpath(folder), name)
    with contextlib.suppress(OSError):
        seen_by_command = os.stat(folder if path.startswith("/proc/") else f"/proc/{call.thread}/root{folder}")
        here = os.path.realpath(folder)
        is_elsewhere = not (os.path.exists(here) and os.path.samestat(seen_by_command, os.stat(here)))
        is_elsewhere &= not path.startswith("/dev/")
        if is_elsewhere and os.readlink(f"/proc/{call.thread}/ns/mnt") != os.readlink("/proc/self/ns/mnt"):
            raise UserError(
                f"The command was stopped before it changed {path} in a container, whose files the check cannot "
                "see. Run the check inside the container."
            )
    return located


def _is_stored(path: str) -> bool:
    """Whether a file, a folder or a symbolic link is there, and not a device, a socket or nothing."""
    status = status_of(path)
    return bool(status and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK))


def _tree(path: str) -> Iterator[str]:
    if _is_stored(path):
        yield path
    if not os.path.islink(path):
        for folder, folders, files in os.walk(path):
            yield from filter(_is_stored, (os.path.join(folder, name) for name in folders + files))
