"""Keeps references from job to job, so that jobs which differ only in layout or backend share one."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_ENTRIES = 64
_MOST_BYTES = 8 * 2**30


class References:
    def __init__(self) -> None:
        # Least recently used first.
        self._entries: dict[Path, tuple[Any, int]] = {}

    def get(self, folder: Path, make: Callable[[], T]) -> T:
        """What `make` returned when it last filled `folder`."""
        entry = self._entries.pop(folder, None)
        if entry is None or not folder.exists():
            self._make_room()
            folder.mkdir(parents=True, exist_ok=True)
            try:
                entry = make(), sum(file.stat().st_size for file in folder.rglob("*"))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        self._entries[folder] = entry
        return entry[0]

    def _make_room(self) -> None:
        while len(self._entries) >= _MOST_ENTRIES or sum(size for _, size in self._entries.values()) > _MOST_BYTES:
            oldest = next(iter(self._entries))
            del self._entries[oldest]
            shutil.rmtree(oldest, ignore_errors=True)
