"""A job's folder: what the job will write there, and whether it may."""

import contextlib
import dataclasses
import fcntl
import functools
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from parallelx.checkpoint.checksums import has_checksum
from parallelx.config.keys import input_paths, input_stamps, is_input, setting
from parallelx.config.schema import Config
from parallelx.config.traits import traits_of
from parallelx.errors import UserError
from parallelx.jobs.launching import PHASES
from parallelx.result import FILE_NAME, TIMELINE_NAME, Result
from parallelx.utils.files import write_atomically
from parallelx.utils.ownership import FolderInUse, Ledger, mentions
from parallelx.utils.redaction import redact

UNFINISHED = "The job has not ended: it is still running, or it was killed."
_ELSEWHERE = "choose another hydra.run.dir"
_PLAN, _DS_CONFIG, _TENSORS = "plan.yaml", "ds_config.json", "tensors.safetensors"
_HYDRA = [f".hydra/{name}.yaml" for name in ("config", "hydra", "overrides")]
_LOGS = [f"{place}logs/{phase}.log" for place in ("", "candidates/*/") for phase in (*PHASES, "rank[0-9]*")]
# These still change after a job has ended, or after one that left the record alone.
_GROWING = [*_LOGS, "wandb/run.json"]
# What a save writes or removes in a model's folder. It keeps any other file.
_MODEL_FILES = (
    *("config.json", "*_config.json", "base_model.json", "base/config.json", "training/**/*"),
    *("model.safetensors*", "model-*.safetensors", "pytorch_model*", "adapter_model*"),
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.spm", "*_tokens*.json", "*chat_template*", "*/*.jinja"),
)
_MODELS = [f"{name}/{pattern}" for name in ("model", "adapter") for pattern in _MODEL_FILES]
_START_OF_A_RESULT = b'{\n  "format": 1,\n  "verdict": '
# Two jobs that differ only in these save the same model.
_INCIDENTAL = {"wandb", "sweep", "measure", "timeout", "objective"}


@contextlib.contextmanager
def claiming(folder: Path) -> Iterator[None]:
    """Lock the folder itself. The lock ends with this process, however that ends."""
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderInUse(
                f"Another job is running in {folder}, and one would overwrite the other's files. "
                "Wait for it, or give this one its own hydra.run.dir."
            ) from None
        except OSError:
            # Some network file systems have no locks, and a folder that cannot be made is the job's to report.
            pass
        yield


def save_unfinished(result: Result, folder: Path) -> None:
    """Save the result as an error for now, which is what stays if this process is killed."""
    with contextlib.suppress(OSError):
        redact(dataclasses.replace(result, verdict="error", reason=UNFINISHED)).save(folder)


class JobFolder:
    """A context in which a job may write its files. Entering raises FolderInUse if one would be lost.

    An earlier job's record (result.json, plan.yaml, .hydra/) stays until `begin`, so a job that is refused on the way
    there leaves it as it was. `hydra_record` has the texts for .hydra/. With `resumes`, the job continues the
    fine-tuning run that is in the folder.
    """

    def __init__(self, path: Path, config: Config, hydra_record: Mapping[str, str], *, resumes: bool) -> None:
        self.path, self._config, self._resumes = path, config, resumes
        self._inputs = input_paths(config.model_dump())
        self._ledger = Ledger(path, "job")
        self._record = {f".hydra/{name}": text for name, text in hydra_record.items()}
        self._model_folders = _model_folders(config)
        self._model_files = [f"{name}/{pattern}" for name in self._model_folders for pattern in _MODEL_FILES]
        outputs = _single_files(config.model_dump(mode="json")) + self._model_files
        self._patterns = [*self._record, *_GROWING, *(name for name in outputs if not is_input(path / name, config))]
        if config.parallel.auto:
            self._patterns += [f"candidates/*/{name}" for name in outputs]
        self._settings = _settings(config) if self._model_folders else {}
        self.has_begun = False
        self.on_begin: list[Callable[[], None]] = []

    def __enter__(self) -> "JobFolder":
        self._refuse_to_replace_inputs()
        self._release_a_model_of_others()
        self._read_earlier_result()
        self._refuse_to_replace_finished_model()
        self._ledger.refuse_foreign(self._patterns, _ELSEWHERE)
        for folder in (self.path / name for name in self._model_folders):
            is_occupied = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
            if is_occupied and not self._ledger.owned([f"{folder.name}/*"]):
                raise FolderInUse(f"{folder} is not a model that a job saved here. Move it away, or {_ELSEWHERE}.")
        self._earlier_model = self._ledger.fingerprints(self._model_files)
        self._ledger.claim(self._patterns)
        return self

    def __exit__(self, *_: object) -> None:
        # On a full disk the files stay claimed, as after a kill.
        with contextlib.suppress(OSError):
            self._ledger.seal(still_claimed=_GROWING)

    @property
    def finished_steps(self) -> int | None:
        """How many steps the finished job took whose model is here, or None if there is none."""
        return self._ledger.facts.get("finished", {}).get("steps")

    @property
    def holds_a_run(self) -> bool:
        return self._resumes or self.finished_steps is not None

    def has_changed_the_model(self) -> bool:
        return self._ledger.fingerprints(self._model_files) != self._earlier_model

    def logs(self) -> list[Path]:
        return self._ledger.owned(_LOGS)

    def begin(self) -> None:
        """Put this job's record in the place of the earlier one. A second call does nothing."""
        if self.has_begun:
            return
        self.has_begun = True
        # An earlier job's files must not be taken for this one's, nor its verdict outlive a kill.
        (self.path / FILE_NAME).unlink(missing_ok=True)
        for path in self._ledger.owned([_PLAN, _DS_CONFIG, _TENSORS, TIMELINE_NAME, *_HYDRA]):
            if not any(path.samefile(given) for given in self._inputs.values()):
                path.unlink()
        for name, text in self._record.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            write_atomically(self.path / name, text)
        for callback in self.on_begin:
            callback()

    def keep_plan(self, folder: Path, text: str | None) -> None:
        """Make this the plan.yaml of the job's folder or of a candidate's, unless that file is the user's own plan."""
        path = folder / _PLAN
        if is_input(path, self._config):
            return
        write = functools.partial(write_atomically, path, text) if text else lambda: path.unlink(missing_ok=True)
        if self.has_begun or folder != self.path:
            write()
        else:
            self.on_begin.append(write)

    def finish(self, steps: int) -> None:
        """After a job that went well: if it has saved a model, no other job may replace that or the record."""
        if self._ledger.owned(self._model_files):
            self._ledger.facts["finished"] = {"steps": steps, "settings": self._settings}

    def _refuse_to_replace_inputs(self) -> None:
        saves = list(self._model_folders)
        if self._config.task.traits.keeps_checkpoints:
            saves.append("checkpoints/step-*")
        folders = [path.resolve() for pattern in saves for path in self.path.glob(pattern)]
        files = {path.resolve() for path in self._ledger.matching([FILE_NAME, *self._patterns])}
        for key, given in self._inputs.items():
            parts = [given]
            if folders and not key.startswith("data."):
                # A model's files may be links to another's.
                parts += given.glob("*.*")
            if given in files or any(part.resolve().is_relative_to(folder) for part in parts for folder in folders):
                raise FolderInUse(f"This job would write over its own {key}, {given}. To keep that, {_ELSEWHERE}.")

    def _release_a_model_of_others(self) -> None:
        """A killed job's claim must not cover a model put here since. A job's has checksums, unless merged."""
        weights = [path for path in self._ledger.matching(_MODELS) if path.suffix in (".safetensors", ".bin")]
        if not (self._config.adapter.merge or all(map(has_checksum, weights))):
            self._ledger.release(_MODELS)

    def _read_earlier_result(self) -> None:
        """Refuse a result.json that no job wrote. A job's says what the ledger lacks after an earlier release."""
        ledger, path = self._ledger, self.path / FILE_NAME
        if not os.path.lexists(path):
            if not ledger.matching(_MODELS):
                ledger.facts.pop("finished", None)
            return
        if not (earlier := _result_of_a_job(path)):
            return
        has_saved = earlier.succeeded and _saves_model(earlier.config)
        if ledger.is_new:
            keys = {_PLAN: "parallel.plan", _DS_CONFIG: "backend.ds_config"}
            given = {name for name, key in keys.items() if setting(earlier.config, key)}
            names = [name for name in _single_files(earlier.config) if name not in given]
            if mentions(self.path / ".hydra/hydra.yaml", b"parallelx.sweep."):
                ledger.adopt(_HYDRA)
            ledger.adopt([*_GROWING, *names, *(f"candidates/*/{name}" for name in names)])
            if has_saved:
                ledger.adopt(_MODELS)
        if has_saved and ledger.owned(_MODELS):
            ledger.facts.setdefault("finished", {"steps": len(earlier.steps), "settings": {}})

    def _refuse_to_replace_finished_model(self) -> None:
        """Only the run that resumes may do that, or the very same job."""
        if self.finished_steps is None or self._resumes:
            return
        saved = self._ledger.facts["finished"]["settings"]
        changed = [key for key, value in self._settings.items() if saved.get(key, value) != value]
        if changed or not (saved and self._settings):
            difference = f" (it differs in {', '.join(changed[:4])})" if changed else ""
            raise FolderInUse(
                f"{self.path} holds the model of a finished job, and this one{difference} would replace that model or "
                f"its result. Remove the folder, or {_ELSEWHERE}."
            )


def _model_folders(config: Config) -> list[str]:
    # A task of the user's own may save whatever its config says.
    is_custom = not (config.task.target or "parallelx.").startswith("parallelx.")
    if config.dry_run or not (config.saves_model or is_custom):
        return []
    return ["model", "adapter"] if config.adapter.merge else ["model"]


def _result_of_a_job(path: Path) -> Result | None:
    """None if it was one, and has been cut short. Raises FolderInUse if the file is anything else."""
    try:
        result = Result.load(path)
    except UserError:
        if mentions(path, _START_OF_A_RESULT) and not path.read_bytes().rstrip().endswith(b"\n}"):
            return None
    else:
        if result.config and setting(result.config, "task.name") not in ("check", "diff"):
            return result
    raise FolderInUse(f"{path} is not the result of a job, and would be replaced. Move it away, or {_ELSEWHERE}.")


def _saves_model(values: dict[str, Any]) -> bool:
    is_saving = traits_of(setting(values, "task.name")).always_saves or setting(values, "task.save")
    return bool(is_saving) and not values.get("dry_run")


def _single_files(values: dict[str, Any]) -> list[str]:
    is_written = {
        _PLAN: True,
        _DS_CONFIG: "deepspeed" in str(setting(values, "backend._target_")).lower(),
        _TENSORS: values.get("save_tensors"),
        TIMELINE_NAME: values.get("profile"),
    }
    return [name for name in is_written if is_written[name]]


def _settings(config: Config) -> dict[str, int]:
    """A checksum of each setting, and of the sizes and times of each input's files."""
    values = config.flattened(exclude=_INCIDENTAL)
    values |= {f"the files of {key}": list(files.values()) for key, files in input_stamps(config.model_dump()).items()}
    return {key: zlib.crc32(json.dumps(value, sort_keys=True).encode()) for key, value in values.items()}
