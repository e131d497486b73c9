"""What every process of a test cluster runs. The lead runs the jobs given as JSON, and prints what came of them."""

import json
import os
import sys
from pathlib import Path

from parallelx.errors import UserError
from parallelx.jobs.ranks import hosts
from parallelx.jobs.ranks.cluster import roles
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.launcher import get_launcher


def run_job(function: str, world_size: int, *args: object) -> object:
    timeout = float(os.environ.get("JOB_TIMEOUT", 30))
    try:
        return get_launcher().run_ranks(
            f"tests.ranks.workers:{function}", *args, world_size=world_size, logs=Path("logs"), timeout=timeout
        )
    except (WorkerFailed, UserError) as error:
        return str(error)


def main() -> None:
    hosts.STARTUP_MODULES[:] = sys.argv[2:]
    if roles.is_follower():
        roles.follow()
    else:
        print(json.dumps([run_job(*job) for job in json.loads(sys.argv[1])], default=vars))
    assert "torch" not in sys.modules


if __name__ == "__main__":
    main()
