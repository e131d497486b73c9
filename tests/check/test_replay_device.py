"""The replay runs on the GPU that the first rank had."""

import types
from pathlib import Path

import pytest
import torch

from parallelx.check.record import RecordedStep, Step
from parallelx.check.replay import judge
from parallelx.utils import gpu


@pytest.mark.parametrize(("of_rank", "expected"), [("third", [2]), ("hidden", []), (None, [])])
def test_the_gpu_is_found_by_its_uuid(monkeypatch, of_rank, expected):
    """A launcher may have hidden the first GPUs from the ranks, so their indices say nothing."""
    uuids, chosen, when_replaying = ["first", "second", "third"], [], []
    monkeypatch.setattr(gpu, "gpu_type", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(uuids))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda at: types.SimpleNamespace(uuid=uuids[at.index]))
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(RecordedStep, "load", lambda *_: types.SimpleNamespace(first=Step(gpu_uuid=of_rank)))
    monkeypatch.setattr(judge, "_describe", lambda *_: None)
    monkeypatch.setattr(judge, "_replay", lambda *_: when_replaying.append(list(chosen)))
    folder = types.SimpleNamespace(
        statuses=lambda: {0: None},
        settings=types.SimpleNamespace(steps=1, accepted=(), skip=0, keeps_record=False),
        path=Path(),
    )
    judge.judge(folder, 1)
    assert when_replaying == [expected]
