"""A run's checkpoints on disk, and how the same command finds them again. The parent reads them without torch."""

import contextlib
import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from parallelx.config.compose import plain
from parallelx.config.schema import Config
from parallelx.errors import UserError
from parallelx.jobs.finetune.journal import Journal, Start
from parallelx.jobs.folder import FolderInUse, claiming
from parallelx.utils.redaction import redact

JOURNAL = "finetune"
# In checkpoints/ until the run has ended well, holding a digest of its settings.
_UNFINISHED = ".unfinished"
# The keys that decide the losses. The layout, the machine and how often the run saves or checks do not.
_DECIDING: dict[str, Any] = {
    "model": {"name_or_path", "revision", "weights", "size", "architecture", "dimensions", "config"},
    "task": {"batch_size", "seq_len", "lr", "weight_decay", "clip", "dropout", "warmup_steps", "lr_schedule", "resume"},
    "optimizer": True,
    "adapter": {"name", "r", "alpha", "dropout", "targets", "path"},
    "data": {"name", "field", "pair", "label", "labels", "chat_template", "tokenizer", "shuffle", "shuffle_mb", "pack"},
    "dtype": True,
    "seed": True,
}


class Checkpoints:
    """The folders checkpoints/step-N. Each appears in one step once it is whole, and goes in one step."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> Path | None:
        return self.path(steps[-1]) if (steps := self.steps()) else None

    def prune(self, keep: int, last_verified: int) -> None:
        """Keep the newest, and also the last one that a verification has followed."""
        steps = self.steps()
        good = max((step for step in steps if step <= last_verified), default=None)
        for step in (step for step in steps[:-keep] if step != good):
            shutil.rmtree(self.path(step).rename(self.folder / f".step-{step}.removed"), ignore_errors=True)

    def set_aside(self, after: int) -> list[int]:
        """Rename the checkpoints after a step to suspect-step-N, which no run resumes from. Returns their steps."""
        steps = [step for step in self.steps() if step > after]
        for step in steps:
            shutil.rmtree(suspect := self.folder / f"suspect-step-{step}", ignore_errors=True)
            self.path(step).rename(suspect)
        return steps

    def begin(self, config: Config) -> None:
        """Clear away what a killed save has left, and let the same command find this folder."""
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        (self.folder / _UNFINISHED).write_text(_digest(config))

    def finish(self) -> None:
        (self.folder / _UNFINISHED).unlink(missing_ok=True)


def deciding_settings(config: Config) -> dict[str, Any]:
    """The settings that decide the losses, by dotted key. `config` is as the user gave it."""
    settings: dict[str, Any] = {}
    for name, value in redact(config.model_dump(mode="json", include=_DECIDING)).items():
        settings |= {f"{name}.{key}": v for key, v in value.items()} if isinstance(value, dict) else {name: value}
    return settings


def goes_on(config: Config, run_folder: Path) -> bool:
    """Whether the job continues a run that was begun in this folder."""
    checkpoints = Checkpoints(run_folder)
    return config.is_finetune and not config.dry_run and bool(checkpoints.steps())


def own_start(config: Config, run_folder: Path) -> Start | None:
    """The start at the folder's last checkpoint, if it has one. Raises FolderInUse if that is another run's."""
    if (own := Checkpoints(run_folder).latest()) is None:
        return None
    try:
        journal = read_journal(own)
    except UserError as error:
        raise FolderInUse(f"{error} Remove it to go on from the one before.") from None
    if changes := _changes(journal.settings, deciding_settings(config)):
        raise FolderInUse(
            f"{run_folder} holds a run with other settings: {changes}. Set them back, or choose another "
            f"hydra.run.dir; with task.resume={own} that run starts from this one's last step."
        )
    return Start(journal, own)


def refuse_other_jobs(config: Config, run_folder: Path) -> None:
    """Raise FolderInUse if the folder holds a fine-tuning run that this job does not continue, and would overwrite."""
    if config.is_finetune and not config.dry_run:
        own_start(config, run_folder)
        return
    if (latest := Checkpoints(run_folder).latest()) is None:
        return
    try:
        read_journal(latest)
    except UserError:
        # Some other program's checkpoints.
        return
    raise FolderInUse(
        f"{run_folder} holds a fine-tuning run, whose result and model this job would replace. "
        "Choose another hydra.run.dir."
    )


def first_start(config: Config) -> Start:
    """The start of a new run: at `task.resume`, which may be a checkpoint or a run's folder, or else at step 1."""
    settings = deciding_settings(config)
    if not config.task.resume:
        return Start(Journal(settings, 0))
    given = Path(config.task.resume).expanduser().absolute()
    given = Checkpoints(given).latest() or given
    journal = read_journal(given)
    changes = _changes(journal.settings, settings | {"task.resume": journal.settings.get("task.resume")})
    journal.note(f"The run goes on from {given}" + (f", with other settings: {changes}." if changes else "."))
    journal.settings = settings
    return Start(journal, given, is_chosen=True)


def read_journal(checkpoint: Path) -> Journal:
    try:
        return Journal.from_json(json.loads((checkpoint / "training" / "state.json").read_bytes())["extra"][JOURNAL])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{checkpoint} is damaged, or is no checkpoint of task=finetune ({error!r:.100}).") from error


def _changes(saved: dict[str, Any], given: dict[str, Any]) -> str:
    """Describe the settings that differ. A key that is newer than the saved run is not compared."""
    keys = [key for key in saved | given if key in saved or key.startswith("optimizer.")]
    changed = [key for key in keys if saved.get(key) != given.get(key)]
    return ", ".join(f"{key} was {saved.get(key)} and is {given.get(key)}" for key in changed)


def _digest(config: Config) -> str:
    task, data = config.task, config.data
    rest = [task.steps, task.epochs, data.path, data.subset, data.split, data.eval_path, data.eval_split]
    return hashlib.sha256(json.dumps([deciding_settings(config), rest], sort_keys=True).encode()).hexdigest()


def _run_folder(new: str, *, _root_: DictConfig) -> str:
    """The folder of an unfinished run with these settings that has a checkpoint and is not running, or else `new`."""
    markers = []
    with contextlib.suppress(UserError, ValueError):
        if OmegaConf.select(_root_, "task.name") == "finetune":
            config = Config.model_validate(plain(_root_))
            if config.sweep.resume and not config.dry_run:
                markers = sorted(Path("outputs").glob(f"*/*/checkpoints/{_UNFINISHED}"), reverse=True)
    for marker in markers:
        folder = marker.parents[1]
        with contextlib.suppress(OSError, FolderInUse):
            if marker.read_text() == _digest(config) and Checkpoints(folder).steps():
                with claiming(folder):
                    return str(folder)
    return new


OmegaConf.register_new_resolver("parallelx.run_folder", _run_folder, replace=True)
