"""Jobs from Python."""

import sys
from collections.abc import Sequence
from pathlib import Path

from parallelx.config.compose import compose
from parallelx.config.schema import Config
from parallelx.jobs.finetune.folder import resumes_run
from parallelx.jobs.ranks.cluster import roles
from parallelx.jobs.ranks.launcher import get_launcher
from parallelx.jobs.reporting.wandb_run import WandbRun
from parallelx.jobs.runner import Interrupted, Unrecorded, run_job
from parallelx.result import Result
from parallelx.utils.ownership import FolderInUse


def run(overrides: Sequence[str] = (), *, config_dir: str | None = None) -> Result:
    """Run one job as `python -m parallelx` would, without printing. Raises ConfigError for bad overrides."""
    if roles.is_follower():
        # Under torchrun or Slurm the script continues in rank 0 alone. This process hosts workers until that ends.
        roles.follow()
        sys.exit()
    config, composed = compose(list(overrides), config_dir=config_dir, cluster_ranks=get_launcher().world_size)
    return run_config(config, Path(composed.hydra.run.dir))


def run_config(config: Config, folder: Path) -> Result:
    """Run one job from a config that was built in code, and save its result in `folder`."""
    folder = folder.absolute()
    run = WandbRun(folder, config.wandb, resumes=resumes_run(config, folder))

    def record(result: Result) -> Result:
        result.save(folder)
        run.finish(result)
        return result

    try:
        return record(run_job(config, folder, run.update, {}))
    except Unrecorded as ending:
        return ending.result
    except FolderInUse as refusal:
        return Result("error", str(refusal))
    except Interrupted as interruption:
        record(interruption.result)
        raise
