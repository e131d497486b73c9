"""Keeps a script that has begun to train from saving over its own work, or publishing the watched steps.

The usual ways to save are skipped, so that a script which saves at every step can still be watched for several. At
anything else that would change an older file, the script is stopped.
"""

import atexit
import functools
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parallelx.check.folder import End
from parallelx.check.watch.imports import after_import, wrap
from parallelx.check.watch.process import Process

_SKIPPED = (
    "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    "transformers.trainer:Trainer._save_checkpoint",
    "transformers.trainer:Trainer.save_model",
    "peft.peft_model:PeftModel.save_pretrained",
    "accelerate.accelerator:Accelerator.save_state",
    "accelerate.accelerator:Accelerator.save_model",
    "deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint",
    "torch.distributed.checkpoint.state_dict_saver:save",
    "safetensors.torch:save_file",
    "parallelx.checkpoint.state:save_checkpoint",
)
_STOPPED = {
    "torch.distributed.checkpoint.state_dict_saver:async_save": "save a checkpoint",
    "parallelx.checkpoint.state:start_checkpoint": "save a checkpoint",
    "transformers.trainer:Trainer._load_best_model": "end its training",
    "transformers.trainer:Trainer.push_to_hub": "upload to the hub",
    "huggingface_hub.hf_api:HfApi.create_commit": "upload to the hub",
    "torch.distributed.algorithms.join:Join.__exit__": "wait for ranks that have more rows",
    "wandb.sdk.wandb_run:Run.finish": "finish its W&B run",
    "wandb.sdk.wandb_run:Run._finish": "finish its W&B run",
}
_FILE_EVENTS = {"open", "os.remove", "os.rename", "os.truncate", "shutil.copyfile", "shutil.copytree", "shutil.rmtree"}
# Files that libraries rewrite as they work, and that hold nothing of the user's.
_SCRATCH_FOLDERS = ("__pycache__", ".cache", ".triton", "torchinductor_", "torch_extensions")
_SCRATCH_SUFFIXES = (".lock", ".log")


def install(process: Process) -> None:
    guard = _Guard(process)
    for path in _SKIPPED:
        wrap(path, guard.skip)
    for path, intent in _STOPPED.items():
        wrap(path, functools.partial(guard.stop, intent))
    wrap("torch.serialization:save", guard.skip_file)
    wrap("transformers.trainer:Trainer.train", guard.stop_after)
    after_import("torch", lambda _: sys.addaudithook(guard.audit))
    process.when_training = lambda: atexit.register(guard.at_exit)


class _Guard:
    def __init__(self, process: Process) -> None:
        self._process, self._started_at = process, process.own.started_at
        self._skipped: set[str] = set()

    def skip(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return original(*args, **kwargs)
        given = (*args, *kwargs.values())
        self._skipped |= {os.path.abspath(each) for each in given if isinstance(each, str | os.PathLike)}
        return self._process.own.write("has skipped a save", True)

    def skip_file(self, original: Callable, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """Skip `torch.save` only for a path. torch also saves into buffers, to send objects between ranks."""
        if isinstance(f, str | os.PathLike):
            return self.skip(original, obj, f, *args, **kwargs)
        return original(obj, f, *args, **kwargs)

    def stop(self, intent: str, original: Callable, *args: Any, **kwargs: Any) -> Any:
        # A script that is crashing must get to say so.
        if sys.exception() is None:
            self._stop(f"it was about to {intent}")
        return original(*args, **kwargs)

    def stop_after(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._stop("its training had ended")
        return result

    @property
    def _is_on(self) -> bool:
        """Whether training has begun, in this process or another of the command.

        That includes the parent of ranks that `mp.spawn` has started, and a child that saves for a rank.
        """
        process = self._process
        return not process.is_loader and bool(process.watcher or process.has_run_backward or process.own.read("lead"))

    def _stop(self, reason: str) -> None:
        if self._is_on:
            self._finish()
            self._process.halt(End(reason))

    def _finish(self) -> None:
        """Have the watcher end its last step, unless another thread is in the middle of one."""
        if self._process.watcher and not self._process.is_paused:
            with self._process.recording() as watcher:
                watcher.finish()

    def at_exit(self) -> None:
        """End the last step, and stop the script if W&B is about to finish an open run.

        Otherwise the script may exit, so that its status tells whether it crashed.
        """
        if self._is_on and not hasattr(sys, "last_value"):
            self._finish()
            if getattr(sys.modules.get("wandb"), "run", None) is not None:
                self._stop("its training had ended")

    def audit(self, event: str, arguments: tuple) -> None:
        """An audit hook that stops the script before it changes an older file, or reads a skipped save."""
        if event not in _FILE_EVENTS:
            return
        # Names that are relative to a descriptor come from `rmtree`, which has its own event.
        if isinstance(arguments[0], int) or (event == "os.remove" and arguments[1] != -1):
            return
        path = os.fsdecode(arguments[0])
        is_written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if self._skipped and not is_written and os.path.abspath(path) in self._skipped:
            self._stop(f"it was about to use {path}, which the check had kept it from saving")
        if event.startswith("shutil.copy") or (event == "open" and not arguments[2] & os.O_TRUNC):
            return
        paths = [Path(os.fsdecode(each)) for each in arguments[: 2 if event == "os.rename" else 1]]
        if changed := next(filter(self._is_precious, paths), None):
            self._stop(f"it was about to change {changed} (move that away, or have it write elsewhere)")

    def _is_precious(self, path: Path) -> bool:
        """Whether it is, or holds, a file from before the check."""
        if path.suffix in _SCRATCH_SUFFIXES or any(part.startswith(_SCRATCH_FOLDERS) for part in path.absolute().parts):
            return False
        try:
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode):
                return any(map(self._is_precious, path.iterdir()))
            is_file = path.is_file() or path.is_dir()
            return is_file and not path.is_relative_to("/dev") and status.st_mtime <= self._started_at
        except OSError:
            return False
