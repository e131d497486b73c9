"""Fingerprints of the files that decide a run's losses, so that a resumed run notices other contents under one name."""

import contextlib
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from parallelx.checkpoint import checksums
from parallelx.config.schema import Config
from parallelx.data.classes import ClassLabels, is_classifier
from parallelx.errors import UserError
from parallelx.models import hub
from parallelx.models.spec import ModelSpec
from parallelx.models.stored import StoredWeights
from parallelx.utils import progress
from parallelx.utils.machine import measured_once

WEIGHTS, TEMPLATE, CLASSES = "the base model's weights", "the chat template", "the classes or their order"
_TOKENIZER = ("tokenizer*", "vocab*", "merges.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "*_tokens*.json")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
_PROCESSOR = ("*processor_config.json",)
_ADAPTER = (hub.ADAPTER_CONFIG, f"{hub.ADAPTER_WEIGHTS}*.safetensors")
# Files larger than this in all are read once for each machine, and known by their stamps from then on.
_WORTH_CACHING = 2**28
_READING_THREADS = 8


def fingerprints(config: Config) -> dict[str, str]:
    """A fingerprint of each input of a resolved config, under the words that a message calls it by.

    They depend on the bytes alone, so a copy on another machine, or a later commit on the hub, has the same ones.
    """
    spec = ModelSpec(config.model, config.seed, adapter=config.adapter if config.has_adapter else None)
    data = config.data
    found, folders = {WEIGHTS: f"random with seed={spec.seed}"}, []
    if spec.settings.name_or_path and (spec.pretrained or spec.settings.size == "full" or not spec.settings.dimensions):
        # A preset with random weights may have to do without the hub.
        with contextlib.suppress(UserError):
            folders = [spec.folder()]
    if spec.pretrained:
        found[WEIGHTS] = _of_files(_weight_files(spec.folder(weights=True)))
    if folders and (spec.pretrained or not spec.settings.dimensions):
        found["the base model's config"] = _of_config(folders[0] / "config.json")
    if spec.settings.trust_remote_code:
        found["the base model's code"] = _of_files(_matching(folders, ("*.py",)))
    if adapter := spec.adapter_folder:
        found["the starting adapter"] = _of_files(_matching([adapter], _ADAPTER))
        folders.append(adapter)
    if data.name != "synthetic":
        found["the tokenizer"] = _of_files(_matching(folders, _TOKENIZER))
        found["the processor"] = _of_files(_matching(folders, _PROCESSOR))
    if data.name == "dataset" and is_classifier(spec.model_class):
        # They come from all rows, also from those that a run has not reached.
        found[CLASSES] = f"{zlib.crc32(json.dumps(ClassLabels(spec.config).names).encode()):08x}"
    if data.may_have_chats:
        own = data.chat_template
        found[TEMPLATE] = _of_files([hub.as_path(own)] if own else _matching(folders, _TEMPLATES))
    return found


def _weight_files(folder: Path) -> list[Path]:
    stored = {path for path, _ in StoredWeights.in_folder(folder).places.values()}
    return sorted(stored) or _matching([folder], tuple(hub.PICKLES))


def _matching(folders: list[Path], patterns: tuple[str, ...]) -> list[Path]:
    matches = [sorted({path for pattern in patterns for path in folder.glob(pattern)}) for folder in folders]
    return [path for paths in matches for path in paths if path.is_file()]


def _of_config(path: Path) -> str:
    config = json.loads(path.read_bytes())
    config.pop("transformers_version", None)
    return f"{zlib.crc32(json.dumps(config, sort_keys=True).encode()):08x}"


def _of_files(paths: list[Path]) -> str:
    def read() -> str:
        with ThreadPoolExecutor(_READING_THREADS) as pool:
            return f"{zlib.crc32(''.join(pool.map(checksums.of_file, paths)).encode()):08x}"

    stats = [path.stat() for path in paths]
    if sum(stat.st_size for stat in stats) > _WORTH_CACHING:
        # No program can set a file's ctime back.
        stamps = [[stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in stats]
        with contextlib.suppress(OSError), progress.waiting("taking the inputs' checksums"):
            return measured_once(["checksum", [str(path.resolve()) for path in paths], stamps], read)
    return read()
