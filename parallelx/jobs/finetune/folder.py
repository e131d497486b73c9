"""A run's checkpoints on disk, and how the same command finds them again. The parent reads them without torch."""

import contextlib
import hashlib
import itertools
import json
import re
import shutil
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from parallelx.checkpoint.checksums import has_checksum, verify_state
from parallelx.config.compose import plain
from parallelx.config.schema import Config
from parallelx.config.traits import traits_of
from parallelx.errors import UserError
from parallelx.jobs.finetune.journal import Journal
from parallelx.jobs.folder import claiming
from parallelx.tasks.identity import RunIdentity
from parallelx.utils.ownership import FolderInUse

JOURNAL = "finetune"
# In checkpoints/ until the run has ended well, holding a digest of its settings.
_UNFINISHED = ".unfinished"
# What a checkpoint holds. A model's own code comes with its config.
_DESCRIPTIONS = ("config.json", "generation_config.json", "adapter_config.json", "configuration_*.py")
_WEIGHTS = ("model.safetensors", "model.safetensors.*.json", "model-*-of-*.safetensors", "adapter_model.safetensors")
_TRAINING = ("state.json", "*/shapes.json", "*/rank*.safetensors", "generators.safetensors", "trained*.safetensors*")


class Checkpoints:
    """The folders checkpoints/step-N. Each appears in one step once it is whole, and goes in one step."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def newest_first(self) -> list[Path]:
        return [self.path(step) for step in reversed(self.steps())]

    def prune(self, keep: int, last_verified: int, best: int | None = None) -> None:
        """Keep the newest, the last one that a verification has followed, and that of the `best` step."""
        steps = self._own_steps()
        good = max((step for step in steps if step <= last_verified), default=None)
        for step in steps[:-keep]:
            if step not in (good, best):
                self._remove(self.path(step))

    def set_aside_unverified(self, last_verified: int) -> list[str]:
        """After a failure, mark the checkpoints that no passed verification has followed. Returns a note on any."""
        steps = [step for step in self._own_steps() if step > last_verified]
        for step in reversed(steps):
            self.set_aside(self.path(step), "suspect")
        if not steps:
            return []
        return [
            f"The checkpoints from step {steps[0]} on were saved after the last verification that passed, so they "
            "are now named suspect-step-N. To resume from one anyway, give it its old name."
        ]

    def set_aside(self, checkpoint: Path, why: str) -> Path:
        """Rename a checkpoint to WHY-step-N, which no run resumes from or removes. A second one gets a number."""
        names = (f"{why}-{checkpoint.name}" + (f".{number}" if number > 1 else "") for number in itertools.count(1))
        return checkpoint.rename(next(self.folder / name for name in names if not (self.folder / name).exists()))

    def clear_leftovers(self) -> None:
        """Remove what a killed save or removal has left."""
        for leftover in [*self.folder.glob(".step-*.partial-*"), *self.folder.glob(".step-*.removed")]:
            shutil.rmtree(leftover, ignore_errors=True)

    def begin(self, config: Config) -> None:
        """Let the same command find this folder."""
        self.folder.mkdir(exist_ok=True)
        (self.folder / _UNFINISHED).write_text(_digest(config))

    def finish(self) -> None:
        (self.folder / _UNFINISHED).unlink(missing_ok=True)

    def _remove(self, checkpoint: Path) -> None:
        """Files that others have put in a checkpoint stay, in kept-step-N."""
        own = [path for pattern in _WEIGHTS for path in checkpoint.glob(pattern)]
        own = [path for path in own if path.suffix == ".json" or has_checksum(path)]
        own += [path for pattern in _TRAINING for path in checkpoint.glob(f"training/{pattern}")]
        small = [path for pattern in _DESCRIPTIONS for path in checkpoint.glob(pattern)]
        if checkpoint.is_symlink() or all(path.is_dir() for path in set(checkpoint.rglob("*")) - {*own, *small}):
            shutil.rmtree(checkpoint.rename(self.folder / f".{checkpoint.name}.removed"), ignore_errors=True)
            return
        kept = self.set_aside(checkpoint, "kept")
        for path in own:
            (kept / path.relative_to(checkpoint)).unlink()

    def _own_steps(self) -> list[int]:
        """A folder without a journal may be another program's."""
        return [step for step in self.steps() if _journal_or_none(self.path(step))]


def resumes_run(config: Config, run_folder: Path) -> bool:
    """Whether the job continues a run that was begun in this folder."""
    return config.task.traits.keeps_checkpoints and not config.dry_run and bool(Checkpoints(run_folder).steps())


def refuse_other_jobs(config: Config, run_folder: Path) -> None:
    """Raise FolderInUse if the folder holds checkpoints that this job does not continue, and would overwrite."""
    checkpoints = Checkpoints(run_folder).newest_first()
    journal = next(filter(None, map(_journal_or_none, checkpoints)), None)
    if not resumes_run(config, run_folder):
        if journal:
            raise FolderInUse(
                f"{run_folder} holds a fine-tuning run, whose result and model this job would replace. "
                "Choose another hydra.run.dir."
            )
        return
    if journal is None:
        raise FolderInUse(
            f"{checkpoints[0]} is damaged, or is no checkpoint of task=finetune, and there is no other to resume from. "
            "Copy it again, or choose another hydra.run.dir."
        )
    if not config.sweep.resume:
        raise FolderInUse(
            f"{run_folder} holds a fine-tuning run, and sweep.resume=false would start a new one over it. Choose "
            "another hydra.run.dir, or drop sweep.resume=false to resume."
        )
    identity = RunIdentity.of(config)
    if changes := identity.describe(identity.changed_settings(journal.identity), journal.identity):
        raise FolderInUse(
            f"{run_folder} holds a run with other settings: {changes}. Set them back, or choose another "
            f"hydra.run.dir. To continue there from this run's last step, add task.resume={run_folder}."
        )


def read_journal(checkpoint: Path) -> Journal:
    path = checkpoint / "training" / "state.json"
    try:
        verify_state(state := json.loads(path.read_bytes()), path)
        return Journal.from_json(state["extra"][JOURNAL])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{checkpoint} is damaged, or is no checkpoint of task=finetune ({error!r:.100}).") from error


def _journal_or_none(checkpoint: Path) -> Journal | None:
    try:
        return read_journal(checkpoint)
    except UserError:
        return None


def _digest(config: Config) -> str:
    task, data = config.task, config.data
    rest = [task.steps, task.epochs, data.path, data.subset, data.split, data.eval_path, data.eval_split]
    return hashlib.sha256(json.dumps([RunIdentity.of(config).settings, rest], sort_keys=True).encode()).hexdigest()


def _run_folder(new: str, *, _root_: DictConfig) -> str:
    """The folder of an unfinished run with these settings that has a checkpoint and is not running, or else `new`."""
    markers = []
    with contextlib.suppress(UserError, ValueError):
        if traits_of(OmegaConf.select(_root_, "task.name")).keeps_checkpoints:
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
