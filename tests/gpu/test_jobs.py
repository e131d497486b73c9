"""Whole jobs on a GPU. With one, the ranks share it; with one for each, they use NCCL."""

import pytest

from parallelx.jobs.reporting.terminal import show_result
from parallelx.result import DISTURBED
from tests.helpers import check, failed_checks, passed

pytestmark = [pytest.mark.cuda, pytest.mark.slow, pytest.mark.usefixtures("gpus")]
SHORT = "device=cuda model.config.num_hidden_layers=2 task.steps=2 task.max_new_tokens=3"


def test_the_main_job(job, gpus, capsys):
    result = passed(job("model=gpt2 parallel=tp2 model.random_if_unavailable=true task.max_new_tokens=4"))
    assert all(not rank.device.startswith("cpu") and rank.device_name for rank in result.ranks)
    assert {rank.transport == "nccl" for rank in result.ranks} == {gpus > 1}
    show_result(result)
    assert f"({result.ranks[0].device_name}), over {result.ranks[0].transport}" in " ".join(
        capsys.readouterr().out.split()
    )


@pytest.mark.sample("train-fsdp2", "train-pp2", "generate-tp2", "hybrid-pp2", "checkpoint-fsdp2")
@pytest.mark.parametrize("layout", ["tp2", "pp2", "fsdp2", "dp2_tp2_pp2"])
@pytest.mark.parametrize("task", ["train", "generate", "hybrid", "checkpoint"])
def test_every_task_on_every_axis(tiny, gpus, task, layout):
    result = passed(tiny(f"@llama {SHORT} parallel={layout} task={task}"))
    assert {rank.transport == "nccl" for rank in result.ranks} == {gpus >= len(result.ranks)}


@pytest.mark.sample("parallel=dp2 *", "parallel=pp2 *")
@pytest.mark.parametrize(
    "overrides",
    [
        "parallel=fsdp2 parallel.data=4 parallel.replicas=2 task=train dtype=bfloat16 task.save=true",
        "parallel=fsdp2 parallel.tensor=2 parallel.pipeline=2 task=forward",
        "parallel=dp2 parallel.zero=1 task=train dtype=float16 task.dropout=true",
        "parallel=dp2 task=generate task.sample=true",
        "parallel=pp2 parallel.schedule=zbv model.config.num_hidden_layers=4 task=generate task.cache=static",
    ],
)
def test_settings_that_take_branches_of_their_own(tiny, overrides):
    passed(tiny(f"@llama {SHORT} {overrides}"))


@pytest.mark.sample("@mixtral parallel=cp2 *")
@pytest.mark.parametrize(
    "overrides",
    [
        "@llama parallel=cp2 model.config.num_key_value_heads=1 parallel.zero=3 dtype=bfloat16",
        "@mixtral parallel=cp2 parallel.expert=2",
        "@mixtral parallel=tp2_sp parallel.expert=2 task.dropout=true",
    ],
)
def test_the_context_sequence_and_expert_axes(tiny, overrides):
    passed(tiny(f"{overrides} {SHORT} task=train"))


@pytest.mark.sample("*adapter=lora*")
@pytest.mark.parametrize("overrides", ["parallel=tp2_pp2", "parallel=fsdp2 adapter=lora dtype=bfloat16"])
def test_a_fine_tuning_run_goes_on_from_its_checkpoint(tiny, tmp_path, overrides):
    overrides = f"@llama {SHORT} task=finetune {overrides} hydra.run.dir={tmp_path}/run"
    overrides += " patch=tests.gpu.stand_ins.without_pinned_memory"
    passed(tiny(f"{overrides} task.steps=4"))
    assert check(passed(tiny(f"{overrides} task.steps=6")), "restored state").passed


def test_a_tensor_left_on_the_cpu_stops_the_job(tiny):
    result = tiny("gpt2 parallel=tp2 task=forward patch=tests.gpu.stand_ins.tensor_on_the_cpu")
    assert result.verdict == "error"
    assert "on the same device" in result.reason


def test_timing_is_valid_only_with_a_gpu_for_each_rank(tiny, gpus):
    result = passed(tiny("gpt2 parallel=tp2 task=forward measure.repeats=2"))
    is_disturbed = any(note.startswith(DISTURBED) for note in result.notes)
    assert result.metrics["timing_valid"] == (gpus > 1 and not is_disturbed)
    assert all(rank.parameter_bytes <= rank.peak_memory_bytes < 2**28 for rank in result.ranks)


def test_tf32_passes_and_hides_no_fault(tiny):
    overrides = "gpt2 parallel=tp2 task=forward tf32=true"
    assert check(passed(tiny(overrides)), "logits (float32)").limit < 1e-4
    assert (
        "transformer.h.2.mlp"
        in failed_checks(tiny(f"{overrides} patch=tests.planted.jobs.off_by_a_thousandth")).values()
    )


def test_sums_in_another_order_on_each_rank_pass(tiny):
    passed(tiny(f"bert {SHORT} parallel=tp2 task=train patch=tests.gpu.stand_ins.atomic_token_types"))
