"""The command line of `parallelx check`."""

import argparse
import functools
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path

import cloudpickle

import parallelx
from parallelx.check.faults import ACCEPTABLE, OWN_LOSS, option_for
from parallelx.check.folder import CheckSettings
from parallelx.check.run import CheckRun
from parallelx.jobs.reporting import commands
from parallelx.jobs.reporting.progress import ProgressDisplay
from parallelx.jobs.reporting.terminal import Screen, show_result
from parallelx.jobs.reporting.text import number_option
from parallelx.jobs.reporting.wandb_run import log_result
from parallelx.result import Result
from parallelx.utils.redaction import redact, remember_secrets

_steps, _seconds = number_option(int, 1, "a whole number from 1"), number_option(float, 1e-9, "a number of seconds")
_skipped = number_option(int, 0, "a whole number")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("give the training command after --, as in: -- torchrun --nproc-per-node=2 train.py")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return commands.exit_status(lambda: _check(options))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="parallelx check",
        usage="%(prog)s [options] -- COMMAND...",
        description="Run a training command unchanged, stop it after its first optimizer steps, and replay those on "
        "the unsplit model.",
        epilog=commands.EPILOG,
    )
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, help="the folder for the results; with several machines, on a shared disk")
    add("--steps", metavar="N", type=_steps, default=3, help="optimizer steps to watch (default: %(default)s)")
    add("--skip", metavar="N", type=_skipped, default=0, help="optimizer steps to run unwatched first (default: 0)")
    add("--keep-record", action="store_true", help="leave a record of the watched steps in --out, for `diff`")
    add(
        "--timeout", metavar="SECONDS", type=_seconds, default=900, help="the wait for each step (default: %(default)s)"
    )
    add("--accept", metavar="NAME", type=_finding, action="append", default=[], help="accept a finding as intended")
    accept = functools.partial(add, action="append_const", dest="accept")
    accept("--accept-mean-of-means", const="mean of means", help="accept a loss that averages micro-batches' means")
    accept("--own-loss", const=OWN_LOSS, help="trust the script's loss, and check only what follows from it")
    add("--unguarded-files", action="store_true", help="do not undo what the command does to files")
    commands.add_wandb_options(parser, "check")
    add("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="torchrun, accelerate launch, deepspeed or python")
    return parser


def _finding(given: str) -> str:
    names = {option_for(name): name for name in ACCEPTABLE}
    if option_for(given) not in names:
        raise argparse.ArgumentTypeError(f"{given!r} is not a finding that can be accepted. Use: {', '.join(names)}")
    return names[option_for(given)]


def _check(options: argparse.Namespace) -> int:
    out = commands.out_folder(options)
    root = str(Path(parallelx.__file__).absolute().parents[1])
    lent = str(Path(cloudpickle.__file__).absolute().parents[1])
    guards_files = not options.unguarded_files
    settings = CheckSettings(options.steps, root, lent, options.accept, guards_files, options.skip, options.keep_record)
    wandb = commands.wandb_settings(options, out, "check")
    remember_secrets(options.command)
    progress = ProgressDisplay()
    run = CheckRun(options.command, out, settings, options.timeout, progress.update)
    with progress, run.result() as result:
        if not run.follows:
            _describe(result, options)
            result = redact(result)
            result.save(out)
    show_result(result)
    if not run.follows:
        Screen().show(log_result(result, out, wandb))
    return int(result.verdict != "pass")


def _describe(result: Result, options: argparse.Namespace) -> None:
    """Add what was asked for to the config, in which the replay has put what it found."""
    command = redact(options.command)
    script = next((word for word in command if word.endswith((".py", ".sh"))), None)
    if script is None:
        script = command[command.index("-m") + 1] if "-m" in command[:-1] else command[0]
    asked = {"steps": options.steps, "skip": options.skip, "accept": options.accept}
    asked |= {"accept_mean_of_means": "mean of means" in options.accept, "own_loss": OWN_LOSS in options.accept}
    result.config |= {"task": {"name": "check", "script": Path(script).name, "command": shlex.join(command), **asked}}
