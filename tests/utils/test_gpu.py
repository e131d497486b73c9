"""A machine whose driver lists a GPU that torch cannot use."""

import os

import pytest
import torch

from parallelx.utils.gpu import why_unusable
from tests.helpers import passed
from tests.parallelize.scripts import small, split

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")


@pytest.fixture(autouse=True)
def older_driver(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 535.104.05'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_the_cause_and_the_fix(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "needs driver 580 or later, and the driver is 535.104.05. Update" in why_unusable()
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "Install a CUDA build" in why_unusable()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "Unset that" in why_unusable()


def test_jobs_and_scripts_say_so(tiny):
    cause = "has a GPU (NVIDIA H100 80GB HBM3) that torch"
    assert any(cause in note for note in passed(tiny("gpt2 task=forward")).notes)
    assert cause in tiny("gpt2 device=cuda").reason
    with pytest.warns(UserWarning, match="runs on the CPU. This machine has a GPU"):
        split(small(), "single", device="auto")
