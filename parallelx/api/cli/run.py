"""The command line: checks the overrides, has Hydra run each job, and shows the results."""

import argparse
import math
import os
import re
import signal
import sys
from pathlib import Path
from typing import TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from parallelx import sweep
from parallelx.config.compose import asks_for_sweep, compose, config_folder, hydra_message, plain, sweep_overrides
from parallelx.config.overrides import lenient
from parallelx.config.presets import CONF, offer_presets
from parallelx.config.schema import Config, SweepConfig, WandbConfig
from parallelx.config.validate import validate
from parallelx.errors import INTERRUPTED, ConfigError, UserError, cannot_write
from parallelx.jobs.finetune.folder import resumes_run
from parallelx.jobs.ranks.cluster import roles
from parallelx.jobs.ranks.launcher import get_launcher
from parallelx.jobs.reporting.compare import publish
from parallelx.jobs.reporting.objective import Objective
from parallelx.jobs.reporting.overrides import given
from parallelx.jobs.reporting.progress import ProgressDisplay
from parallelx.jobs.reporting.terminal import Screen, short_path, show_line, show_problems, show_result
from parallelx.jobs.reporting.wandb_run import WandbRun
from parallelx.jobs.runner import Interrupted, Unrecorded, opening, run_job
from parallelx.result import FILE_NAME, Result
from parallelx.utils.ownership import FolderInUse
from parallelx.utils.redaction import redact, redact_files, remember_secrets

_REFUSED = 2
# Slurm sends SIGTERM when a preemption's grace time starts, and again when it ends.
_SUBMITIT_RETRIES = 2
_JOB_KEYS_OF_HYDRA = ("hydra.searchpath", "hydra.job.env_set")
_Section = TypeVar("_Section", SweepConfig, WandbConfig)


class _Stop(BaseException):
    """Carries an exit status out of Hydra. Hydra would catch an Exception, and print its traceback."""


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.argv[1:] = _checked_arguments(sys.argv[1:])
        status = _run_hydra()
        if started := sweep.Sweep.current:
            if status and started.withdraw():
                return status
            results = started.results()
            publish(results, started.folder)
            _withdraw_false_winner(started.folder)
            started.finish()
            status = status or int(any(result.verdict in ("fail", "error") for result in results))
        return status
    except ConfigError as error:
        show_problems(error.problems)
        return _REFUSED
    except UserError as error:
        Screen(stderr=True).show(str(error))
        return 1
    except BrokenPipeError:
        # A reader such as `head` has left.
        return 1
    except (OSError, sweep.CannotWrite) as error:
        _say_why_it_stopped(cannot_write(error) if isinstance(error, OSError) else str(error))
        return 1
    except KeyboardInterrupt:
        _say_why_it_stopped("Interrupted.")
        return INTERRUPTED


def _say_why_it_stopped(reason: str) -> None:
    Screen(stderr=True).show(f"{reason} The same command resumes the sweep." if sweep.Sweep.current else reason)


def _withdraw_false_winner(folder: Path) -> None:
    """Delete Optuna's result if no job had a valid objective. It would name the first job as the best."""
    best = folder / sweep.BEST
    if best.exists() and OmegaConf.select(OmegaConf.load(best), "best_value") in (math.inf, -math.inf):
        best.unlink()
        Screen(stderr=True).show("The search has no winner: no job passed with a valid objective.")


def _checked_arguments(arguments: list[str]) -> list[str]:
    """Validate the command line, and return the arguments for Hydra.

    Hydra alone would stop at the first mistake and suggest nothing.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    # Some launchers add --local_rank. The environment says the same.
    text = re.sub(r"\0--local[-_]rank[=\0]-?\d+", "", "".join(f"\0{argument}" for argument in arguments))
    arguments = text.split("\0")[1:]
    known, for_hydra = parser.parse_known_intermixed_args(arguments)
    folder = config_folder(known.config_dir)
    if for_hydra:
        offer_presets(arguments, folder)
        return lenient(arguments)
    is_sweep = known.multirun or asks_for_sweep(known.overrides, known.config_dir)
    ranks = get_launcher().world_size
    config, composed = compose(known.overrides, config_dir=known.config_dir, sweep=is_sweep, cluster_ranks=ranks)
    if composed.hydra.output_subdir is not None:
        raise ConfigError(["With hydra.output_subdir, Hydra could overwrite another job's record. Drop that key."])
    # Refuses a wrong direction before the first job.
    Objective.of(config.objective, composed.hydra.sweeper.get("direction"))
    overrides = lenient(known.overrides)
    if is_sweep:
        overrides += sweep_overrides(known.overrides, composed)
    flags = ["--multirun"] if known.multirun else []
    if folder:
        flags.append(f"--config-dir={folder}")
    return flags + overrides


def _run_hydra() -> int:
    # Otherwise Hydra prints an error's traceback and exits.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(_job)()
    except _Stop as stop:
        return stop.args[0]
    except HydraException as error:
        raise ConfigError([hydra_message(error)]) from error
    return 0


def _run_job(config: Config, folder: Path, record: dict[str, str], *listeners: ProgressDisplay | WandbRun) -> Result:
    """Run the job. Under submitit, start it again if a signal has ended its workers.

    submitit's task outlives SIGTERM to await its requeue. If it returned instead, the job would count as finished.
    """

    def on_progress(update: object) -> None:
        for listener in listeners:
            listener.update(update)

    for _ in range(_SUBMITIT_RETRIES if "SUBMITIT_EXECUTOR" in os.environ else 0):
        try:
            if not sweep.was_cut_short(result := run_job(config, folder, on_progress, record)):
                return result
        except (Interrupted, Unrecorded) as ending:
            if not sweep.was_cut_short(ending.result):
                raise
        # Whatever checkpoints are there now are this job's own.
        config = config.model_copy(update={"sweep": config.sweep.model_copy(update={"resume": True})})
    return run_job(config, folder, on_progress, record)


def _job(composed: DictConfig) -> float | None:
    """Run one job, and return its objective."""
    # hydra-submitit-launcher calls this in every task of the Slurm job.
    if roles.is_follower():
        roles.follow()
        return None
    try:
        result = _run_and_record(composed)
    except Unrecorded as ending:
        show_result(ending.result)
        raise _Stop(1) from None
    except FolderInUse as refusal:
        Screen(stderr=True).show(str(refusal))
        raise _Stop(1) from None
    except OSError as error:
        raise sweep.CannotWrite(error) from error
    objective = Objective.of_result(result)
    if result.direction and (reason := objective.why_missing(result)):
        Screen(stderr=True).show(reason)
        raise _Stop(_REFUSED)
    return objective.value(result)


def _hydra_record(composed: DictConfig) -> dict[str, str]:
    """The files that Hydra would write in .hydra/, by name. With hydra.output_subdir=null there are none."""
    if "hydra.output_subdir=null" in HydraConfig.get().overrides.hydra:
        return {}
    runtime = OmegaConf.to_container(HydraConfig.get())
    parts = {"config": composed, "hydra": {"hydra": runtime}, "overrides": HydraConfig.get().overrides.task}
    return {f"{name}.yaml": redact(OmegaConf.to_yaml(part)) for name, part in parts.items()}


def _own_command() -> list[str]:
    """The arguments that run the current job alone, in a new folder and without its sweep's launcher."""
    runtime = HydraConfig.get()
    sources = [source.path for source in runtime.runtime.config_sources if source.provider == "command-line"]
    command = [f"--config-dir={short_path(Path(folder))}" for folder in sources]
    command += [text for text in runtime.overrides.task if not text.startswith("sweep.swept=")]
    command += [text for text in runtime.overrides.hydra if text.lstrip("+").startswith(_JOB_KEYS_OF_HYDRA)]
    if runtime.runtime.choices.get("experiment"):
        # An experiment may start its sweep without -m.
        command.append("hydra.mode=RUN")
    return redact(command)


def _run_and_record(composed: DictConfig) -> Result:
    runtime = HydraConfig.get()
    folder = Path(runtime.runtime.output_dir)
    in_sweep = runtime.mode == RunMode.MULTIRUN
    values = plain(composed)
    remember_secrets(values)
    digest, group = "", None
    if in_sweep:
        # Hydra has written the overrides there.
        redact_files([Path(runtime.sweep.dir, sweep.RECORD)])
        digest = sweep.job_digest(values)
        if earlier := sweep.finished_result(folder, digest):
            show_line(earlier)
            return earlier
        group = "-".join(Path(runtime.sweep.dir).parts[-2:]).strip("/-")
    record, command = _hydra_record(composed), _own_command()
    sweep_config = _section_or(SweepConfig(), values.get("sweep"))
    swept = {key: text for key, text in given(command).items() if key in sweep_config.swept}
    is_interrupted = False
    try:
        config = validate(values, cluster_ranks=get_launcher().world_size)
    except ConfigError as error:
        result = Result("error", redact(str(error)), config=redact(values))
        # It writes no more than the plainest job does.
        with opening(Config(), folder, record) as own:
            own.begin()
        run = WandbRun(folder, _section_or(WandbConfig(mode="disabled"), values.get("wandb")), group, swept=swept)
    else:
        run_id = None if in_sweep else os.environ.get("WANDB_RUN_ID")
        run = WandbRun(folder, config.wandb, group, resumes=resumes_run(config, folder), run_id=run_id, swept=swept)
        try:
            with ProgressDisplay(shows_stages=not in_sweep or sys.stderr.isatty()) as progress:
                result = _run_job(config, folder, record, progress, run)
        except Interrupted as interruption:
            result, is_interrupted = interruption.result, True
    result.command = command
    if direction := runtime.sweeper.get("direction"):
        result.direction = "maximize" if Objective.of("auto", direction).maximizes else "minimize"
    try:
        result.save(folder)
    except OSError as error:
        show_result(result)
        raise OSError(error.errno, error.strerror, str(folder / FILE_NAME)) from error
    if in_sweep:
        show_line(result)
        run.finish(result)
    else:
        show_result(result)
        Screen().show(run.finish(result))
    if is_interrupted:
        raise KeyboardInterrupt
    if not in_sweep:
        raise _Stop(int(not result.succeeded))
    sweep.mark_finished(folder, digest)
    if sweep_config.fail_fast and result.verdict in ("fail", "error"):
        raise _Stop(1)
    return result


def _section_or(fallback: _Section, values: object) -> _Section:
    """One section of a config that may have been refused, or `fallback` if the mistake is in that section."""
    try:
        return fallback.model_validate(values)
    except ValueError:
        return fallback
