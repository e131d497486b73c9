"""Host memory in huge pages, which is faster to touch for the first time and to read."""

import contextlib
import mmap


def map_huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE)
    # Only Linux has the advice, and not every kernel takes it.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # type: ignore[attr-defined, unused-ignore]
    return memory
