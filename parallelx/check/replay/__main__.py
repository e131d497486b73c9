"""python -m parallelx.check.replay FOLDER: waits for a record, and writes the verdict on it into its folder.

It is started beside the ranks, so that its imports take no time of their own.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

from parallelx.check.folder import RecordFolder, library_stamps
from parallelx.check.replay.judge import judge
from parallelx.check.slopes import hook_functions
from parallelx.models.randomness import switch_off_functional_dropout

if __name__ == "__main__":
    folder = RecordFolder(Path(sys.argv[1]))
    loaded = library_stamps()
    while (steps := folder.read("steps to replay")) is None:
        if folder.read("uses transformers"):
            with contextlib.suppress(ImportError):
                import transformers.modeling_utils  # noqa: F401
            loaded = library_stamps() | loaded
        time.sleep(0.05)
    rank = folder.statuses()[0]
    if sys.argv[2:] != ["again"] and rank.libraries | loaded != loaded | rank.libraries:
        # The command has installed other versions since, or has set where they are found.
        path = os.pathsep.join([str(folder.path), *rank.path])
        os.execve(
            rank.python, [rank.python, "-m", __package__, sys.argv[1], "again"], os.environ | {"PYTHONPATH": path}
        )
    sys.path[:] = dict.fromkeys([*rank.path, *sys.path])
    switch_off_functional_dropout()
    hook_functions()
    judge(folder, steps).save(folder.path)
    sys.stdout.flush()
    # Unloading torch takes a second.
    os._exit(0)
