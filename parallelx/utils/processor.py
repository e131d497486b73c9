"""Which processor this is."""

import contextlib
import functools
import platform
import re
from pathlib import Path


@functools.cache
def processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
