"""Checks a saved model the way its user would open it, by the lines in docs/checkpoints.md.

The last verification has shown that the ranks compute what the job's model does on their weights. This shows that the
folder has those very weights, and that what a user builds from it computes the same. The blocks' weights are deferred,
so that this needs no memory of the model's size.
"""

import dataclasses
import filecmp
import functools
import json
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from parallelx.checkpoint.replacing import final_name
from parallelx.data.batch import Batch, ModelInputs, place
from parallelx.data.tokenizer_differences import are_identical, encoding_difference, vocabulary_difference
from parallelx.errors import first_line
from parallelx.jobs.job import Export, Job
from parallelx.models import four_bit, lora
from parallelx.models.calls import without_cache
from parallelx.models.deferred import computed_once_per_call, copies_deferred, defer_only_blocks, values_of
from parallelx.models.hub import ADAPTER_CONFIG
from parallelx.models.kernels import Target, kernel_options
from parallelx.models.settings import BOOKKEEPING, as_json
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import aliases, assign, lookup, owner, stored_buffers
from parallelx.models.whole import deferred_model, dequantised_model
from parallelx.result import Check
from parallelx.utils import progress
from parallelx.utils.memory import is_out_of_memory
from parallelx.utils.trees import NamedTensors, raw_bytes
from parallelx.verdict.compare.distance import distance_between
from parallelx.verdict.compare.outputs import outputs_of, unpadded
from parallelx.verdict.compare.tolerance import Tolerance

Checksums = dict[str, int]

# Both sides compute in 32 bits or more, and merging an adapter rounds each weight once. The limit is 10 times this.
_OUTPUT_NOISE = 1e-4
# The logits of this many tokens pass through every weight. The settings that act further on are compared exactly.
_TOKENS = 64
_PER_TOKEN = {"input_ids", "attention_mask", "position_ids", "token_type_ids", "labels"}
_TOKENIZER_SETTINGS = ("bos_token", "eos_token", "pad_token", "unk_token", "padding_side", "chat_template")


@dataclass
class ExpectedModel:
    """What loading a folder must give."""

    export: Export
    # See `settings_of`.
    settings: dict[str, Any]
    checksums: Checksums
    # Gives the right logits, once the loaded model's tensors are known to be the right ones.
    logits: Callable[[Any], torch.Tensor] | None
    # The weights that an adapter's user takes from the base. The ranks may have held them in a narrower dtype.
    frozen: Collection[str] = ()


def checksums_of(tensors: NamedTensors) -> Checksums:
    """Each covers a tensor's dtype, shape and bytes."""
    return {name: _checksum(tensor) for name, tensor in tensors}


def check_saved(job: Job, verified: Checksums, stale: Sequence[str] = (), *, draft: Path | None = None) -> Check:
    """Check what the ranks saved against the checksums of the weights and buffers that were verified last.

    `stale` are the files that the save left as they were. A `draft` is checked in place of the job's folder.
    """
    if stale:
        return Check("saved model", False, None, None, stale[0], "this file is an earlier save's")
    model = spec_for_users(job).meta_model(job.trained_dtype)
    # A job that does not train has no outputs to compare, and may have weights too narrow for that.
    logits = functools.partial(_logits_of_job_model, job, model) if job.trains else None
    export = job.export
    expected = ExpectedModel(export, settings_of(export, model), verified, logits)
    if job.model.adapter:
        expected.checksums = {name: verified[name] for name in lora.used_parameters(model) if name in verified}
        expected.frozen = job.frozen
    return check_folder("saved model", job, draft or job.saved_folder, expected)


def check_folder(name: str, job: Job, folder: Path, expected: ExpectedModel) -> Check:
    """Load the folder, and compare its settings, its tensors, its tokenizer and its outputs."""
    try:
        model, mismatches = _load(job, folder)
        mismatches += _setting_mismatches(job, folder, model, expected)
        mismatches += _tokenizer_mismatches(job, folder, expected.export)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Check(name, False, None, None, final_name(folder), f"it cannot be loaded: {first_line(error)}")
    if mismatches:
        return Check(name, False, None, None, *mismatches[0])
    total = len(expected.checksums)
    if wrong := _wrong_tensors(job, model, expected):
        return Check(name, False, len(wrong), 0, wrong[0], f"{len(wrong)} of {total} tensors are not the verified ones")
    if expected.logits is None:
        return Check(name, True, 0, 0, None, f"{total} tensors, bit for bit")
    true, mask = expected.logits(model), unpadded(_first_row(job), job.model.config)
    actual, tolerance = logits_of(job, model), Tolerance.of(torch.float32)
    distance = distance_between(actual, true, true, tolerance, mask=mask, noise=_OUTPUT_NOISE)
    if not distance.passed:
        return Check(name, False, None, None, "logits", f"once it is loaded, they are off by {distance.error:.2g}")
    return Check(name, True, distance.error, distance.limit, None, f"{total} tensors, bit for bit, and the logits")


def logits_of(job: Job, model: Any) -> torch.Tensor:
    """The logits of the job's first row. Some models draw random numbers even in evaluation, so they are seeded."""
    row = place(_first_row(job), torch.device("cpu"), model.dtype)
    torch.manual_seed(job.config.seed)
    with torch.no_grad(), computed_once_per_call(model):
        return outputs_of(model.eval()(**row | without_cache(model)), 1)["logits"]


def settings_of(export: Export, model: Any) -> dict[str, Any]:
    """The configs that a saved copy of `model` must have."""
    settings = _configs(model)
    if model.can_generate() and export.generation_config is not None:
        settings["generation_config"] = as_json(export.generation_config.to_dict())
    return settings


def spec_for_users(job: Job) -> ModelSpec:
    """The job's model on the CPU and with the default kernels, since a folder does not say which to run."""
    settings = job.model.settings
    overrides = {key: value for key, value in settings.config.items() if not key.endswith("_implementation")}
    if overrides == settings.config:
        # This keeps what the spec has read of its checkpoint.
        return job.model.on(Target())
    return dataclasses.replace(job.model, settings=settings.model_copy(update={"config": overrides})).on(Target())


def _configs(model: Any) -> dict[str, Any]:
    configs = {"config": model.config}
    if model.can_generate():
        configs["generation_config"] = model.generation_config
    if adapters := getattr(model, "peft_config", None):
        configs["adapter_config"] = adapters["default"]
    return {name: as_json(config.to_dict()) for name, config in configs.items()}


def _first_row(job: Job) -> ModelInputs:
    """The job's first row. If it is only text, its first tokens that are not padding."""
    row = Batch(job.workload.example, job.model.config).take(0, 1)
    ids = row.get("input_ids")
    if ids is None or ids.ndim != 2 or not job.model.model_class.can_generate() or row.keys() - _PER_TOKEN:
        return row
    if job.model.config.is_encoder_decoder or any(value.shape != ids.shape for value in row.values()):
        return row
    start = int(row["attention_mask"].int().argmax()) if "attention_mask" in row else 0
    return {name: value[:, start : start + _TOKENS].contiguous() for name, value in row.items()}


def _logits_of_job_model(job: Job, model: Any, loaded: Any) -> torch.Tensor:
    """The logits of the job's meta model on the tensors of `loaded`, which it shares from now on."""
    for name, names in aliases(model).items():
        assign(model, names, loaded.get_parameter(name).detach())
    for name in stored_buffers(model):
        setattr(*owner(model, name), lookup(loaded, name))
    return logits_of(job, model)


def _load(job: Job, folder: Path) -> tuple[Any, list[tuple[str, str]]]:
    """The model in `folder`, and each tensor that its loader missed or had no place for."""
    spec = job.model
    if not (folder / ADAPTER_CONFIG).exists():
        kernels = kernel_options(type(spec.config).from_pretrained(folder), Target(dtype=job.trained_dtype))
        with progress.loading(), copies_deferred():
            model, info = spec.model_class.from_pretrained(
                folder, output_loading_info=True, use_kernels=False, **kernels
            )
        defer_only_blocks(model)
        kinds = ("missing", "unexpected")
        return model, [(name, f"this tensor is {kind}") for kind in kinds for name in sorted(info[f"{kind}_keys"])]
    config = type(spec.config).from_pretrained(folder, subfolder=lora.BASE_CONFIG_FOLDER)
    base = spec.base.on(Target()).with_model(config, spec.model_class)
    if spec.pretrained and spec.is_4_bit:
        settings = folder / lora.BASE_CONFIG_FOLDER / four_bit.SETTINGS_FILE
        arguments = json.loads(settings.read_bytes()) if spec.quantises_on_loading else None
        model, _ = dequantised_model(base, job.trained_dtype, arguments)
        defer_only_blocks(model)
    elif spec.pretrained:
        # What the checkpoint lacks stays as transformers draws it, as it does for the user.
        with copies_deferred():
            model, _ = base.from_pretrained(job.trained_dtype)
        defer_only_blocks(model)
    else:
        model = deferred_model(base, job.trained_dtype)
    if model.can_generate():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return lora.with_saved_lora(model, folder), []


def _setting_mismatches(job: Job, folder: Path, model: Any, expected: ExpectedModel) -> Iterator[tuple[str, str]]:
    """Each setting that the save has changed, and how. A head count can change while every tensor keeps its shape."""
    actual = _configs(model)
    # The loaders replace these by what they were given. A user's Auto class goes by the files.
    if "adapter_config" in actual:
        stored = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        actual["adapter_config"] |= {key: stored.get(key) for key in ("base_model_name_or_path", "revision")}
        folder /= lora.BASE_CONFIG_FOLDER
    stored = json.loads((folder / "config.json").read_bytes())
    yield from _differences("config.model_type", stored.get("model_type"), job.model.config.model_type)
    yield from _differences("config.architectures", stored.get("architectures"), [job.model.model_class.__name__])
    for name, settings in expected.settings.items():
        yield from _differences(name, actual.get(name), settings)


def _differences(name: str, actual: Any, expected: Any) -> Iterator[tuple[str, str]]:
    if isinstance(actual, dict) and isinstance(expected, dict):
        for key in expected:
            # A classifier's loss fills in `problem_type` from the first labels that it sees.
            if key not in BOOKKEEPING and (key, expected[key]) != ("problem_type", None):
                yield from _differences(f"{name}.{key}", actual.get(key), expected[key])
    elif actual != expected:
        yield name, f"it is {actual!r:.80}, where the model's is {expected!r:.80}"


def _tokenizer_mismatches(job: Job, folder: Path, export: Export) -> Iterator[tuple[str, str]]:
    for source in export.copied_files():
        if not ((folder / source.name).exists() and filecmp.cmp(source, folder / source.name, shallow=False)):
            yield source.name, "this file is not the base's"
    if (expected := export.tokenizer) is None:
        return
    actual = AutoTokenizer.from_pretrained(folder, trust_remote_code=job.config.model.trust_remote_code)
    for key in _TOKENIZER_SETTINGS:
        yield from _differences(f"tokenizer.{key}", getattr(actual, key, None), getattr(expected, key, None))
    if vocabulary_difference(expected, actual):
        yield "tokenizer", "it has other tokens, or other ids for them"
    elif not are_identical(expected, actual) and encoding_difference(expected, actual):
        yield "tokenizer", "it encodes text in another way"


def _checksum(tensor: torch.Tensor) -> int:
    progress.report()
    header = f"{tensor.dtype}{tuple(tensor.shape)}".encode()
    return zlib.crc32(raw_bytes(tensor), zlib.crc32(header))


def _wrong_tensors(job: Job, model: Any, expected: ExpectedModel) -> list[str]:
    loaded = model.state_dict()

    def is_verified(name: str, checksum: int) -> bool:
        values = values_of(loaded[name])
        if name in expected.frozen and _checksum(values.to(job.weight_dtype)) == checksum:
            return True
        return _checksum(values) == checksum

    wrong = [name for name, each in expected.checksums.items() if not (name in loaded and is_verified(name, each))]
    # A parameter too many is a tie that has come apart.
    return wrong + [name for name in lora.used_parameters(model) if name not in expected.checksums]
