"""python -m parallelx.check.replay FOLDER STEPS: writes the verdict on a record into its folder."""

import sys
from pathlib import Path

from parallelx.check.folder import RecordFolder
from parallelx.check.replay.judge import judge

if __name__ == "__main__":
    folder = RecordFolder(Path(sys.argv[1]))
    judge(folder, int(sys.argv[2])).save(folder.path)
