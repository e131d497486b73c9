"""`python -m parallelx.report DIR...`, which is `parallelx report DIR...`."""

import sys
from collections.abc import Sequence

from parallelx.errors import exiting_on_ctrl_c


def main(arguments: Sequence[str] | None = None) -> int:
    """Compare the results under some folders, and return the exit status."""
    from parallelx.reporting import cli

    return cli.main(arguments)


if __name__ == "__main__":
    sys.exit(exiting_on_ctrl_c(main))
