"""`python -m parallelx model=gpt2 parallel=tp2`"""

import sys

from parallelx.ranks.cluster import roles
from parallelx.ranks.launcher import get_launcher


def main() -> int:
    if roles.is_follower():
        roles.follow()
        return 0
    # The fork server imports torch while this process imports Hydra and composes.
    get_launcher()
    from parallelx import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
