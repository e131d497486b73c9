"""`python -m parallelx.check -- torchrun --nproc-per-node=2 train.py`"""

import sys

from parallelx.__main__ import main

if __name__ == "__main__":
    sys.exit(main("check"))
