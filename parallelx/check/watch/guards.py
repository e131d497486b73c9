"""Keeps a script that has begun to train from publishing the watched steps.

The usual ways to save are skipped, so that no checkpoint is there for another program to pick up, and none has to be
written and undone. Files themselves are guarded from outside, by `parallelx.check.files`.
"""

import atexit
import functools
import os
import sys
from collections.abc import Callable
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
_DROPPED = ("wandb.sdk.wandb_run:Run.log", "wandb.sdk.wandb_run:Run.save", "wandb.sdk.wandb_run:Run.alert")
_STOPPED = {
    "torch.distributed.checkpoint.state_dict_saver:async_save": "save a checkpoint",
    "parallelx.checkpoint.state:start_checkpoint": "save a checkpoint",
    "transformers.trainer:Trainer._load_best_model": "end its training",
    "transformers.trainer:Trainer.push_to_hub": "upload to the hub",
    "huggingface_hub.hf_api:HfApi.create_commit": "upload to the hub",
    "huggingface_hub.hf_api:HfApi.upload_folder": "upload to the hub",
    "huggingface_hub.hf_api:create_commit": "upload to the hub",
    "huggingface_hub.hf_api:upload_folder": "upload to the hub",
    "torch.distributed.algorithms.join:Join.__exit__": "wait for ranks that have more rows",
    "wandb.sdk.wandb_run:Run.log_artifact": "upload to W&B",
    "wandb.sdk.wandb_run:Run.finish": "finish its W&B run",
    "wandb.sdk.wandb_run:Run._finish": "finish its W&B run",
}
_FILE_EVENTS = {"open", "os.remove", "os.rename", "shutil.copyfile", "shutil.copytree", "shutil.rmtree"}
# What `from_pretrained` opens first.
_CONFIG_NAMES = ("config.json", "adapter_config.json")


def install(process: Process) -> None:
    guard = _Guard(process)
    for path in _SKIPPED:
        wrap(path, guard.skip)
    for path in _DROPPED:
        wrap(path, guard.drop)
    for path, intent in _STOPPED.items():
        wrap(path, functools.partial(guard.stop, intent))
    wrap("torch.serialization:save", guard.skip_file)
    wrap("safetensors.torch:load_file", guard.load_file)
    wrap("transformers.trainer:Trainer.train", guard.stop_after)
    after_import("torch", lambda _: sys.addaudithook(guard.audit))
    process.when_training = lambda: atexit.register(guard.at_exit)


class _Guard:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._skipped: set[str] = set()

    def skip(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return original(*args, **kwargs)
        given = (*args, *kwargs.values())
        self._skipped |= {os.path.abspath(each) for each in given if isinstance(each, str | os.PathLike)}
        own = self._process.own
        return own.write("skipped saves", sorted(self._skipped.union(own.read("skipped saves") or [])))

    def drop(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        return None if self._is_on else original(*args, **kwargs)

    def load_file(self, original: Callable, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """safetensors opens files in Rust, which raises no audit event."""
        self._stop_if_skipped(filename)
        return original(filename, *args, **kwargs)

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
        has_trained = process.watcher or process.has_run_backward or process.skipping.done
        return not process.is_loader and bool(has_trained or process.own.read("lead"))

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
        """An audit hook that stops the script before it uses a skipped save, and finds nothing or an older one."""
        if event not in _FILE_EVENTS or not self._skipped or isinstance(arguments[0], int):
            return
        if event != "open" or not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._stop_if_skipped(arguments[0])

    def _stop_if_skipped(self, given: Any) -> None:
        path = os.path.abspath(os.fsdecode(given))
        folder, name = os.path.split(path)
        if path in self._skipped or (folder in self._skipped and name in _CONFIG_NAMES):
            self._stop(f"it was about to use {os.fsdecode(given)}, which the check had kept it from saving")
