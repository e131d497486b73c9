"""`parallelx model=gpt2 parallel=tp2`, and the commands `preview`, `check`, `diff` and `report`."""

import gc
import importlib
import os
import sys

from parallelx import __version__
from parallelx.errors import INTERRUPTED

_COMMANDS = {
    "check": "parallelx.check.cli",
    "diff": "parallelx.diff.cli",
    "preview": "parallelx.api.cli.preview",
    "report": "parallelx.jobs.reporting.cli",
}


def main() -> int:
    """Run the command line, and return the exit status. Slow imports come later, so that Ctrl-C is quiet in them."""
    try:
        return _run(sys.argv[1:])
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED


def _run(arguments: list[str]) -> int:
    if arguments and arguments[0] in _COMMANDS:
        return importlib.import_module(_COMMANDS[arguments[0]]).main(arguments[1:])
    if "--version" in arguments:
        print(f"parallelx {__version__}")
        return 0
    if {"--help", "-h", "install=bash", "query=bash"} & set(arguments):
        from parallelx.api.cli import usage

        return usage.main(arguments)
    from parallelx.jobs.ranks.cluster import roles
    from parallelx.jobs.ranks.launcher import get_launcher

    # `patch=my_kernels.apply` is found in the working folder, as under `python -m`.
    sys.path.append(os.getcwd())
    if roles.is_follower():
        roles.follow()
        return 0
    # The fork server imports torch while this process imports Hydra and composes.
    get_launcher()
    from parallelx.api.cli import run

    status = run.main()
    # Or the interpreter would look through all of W&B's and pandas' objects before it exits.
    gc.freeze()
    return status


if __name__ == "__main__":
    sys.exit(main())
