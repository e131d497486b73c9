"""Checks a saved folder the way its user would open it."""

from pathlib import Path

import torch

from parallelx.errors import first_line
from parallelx.job import Job
from parallelx.models.saving import TRAINING, read_training_state
from parallelx.models.weights import StoredWeights
from parallelx.result import Check
from parallelx.verify.observation import Observation


def check_saved(job: Job, folder: Path, expected: Observation) -> Check:
    """Plain `from_pretrained` must find every weight, bit for bit the one that `expected` recorded."""
    try:
        model, info = job.model.model_class.from_pretrained(
            folder, dtype=job.weight_dtype, output_loading_info=True, use_kernels=False
        )
    except Exception as error:
        return Check("saved model", False, None, None, folder.name, f"transformers cannot load it: {first_line(error)}")
    for kind in ("missing", "unexpected"):
        if names := sorted(info[f"{kind}_keys"]):
            return Check("saved model", False, None, None, names[0], f"{len(names)} {kind} tensors")
    loaded = model.state_dict()
    wanted = {name: f"{kind}.{name}" for kind in ("weight", "buffer") for name in expected.names(kind)}
    wrong = [name for name, key in wanted.items() if name not in loaded or not _same_bits(loaded[name], expected[key])]
    # A parameter too many is a tie that has come apart.
    wrong += [name for name, _ in model.named_parameters() if name not in wanted]
    detail = f"{len(wrong)} of {len(wanted)} tensors differ" if wrong else f"{len(wanted)} tensors, bit for bit"
    return Check("saved model", not wrong, len(wrong), 0, next(iter(wrong), None), detail)


def check_restored(source: Path, again: Path) -> Check:
    """A checkpoint and its copy by way of the ranks. In 16 bits, the loss curve is too noisy to show a bad restore."""
    counters, copied = (read_training_state(folder)["counters"] for folder in (source, again))
    wrong = [f"step.{name}" for name in counters if counters[name] != copied.get(name)]
    for part, stem in ((".", "model"), (TRAINING, "optimizer")):
        stored, copy = (StoredWeights.in_folder(folder / part, stem) for folder in (source, again))
        wrong += [key for key in stored.places if key not in copy or not _same_bits(copy.read(key), stored.read(key))]
    return Check("restored state", not wrong, len(wrong), 0, next(iter(wrong), None))


def _same_bits(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return torch.equal(actual.contiguous().view(-1).view(torch.uint8), expected.view(-1).view(torch.uint8))
