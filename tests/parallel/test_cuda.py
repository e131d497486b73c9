"""These run wherever there is a GPU. With one, the ranks share it; with two or more they use NCCL."""

import pytest
import torch

from tests.helpers import check, failed_checks, passed

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("layout", ["single", "tp2", "pp2", "dp2", "fsdp2", "tp2_pp2"])
@pytest.mark.parametrize("overrides", ["task=hybrid", "task=train dtype=float16 task.dropout=true", "task=checkpoint"])
def test_every_axis_passes(tiny, layout, overrides):
    result = passed(tiny(f"gpt2 device=cuda parallel={layout} {overrides}"))
    gpus = torch.cuda.device_count()
    assert [rank.device for rank in result.ranks] == [f"cuda:{rank.rank % gpus}" for rank in result.ranks]


@pytest.mark.parametrize("layout", ["tp2", "dp2"])
def test_sampling_uses_the_devices_generator(tiny, layout):
    result = passed(tiny(f"llama-68m device=cuda parallel={layout} task.sample=true task.cache=static"))
    assert check(result, "tokens").error == 0


def test_timing_is_valid_only_with_a_gpu_for_each_rank(tiny):
    result = passed(tiny("gpt2 device=cuda parallel=tp2 measure.repeats=2"))
    assert result.metrics["timing_valid"] == (torch.cuda.device_count() >= 2)
    assert all(rank.parameter_bytes <= rank.peak_memory_bytes < 2**28 for rank in result.ranks)


def test_tf32_passes_and_hides_no_fault(tiny):
    overrides = "gpt2 device=cuda parallel=tp2 task=forward tf32=true"
    assert check(passed(tiny(overrides)), "logits (float32)").limit < 1e-4
    assert "transformer.h.2.mlp" in failed_checks(tiny(f"{overrides} patch=tests.faults.off_by_a_thousandth")).values()
