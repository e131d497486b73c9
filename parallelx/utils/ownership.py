"""Knows which files in a folder parallelx wrote, so that it replaces no others."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from parallelx.errors import UserError
from parallelx.utils.files import write_atomically

# A larger file is known by its size and its two ends. parallelx's weights have their checksum in the header.
_END_BYTES = 2**22


class FolderInUse(UserError):
    """Nothing may be written to the folder, not even a result that says so."""


class _Entries(BaseModel):
    # The fingerprint of each file as the writer left it, by its path in the folder.
    files: dict[str, str] = {}
    # Patterns of files that are the writer's whatever they hold: it is at work on them, or was killed.
    claimed: list[str] = []
    facts: dict[str, Any] = {}


class Ledger:
    """The files that one kind of writer, such as a job, has left in a folder. It is kept in a hidden file there.

    A writer calls `refuse_foreign`, `claim`s the same glob patterns, writes, and `seal`s. A file that anyone changes
    after that is no longer the writer's. Copying or moving the folder changes nothing.
    """

    def __init__(self, folder: Path, writer: str) -> None:
        self._folder = folder
        self._path = folder / f".parallelx-{writer}.json"
        try:
            self._entries, self.is_new = _Entries.model_validate_json(self._path.read_bytes()), False
        except (OSError, ValueError):
            self._entries, self.is_new = _Entries(), True

    @property
    def facts(self) -> dict[str, Any]:
        """Whatever else the writer keeps with the ledger."""
        return self._entries.facts

    def matching(self, patterns: Iterable[str]) -> list[Path]:
        return sorted({path for pattern in patterns for path in self._folder.glob(pattern) if not path.is_dir()})

    def fingerprints(self, patterns: Iterable[str]) -> dict[str, str]:
        return {self._name(path): _fingerprint(path) for path in self.matching(patterns) if _is_plain_file(path)}

    def owned(self, patterns: Iterable[str]) -> list[Path]:
        claimed = set(self.matching(self._entries.claimed))
        return [path for path in self.matching(patterns) if path in claimed or self._is_unchanged(path)]

    def adopt(self, patterns: Iterable[str]) -> None:
        """Take files for the writer's that it left before there was a ledger."""
        self._entries.files |= self.fingerprints(patterns)

    def refuse_foreign(self, patterns: list[str], instead: str) -> None:
        """Raise FolderInUse if a file that matches is not the writer's. `instead` is the way to another folder."""
        owned = set(self.owned(patterns))
        for path in self.matching(patterns):
            if path not in owned:
                was_recorded = self._name(path) in self._entries.files
                origin = "was changed after parallelx wrote it" if was_recorded else "was not written here by parallelx"
                raise FolderInUse(f"{path} {origin}, and would be replaced. Move it away, or {instead}.")

    def claim(self, patterns: Iterable[str]) -> None:
        self._entries.claimed = sorted({*self._entries.claimed, *patterns})
        self._save()

    def release(self, patterns: Iterable[str]) -> None:
        """Give up a claim. The files that an earlier `seal` recorded stay the writer's."""
        self._entries.claimed = sorted(set(self._entries.claimed) - set(patterns))

    def seal(self, still_claimed: Iterable[str] = ()) -> None:
        """Record the claimed files as they are now. Those `still_claimed` keep changing, as logs do."""
        entries, kept = self._entries, set(still_claimed)
        files = entries.files | self.fingerprints(set(entries.claimed) - kept)
        entries.files = {name: files[name] for name in sorted(files) if os.path.lexists(self._folder / name)}
        entries.claimed = [pattern for pattern in entries.claimed if pattern in kept]
        self._save()

    def _is_unchanged(self, path: Path) -> bool:
        recorded = self._entries.files.get(self._name(path))
        return recorded is not None and _is_plain_file(path) and recorded == _fingerprint(path)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def _save(self) -> None:
        write_atomically(self._path, self._entries.model_dump_json(indent=2) + "\n")


def mentions(path: Path, mark: bytes) -> bool:
    """Whether this is a file with the mark near its start. That identifies parallelx's files without a ledger."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(_END_BYTES)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _fingerprint(path: Path) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(len(start), size - _END_BYTES))
        return f"{size} bytes, crc {zlib.crc32(file.read(), zlib.crc32(start)):08x}"
