"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import contextlib
import functools
import os
import socket
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

from parallelx.config.schema import ModelConfig
from parallelx.errors import UserError, first_line
from parallelx.utils import progress

_DESCRIPTION = ["*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.codes", "*.tiktoken"]
# Of a repository's subfolders, only this one describes the model. A glob can exclude a name only letter by letter.
_CHAT_TEMPLATES = "additional_chat_templates/"
_OTHER_FOLDERS = [f"{_CHAT_TEMPLATES[:at]}[!{letter}]*/*" for at, letter in enumerate(_CHAT_TEMPLATES)]
_SAFETENSORS = ["model.safetensors", "model-*.safetensors", "model.safetensors-*"]
PICKLES = ["pytorch_model*.bin"]
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model"

# A hub id, its revision, and the patterns of the files that are wanted.
_Request = tuple[str, str | None, tuple[str, ...]]
_fetched: dict[_Request, Path] = {}


def local_folder(settings: ModelConfig, *, weights: bool) -> Path:
    """The folder with the model's config and tokenizer and, if asked for, its weights."""
    name = settings.name_or_path
    if not name:
        raise UserError(f"model={settings.name} names no checkpoint. Set model.name_or_path to a hub id or a folder.")
    folder = as_path(name)
    if not folder.is_dir():
        if not may_be_model_id(name):
            raise UserError(f"There is no folder {name}. Set model.name_or_path to a hub id or a model's folder.")
        patterns = list(_DESCRIPTION)
        if settings.trust_remote_code:
            patterns.append("*.py")
        if weights:
            patterns += _SAFETENSORS
        folder = _download(name, settings.revision, tuple(patterns))
        if weights and settings.allow_pickle and not has_safetensors(folder):
            folder = _download(name, settings.revision, tuple(PICKLES))
    if not (folder / "config.json").exists():
        if (folder / ADAPTER_CONFIG).exists():
            raise UserError(f"{name} holds only an adapter. Load its base model, and add it with peft.")
        raise UserError(f"{name} has no config.json. Point model.name_or_path at a folder from save_pretrained.")
    if weights and not _has_usable_weights(folder, settings):
        raise UserError(
            f"{name} has no safetensors weights. Set model.weights=random, or, if it has pickled weights "
            "(which can run code) and you trust them, model.allow_pickle=true."
        )
    return folder


def is_adapter(settings: ModelConfig) -> bool:
    """Whether the model's folder holds an adapter. Some trainers leave the base's config.json beside one."""
    name = str(settings.name_or_path)
    folder = as_path(name)
    # A preset is a model, and may have to do without the hub.
    if not folder.is_dir() and may_be_model_id(name) and not settings.dimensions:
        folder = _download(name, settings.revision, tuple(_DESCRIPTION))
    if not (folder / ADAPTER_CONFIG).exists():
        return False
    if (folder / "config.json").exists() and _has(folder, _SAFETENSORS + PICKLES):
        raise UserError(
            f"{name} holds both a model and an adapter, and it is not known whether that is merged into it already. "
            "Give each a folder of its own."
        )
    return True


def adapter_folder(name: str, revision: str | None = None) -> Path:
    folder = as_path(name)
    if not folder.is_dir() and may_be_model_id(name):
        folder = _download(name, revision, (*_DESCRIPTION, f"{ADAPTER_WEIGHTS}*.safetensors"))
    if not (folder / ADAPTER_CONFIG).exists() or not _has(folder, [f"{ADAPTER_WEIGHTS}*.safetensors"]):
        raise UserError(f"{name} has no {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}.safetensors. Name an adapter's folder.")
    return folder.absolute()


def has_weights(settings: ModelConfig) -> bool:
    """Whether the model's weights are on this machine already."""
    return _has_usable_weights(local_folder(settings, weights=False), settings)


def _has_usable_weights(folder: Path, settings: ModelConfig) -> bool:
    return has_safetensors(folder) or (settings.allow_pickle and _has(folder, PICKLES))


def has_safetensors(folder: Path) -> bool:
    return _has(folder, _SAFETENSORS)


def as_path(name: str) -> Path:
    """The name as a path. Unlike `Path.expanduser`, this does not raise for `~user` where there is no such user."""
    return Path(os.path.expanduser(name))


def may_be_model_id(name: str) -> bool:
    return not name.startswith((".", "/", "~")) and name.count("/") <= 1


def _has(folder: Path, patterns: list[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


class Downloads:
    """Pickles as the folders that this process has fetched, so that a job's later phases do not ask the hub again."""

    def __getstate__(self) -> tuple[str, dict[_Request, Path]]:
        return socket.gethostname(), _fetched

    def __setstate__(self, state: tuple[str, dict[_Request, Path]]) -> None:
        host, fetched = state
        # Another machine has a cache of its own.
        if host == socket.gethostname():
            _fetched.update({request: folder for request, folder in fetched.items() if folder.is_dir()})


def _download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    if (request := (name, revision, patterns)) not in _fetched:
        _fetched[request] = _fetch(*request)
    return _fetched[request]


def _fetch(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    fetch = functools.partial(snapshot_download, name, allow_patterns=list(patterns), ignore_patterns=_OTHER_FOLDERS)
    try:
        # A download has its own time-outs, and may rightly take longer than the job's.
        with progress.waiting(f"fetching {name}"):
            # As in `from_pretrained`, all files are of the config's commit. A mirror may list another for the branch.
            with contextlib.suppress(EntryNotFoundError):
                revision = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
            return Path(fetch(revision=revision))
    except Exception as error:
        raise UserError(
            f"{name} is not a folder and cannot be downloaded ({first_line(error)}). "
            "Check the id and your access to it, or set model.weights=random."
        ) from error
