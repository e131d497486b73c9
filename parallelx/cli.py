"""The command line: checks the overrides, has Hydra run each job, and shows the results."""

import argparse
import os
import re
import signal
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from parallelx import sweep
from parallelx.config.compose import CONF, asks_for_sweep, compose, lenient, plain
from parallelx.config.schema import Config, WandbConfig
from parallelx.config.validate import validate
from parallelx.errors import ConfigError, UserError
from parallelx.jobs.finetune.folder import goes_on
from parallelx.jobs.folder import FolderInUse
from parallelx.jobs.runner import Interrupted, run_job
from parallelx.ranks.cluster import roles
from parallelx.ranks.launcher import get_launcher
from parallelx.ranks.watcher import OnProgress
from parallelx.reporting.compare import publish
from parallelx.reporting.progress import Progress
from parallelx.reporting.terminal import Screen, show_line, show_problems, show_result
from parallelx.reporting.wandb_run import WandbRun
from parallelx.result import Result

_REFUSED, _INTERRUPTED = 2, 130
# Slurm sends SIGTERM when a preemption's grace time starts, and again when it ends.
_SUBMITIT_ATTEMPTS = 3


class _Stop(BaseException):
    """Leaves Hydra with an exit status. Hydra would catch an Exception, and print its traceback."""

    def __init__(self, status: int) -> None:
        self.status = status


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.argv[1:] = _checked_arguments(sys.argv[1:])
        status = _run_hydra()
        if started := sweep.Sweep.current:
            results = started.results()
            publish(results, started.folder)
            started.finish()
            status = status or int(any(result.verdict in ("fail", "error") for result in results))
        return status
    except ConfigError as error:
        show_problems(error.problems)
        return _REFUSED
    except UserError as error:
        Screen(stderr=True).show(str(error))
        return 1
    except KeyboardInterrupt:
        Screen(stderr=True).show("Interrupted." + " The same command resumes the sweep." * bool(sweep.Sweep.current))
        return _INTERRUPTED


def _checked_arguments(arguments: list[str]) -> list[str]:
    """Validate the command line, and return the arguments for Hydra.

    Hydra alone would stop at the first mistake and suggest nothing.
    """
    # Some launchers add --local_rank. The environment says the same.
    text = re.sub(r"\0--local[-_]rank[=\0]-?\d+", "", "".join(f"\0{argument}" for argument in arguments))
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    arguments = text.split("\0")[1:]
    known, for_hydra = parser.parse_known_intermixed_args(arguments)
    if for_hydra:
        return lenient(arguments)
    is_sweep = known.multirun or asks_for_sweep(known.overrides, known.config_dir)
    compose(known.overrides, config_dir=known.config_dir, sweep=is_sweep, cluster_ranks=get_launcher().world_size)
    flags = ["--multirun"] * known.multirun + ([f"--config-dir={known.config_dir}"] if known.config_dir else [])
    return flags + lenient(known.overrides)


def _run_hydra() -> int:
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(_job)()
    except _Stop as stop:
        return stop.status
    return 0


def _run_job(config: Config, folder: Path, on_progress: OnProgress) -> Result:
    """Run the job. Under submitit, start it again if a signal has ended its workers.

    submitit's task outlives SIGTERM to await its requeue. If it returned instead, the job would count as finished.
    """
    for _ in range(_SUBMITIT_ATTEMPTS - 1 if "SUBMITIT_EXECUTOR" in os.environ else 0):
        try:
            result = run_job(config, folder, on_progress)
        except Interrupted as interruption:
            if not sweep.was_cut_short(interruption.result):
                raise
        else:
            if not sweep.was_cut_short(result):
                return result
    return run_job(config, folder, on_progress)


def _run_live(config: Config, folder: Path, run: WandbRun, *, shows_stages: bool) -> Result:
    def tell(news: object) -> None:
        progress.update(news)
        run.update(news)

    with Progress(shows_stages=shows_stages) as progress:
        return _run_job(config, folder, tell)


def _job(composed: DictConfig) -> None:
    # hydra-submitit-launcher calls this in every task of the Slurm job.
    if roles.is_follower():
        return roles.follow()
    runtime = HydraConfig.get()
    folder, in_sweep = Path(runtime.runtime.output_dir), runtime.mode == RunMode.MULTIRUN
    values, is_interrupted = plain(composed), False
    digest = sweep.job_digest(values) if in_sweep else ""
    if in_sweep and (earlier := sweep.finished_result(folder, digest)):
        return show_line(earlier)
    group = "-".join(Path(runtime.sweep.dir).parts[-2:]).strip("/-") if in_sweep else None
    try:
        config = validate(values, cluster_ranks=get_launcher().world_size)
    except ConfigError as error:
        result = Result("error", str(error), config=values)
        run = WandbRun(folder, WandbConfig(**values["wandb"]), group)
    else:
        run = WandbRun(folder, config.wandb, group, resumes=goes_on(config, folder))
        try:
            result = _run_live(config, folder, run, shows_stages=not in_sweep or sys.stderr.isatty())
        except FolderInUse as refusal:
            Screen(stderr=True).show(str(refusal))
            raise _Stop(1) from None
        except Interrupted as interruption:
            result, is_interrupted = interruption.result, True
    try:
        result.save(folder)
    except OSError as error:
        show_result(result)
        Screen(stderr=True).show(f"result.json cannot be written in {folder} ({error.strerror}). Make room there.")
        raise _Stop(1) from error
    (show_line if in_sweep else show_result)(result)
    line = run.finish(result)
    if not in_sweep:
        Screen().show(line)
    if is_interrupted:
        raise KeyboardInterrupt
    if not in_sweep:
        raise _Stop(int(not result.succeeded))
    sweep.mark_finished(folder, digest)
    if values["sweep"]["fail_fast"] and result.verdict in ("fail", "error"):
        raise _Stop(1)
