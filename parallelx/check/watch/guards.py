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
from parallelx.check.watch.imports import wrap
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
    "wandb.sdk.wandb_run:Run.finish": "finish its W&B run",
    "wandb.sdk.wandb_run:Run._finish": "finish its W&B run",
}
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
    process.when_training = guard.start


class _Guard:
    def __init__(self, process: Process) -> None:
        self._process = process

    def start(self) -> None:
        self._started_at = self._process.own.started_at
        sys.addaudithook(self._audit)
        atexit.register(self._at_exit)

    def skip(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        return None if self._is_on else original(*args, **kwargs)

    def skip_file(self, original: Callable, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """torch also saves into buffers, to send objects between ranks."""
        if not (self._is_on and isinstance(f, str | os.PathLike)):
            original(obj, f, *args, **kwargs)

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
        return self._process.watcher is not None

    def _stop(self, reason: str) -> None:
        if self._is_on:
            self._finish()
            self._process.halt(End(reason))

    def _finish(self) -> None:
        """Unless this is another thread, in the middle of a step."""
        if not self._process.is_paused:
            with self._process.recording() as watcher:
                watcher.finish()

    def _at_exit(self) -> None:
        """W&B would finish an open run now. Without one, the exit status tells whether the script crashed."""
        if self._is_on and not hasattr(sys, "last_value"):
            self._finish()
            if getattr(sys.modules.get("wandb"), "run", None) is not None:
                self._stop("its training had ended")

    def _audit(self, event: str, arguments: tuple) -> None:
        if event == "open":
            paths = arguments[:1] if arguments[2] & os.O_TRUNC else ()
        elif event in ("os.remove", "os.truncate", "shutil.rmtree"):
            # Names that are relative to a descriptor come from `rmtree`, which has its own event.
            paths = arguments[:1] if event != "os.remove" or arguments[1] == -1 else ()
        elif event == "os.rename":
            paths = arguments[:2]
        else:
            return
        named = [Path(os.fsdecode(path)) for path in paths if self._is_on and not isinstance(path, int)]
        # What is moved into place may be a save that was skipped.
        is_skipped = event == "os.rename" and named and not os.path.lexists(named[0])
        if changed := named[1] if is_skipped else next(filter(self._is_precious, named), None):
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
