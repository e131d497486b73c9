"""`python -m parallelx.check -- torchrun --nproc-per-node=2 train.py`"""

import sys

from parallelx.check.cli import main

if __name__ == "__main__":
    sys.exit(main())
