"""Sweeps: which of a multirun's jobs have finished, so that it can resume."""

import fcntl
import functools
import hashlib
import json
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from parallelx.config.compose import new_folder
from parallelx.config.keys import input_stamps, setting, stamps
from parallelx.errors import UserError, cannot_write
from parallelx.jobs.ranks.failures import came_from_outside
from parallelx.jobs.reporting.compare import report_ledger
from parallelx.result import FILE_NAME, Result
from parallelx.utils.files import write_atomically
from parallelx.utils.ownership import FolderInUse, Ledger, mentions
from parallelx.utils.redaction import redact_files

# In the sweep's folder from its start to its end, holding a digest of the command, and locked while it runs.
_UNFINISHED = ".unfinished"
# In a job's folder once its result is saved and logged, holding a digest of its config, code and files.
_DONE = ".done"
# What Hydra and its Optuna sweeper write in the sweep's folder.
RECORD, BEST = "multirun.yaml", "optimization_results.yaml"
_OWN_FILES = [RECORD, BEST, _UNFINISHED]
_ELSEWHERE = "set another hydra.sweep.dir"
_CODE_SUFFIXES = {".py", ".so", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h"}


class CannotWrite(BaseException):
    """Carries an error out of Hydra, which would only warn of it in a callback and start the next job."""

    def __init__(self, error: OSError | FolderInUse) -> None:
        super().__init__(cannot_write(error) if isinstance(error, OSError) else str(error))


class Sweep:
    """The multirun that this process started. Raises FolderInUse if it or its report would replace a foreign file."""

    current: "Sweep | None" = None

    def __init__(self, folder: Path, *, resume: bool) -> None:
        self.folder = folder
        self._ledger = Ledger(folder, "sweep")
        if self._ledger.is_new and mentions(folder / RECORD, b"parallelx.sweep."):
            self._ledger.adopt(_OWN_FILES)
        self._ledger.refuse_foreign(_OWN_FILES, _ELSEWHERE)
        report_ledger(folder, _ELSEWHERE)
        folder.mkdir(parents=True, exist_ok=True)
        # Only an interrupted sweep is resumed. After a finished one, code or data may have changed.
        resumes = resume and _was_interrupted(folder)
        own = [folder / _UNFINISHED, folder / RECORD, *self._markers()]
        self._earlier = {path: path.read_bytes() if path.exists() else None for path in own}
        self._lock: IO[str] = (folder / _UNFINISHED).open("a")
        if not _try_lock(self._lock):
            raise FolderInUse(f"Another sweep is running in {folder}. Wait for it, or {_ELSEWHERE}.")
        self._ledger.claim(_OWN_FILES)
        if not resumes:
            for marker in self._markers():
                marker.unlink()
        self._lock.truncate(0)
        self._lock.write(_command_digest())
        self._lock.flush()

    def results(self) -> list[Result]:
        folders = sorted((marker.parent for marker in self._markers()), key=lambda path: (len(str(path)), path))
        return [Result.load(folder) for folder in folders]

    def withdraw(self) -> bool:
        """If the first job was refused, put back the record of the earlier sweep. Returns whether it was."""
        if self._markers():
            return False
        for path, content in self._earlier.items():
            if content is None:
                path.unlink(missing_ok=True)
            else:
                path.write_bytes(content)
        self._close()
        return True

    def finish(self) -> None:
        (self.folder / _UNFINISHED).unlink(missing_ok=True)
        redact_files([self.folder / BEST])
        self._close()

    def _close(self) -> None:
        self._ledger.seal()
        self._lock.close()

    def _markers(self) -> list[Path]:
        """Those of finished jobs. Other programs use the name too, and other sweeps may lie below this one."""
        others = {path.parent for path in self.folder.rglob(RECORD)} - {self.folder}
        found = [path for path in self.folder.rglob(_DONE) if path.is_file() and others.isdisjoint(path.parents)]
        found = [path for path in found if path.with_name(FILE_NAME).exists()]
        return [path for path in found if re.fullmatch(b"[0-9a-f]{64}", path.read_bytes())]


class SweepCallback(Callback):
    """The Hydra callback that opens the `Sweep` when a multirun starts."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            Sweep.current = Sweep(Path(config.hydra.sweep.dir), resume=config.sweep.resume)
        except (OSError, FolderInUse) as error:
            raise CannotWrite(error) from error

    def on_job_end(self, config: DictConfig, job_return: Any, **kwargs: Any) -> None:
        # Hydra would keep two whole configs for every job until the sweep ends.
        job_return.cfg = job_return.hydra_cfg = None


def finished_result(folder: Path, digest: str) -> Result | None:
    """The result in `folder` if its job finished with this digest, or else None."""
    try:
        result = Result.load(folder) if (folder / _DONE).read_text() == digest else None
    except (OSError, UserError):
        return None
    return None if result is None or was_cut_short(result) else result


def was_cut_short(result: Result) -> bool:
    """Whether the job, or a layout that it tried, lost its workers through no fault of its own."""
    reasons = [result.reason, *(candidate.reason for candidate in result.candidates)]
    return any(came_from_outside(reason) for reason in reasons if reason)


def mark_finished(folder: Path, digest: str) -> None:
    write_atomically(folder / _DONE, digest)


def _sweep_folder(resume: bool) -> str:
    earlier = sorted(Path("outputs").glob(f"*/*/{_UNFINISHED}"), reverse=True) if resume else []
    return next((str(marker.parent) for marker in earlier if _was_interrupted(marker.parent)), None) or new_folder()


def _was_interrupted(folder: Path) -> bool:
    try:
        with (folder / _UNFINISHED).open() as marker:
            return marker.read() == _command_digest() and _try_lock(marker)
    except OSError:
        return False


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.lockf(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        # Some network file systems have no locks.
        pass
    return True


def _command_digest() -> str:
    # `sweep.swept` lists its keys in the order in which they were typed.
    return _digest(sorted(argument for argument in sys.argv[1:] if not argument.startswith("sweep.swept=")))


def job_digest(values: dict[str, Any]) -> str:
    """A hash of a job's config, and of the versions and modification times of its code and files.

    A verdict stands only while those are unchanged. Take this before the job reads them.
    """
    files: list[Path] = []
    for key in ("patch", "backend._target_", "task._target_", "optimizer._target_", "loss._target_"):
        if (top := re.split(r"[.:]", str(setting(values, key) or ""))[0]) not in ("", "parallelx", "torch"):
            files += [file for root in sys.path for file in _code_of(top, Path(root))]
    return _digest([values, input_stamps(values), stamps(files), _imported_code()])


def _code_of(top: str, root: Path) -> list[Path]:
    """A package's source files; for a lone module, also those beside it, which it may import or compile."""
    near = root.iterdir() if (root / f"{top}.py").exists() else (root / top).rglob("*")
    return [file for file in near if file.suffix in _CODE_SUFFIXES]


@functools.cache
def _imported_code() -> str:
    """A hash of the libraries' versions and the modification times of our source files.

    It is taken once, since the server keeps running the code that it imported at the start.
    """
    libraries = ("torch", "transformers", "deepspeed")
    versions = [found.version for name in libraries for found in metadata.distributions(name=name)]
    return _digest([versions, stamps(Path(__file__).parent.rglob("*.py"))])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


OmegaConf.register_new_resolver("parallelx.sweep_folder", _sweep_folder, use_cache=True, replace=True)
