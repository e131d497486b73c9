"""`parallelx model=gpt2 parallel=tp2`, `parallelx check ...` and `parallelx report ...`"""

import importlib
import sys

from parallelx.ranks.cluster import roles
from parallelx.ranks.launcher import get_launcher

_COMMANDS = {"check": "parallelx.check.cli", "report": "parallelx.report"}


def main() -> int:
    if sys.argv[1:] and sys.argv[1] in _COMMANDS:
        return importlib.import_module(_COMMANDS[sys.argv[1]]).main(sys.argv[2:])
    if roles.is_follower():
        roles.follow()
        return 0
    # The fork server imports torch while this process imports Hydra and composes.
    get_launcher()
    from parallelx import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
