"""Repeats one `parallelx check` of the FSDP2 script, and counts the runs in which a process crashed. Exits 1 on any."""

import argparse
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.planted.scripts import CORRECT

# A rank may crash after its steps are recorded, which leaves the verdict alone and shows only in the logs.
CRASH = re.compile(r"corrupted|double free|(malloc|free|realloc|munmap_chunk)\(\): |Fatal Python error|SIGABRT|SIGSEGV")


def main() -> int:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--runs", type=int, default=50)
    arguments.add_argument("--workers", type=int, default=2, help="checks at a time")
    arguments.add_argument("--warm", action="store_true", help="fork each Python, which skips its imports")
    options = arguments.parse_args()
    # A crash prints its Python stack, and glibc overwrites freed memory, so that a use after free shows sooner.
    os.environ |= {"PYTHONFAULTHANDLER": "1", "MALLOC_PERTURB_": "165"}

    def crashes(number: int) -> bool:
        folder, dtype = Path(tempfile.mkdtemp(prefix="check-crashes-")), ("bfloat16", "float32")[number % 2]
        problem = first_problem(folder, dtype, cold=not options.warm)
        if problem:
            print(f"{number} {dtype}: {problem} (kept in {folder})", flush=True)
        else:
            print(f"{number} {dtype}: pass", flush=True)
            shutil.rmtree(folder)
        return bool(problem)

    with ThreadPoolExecutor(options.workers) as pool:
        crashed = sum(pool.map(crashes, range(options.runs)))
    print(f"{crashed} of {options.runs} checks crashed or did not pass.")
    return int(crashed > 0)


def first_problem(folder: Path, dtype: str, *, cold: bool) -> str | None:
    try:
        result = CORRECT["FSDP2"].check(folder, dtype, cold=cold)
    except AssertionError as error:
        return f"the check itself died: {error}"
    for log in folder.glob("checked/logs/*"):
        for line in log.read_text(errors="replace").splitlines():
            if CRASH.search(line):
                return f"{log.name}: {line}"
    return None if result.verdict == "pass" else f"{result.verdict}: {result.reason}"


if __name__ == "__main__":
    sys.exit(main())
