"""Checks the model that the ranks start from: its memory is initialised, its weights tied and its buffers intact."""

import math
from typing import Any

import torch

from parallelx.check.record import RecordedStep
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.plain import PlainModel, from_configs
from parallelx.errors import Unsupported
from parallelx.jobs.reporting.text import count
from parallelx.models.structure import aliases, join


def check_memory(step: RecordedStep, findings: ScriptFindings) -> bool:
    """Fail if a parameter holds what was in memory before. Returns whether none does."""
    for rank, own in enumerate(step.ranks):
        if names := [name for name, each in own.parameters.items() if each.looks_uninitialised]:
            seen = f"on rank {rank}, {count(len(names), 'parameter')} looked uninitialised, such as {names[0]}."
            findings.fail("first weights", names[0], "uninitialised memory", seen)
            return False
    return True


def check_model(plain: PlainModel, findings: ScriptFindings) -> None:
    if any(len(each.aliases) > 1 and each.trains for each in plain.parameters.values()):
        raise Unsupported(f"{plain.record.name} shares weights with another model that the script calls.")
    model, untied = plain.weightless(), plain.record.untied
    witnesses = list(from_configs(model))
    for prefix, own, stock in witnesses:
        untied = untied or _untied(plain, prefix, own, stock)
    if untied:
        seen = f"{untied[0]} and {untied[1]} are one weight as the model is built, and are trained as two."
        findings.fail("first weights", untied[1], "untied weights", seen)
    for prefix, own, stock in witnesses:
        _check_buffers(plain, prefix, own, stock, findings)
    if "lost buffers" not in findings.diagnoses and not plain.step.has_finite_outputs:
        for name, read in plain.step.first.buffers[plain.index].items():
            if read().isnan().any():
                return findings.fail("first weights", name, "uninitialised memory", f"{name} was never initialised.")


def _untied(plain: PlainModel, prefix: str, model: Any, stock: Any) -> tuple[str, str] | None:
    """Two names that the config ties, and that are separate parameters of one shape.

    transformers itself leaves apart those that a checkpoint has with different values, and then drops them from its
    list. Before version 5 it had no such list.
    """
    own, listed = plain.parameters, getattr(model, "all_tied_weights_keys", None)
    for names in aliases(stock).values():
        first, *others = [full for name in names if (full := join(prefix, name)) in own] or [""]
        for other in (name for name in others if own[name] is not own[first]):
            if own[first].trains and own[other].trains and own[other].weight.shape == own[first].weight.shape:
                is_listed = listed is None or any(name.endswith(tuple(listed)) for name in (first, other))
                if is_listed or own[other].weight.equals(own[first].weight):
                    return first, other
    return None


def _check_buffers(plain: PlainModel, prefix: str, own: Any, stock: Any, findings: ScriptFindings) -> None:
    """Find a buffer that is computed from the config, such as the rotary frequencies, and has other values."""
    stored, buffers = stock.state_dict(keep_vars=True), dict(own.named_buffers(remove_duplicate=False))
    for name, expected in stock.named_buffers():
        if name in stored or name not in buffers or buffers[name].shape != expected.shape:
            continue
        found = buffers[name].double()
        is_same = torch.allclose(found, expected.double(), 2**-7, 2**-24, equal_nan=True)
        # One that is drawn at random comes out otherwise under another seed.
        if not is_same and next(from_configs(own, seed=1))[2].get_buffer(name).equal(expected):
            ratios = (found / expected)[expected != 0].nan_to_num(math.inf)
            looks_uninitialised = not ((ratios > 1e-3) & (ratios < 1e3)).all()
            layout, full = plain.record.setup.layout, join(prefix, name)
            seen = f"{full} does not have the values that the model computes from its config."
            # A script may rescale such a buffer on purpose. One that splits its weights has more likely lost it.
            if looks_uninitialised or layout.get("zero") or layout.get("tensor", 1) > 1:
                return findings.fail("first weights", full, "lost buffers", seen)
            return findings.note(f"{seen} The replay took the script's.")
