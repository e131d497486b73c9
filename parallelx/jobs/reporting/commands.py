"""What the commands `check` and `diff` share: their folder, their options for W&B, and their exit status."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from parallelx.config.compose import new_folder
from parallelx.config.schema import WandbConfig
from parallelx.errors import INTERRUPTED, UserError, cannot_write
from parallelx.jobs.reporting.labels import setting
from parallelx.jobs.reporting.terminal import Screen
from parallelx.jobs.reporting.text import printable
from parallelx.jobs.reporting.wandb_session import LINK_FILE, RunLink
from parallelx.result import FILE_NAME, Result

EPILOG = "Exits 0 on pass, 1 on any other verdict, and 2 if the request could not be carried out."
_REFUSED = 2


def exit_status(work: Callable[[], int]) -> int:
    """What `work` returns; or else the status of its refusal or interruption, which is shown."""
    try:
        return work()
    except (UserError, OSError) as error:
        Screen(stderr=True).show(printable(error if isinstance(error, UserError) else cannot_write(error)))
        return _REFUSED
    except KeyboardInterrupt as interruption:
        Screen(stderr=True).show(printable("\n".join(["Interrupted.", *interruption.args])))
        return INTERRUPTED


def add_wandb_options(parser: argparse.ArgumentParser, command: str) -> None:
    add, modes = parser.add_argument, ["auto", "online", "offline", "disabled"]
    add("--wandb", choices=modes, default="auto", help=f"for the {command}'s own run")
    add("--wandb-project", metavar="NAME", default=os.environ.get("WANDB_PROJECT") or WandbConfig().project)
    add("--wandb-log-data", action="store_true", help="also log the notes and an error's reason, which may quote data")


def wandb_settings(options: argparse.Namespace, out: Path, command: str) -> WandbConfig:
    wandb = WandbConfig(mode=options.wandb, project=options.wandb_project, log_data=options.wandb_log_data)
    if wandb.mode != "disabled" and (out / LINK_FILE).exists() and RunLink.load(out) is None:
        raise UserError(f"{out / LINK_FILE} is not a {command}'s, and would be replaced. Choose another --out.")
    return wandb


def out_folder(options: argparse.Namespace) -> Path:
    return Path(os.path.expanduser(options.out or new_folder())).absolute()


def task_of_result(folder: Path) -> str | None:
    """The name of the task or the command whose result is in the folder."""
    try:
        return setting(Result.load(folder / FILE_NAME), "task.name")
    except UserError:
        return None


def refuse_other_result(out: Path, command: str) -> None:
    file = out / FILE_NAME
    if (file.exists() or file.is_symlink()) and task_of_result(out) != command:
        raise UserError(f"{file} is not a {command}'s result, and would be replaced. Choose another --out.")
