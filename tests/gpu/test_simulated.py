"""What only the simulated device can show: its memory can be made small, and it counts synchronisations."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from parallelx.jobs.reporting.terminal import show_result
from parallelx.parallel.mesh import JOB_TIMEOUT
from parallelx.utils.memory import free_bytes
from tests.gpu import host_syncs
from tests.helpers import check, passed
from tests.parallelize.scripts import on_ranks, rows, small, split
from tests.planted import scripts
from tests.simulated import NAME
from tests.warm import ROOT, SIMULATED_PATH

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("simulated")]
WIDE = "@llama model.config.num_hidden_layers=2 model.config.intermediate_size=4096"
ONE_ROW = "task=forward task.batch_size=1 task.seq_len=4"


@pytest.mark.sample("tp2-", "dp2_pp2-")
@on_ranks("tp2", "fsdp2", "dp2_pp2", on_gpu=True)
def test_the_host_waits_only_where_plain_transformers_does(layout):
    for work, (ours, plain) in host_syncs.count(layout).items():
        assert plain, f"{work}: nothing was counted"
        assert not ours - plain, work


@on_ranks("fsdp4_replicas2", "dp2_tp2", on_gpu=True)
def test_every_group_has_the_jobs_timeout(layout):
    split(small(), layout, device="auto")
    groups = list(dist.distributed_c10d._world.pg_map)
    assert len(groups) > 3
    assert {each._get_backend(each._device_types[0]).options._timeout for each in groups} == {JOB_TIMEOUT}


@on_ranks("fsdp2", on_gpu=True)
def test_the_next_block_is_gathered_while_one_computes(layout):
    model, events = split(small(num_hidden_layers=3), layout, device="auto"), []
    group = type(model.mesh.shards.process_group)
    for name in ("all_gather_single", "_allgather_base"):
        gather = getattr(group, name)
        setattr(group, name, lambda *call, gather=gather: (events.append("gather"), gather(*call))[1])
    for index, block in enumerate(model.module.model.layers):
        block.input_layernorm.register_forward_pre_hook(lambda *_, index=index: events.append(index))
    model.step(rows())
    # The rest of the model, and the first two blocks.
    assert events[:6] == ["gather", "gather", "gather", 0, "gather", 1]


@on_ranks("dp2", on_gpu=True)
def test_a_process_that_is_no_rank_shares_the_first_gpu_until_it_dies(layout):
    os.environ["SIMULATED_GPU_BYTES"] = "1000"
    kept = torch.empty(100, dtype=torch.uint8, device=NAME)
    if dist.get_rank() == 1:
        dist.barrier()
        assert free_bytes(NAME) == 1000 - len(kept)
        dist.barrier()
        return
    if (child := os.fork()) == 0:
        try:
            del os.environ["RANK"]
            kept = torch.empty(600, dtype=torch.uint8, device=NAME)
            os.kill(os.getpid(), signal.SIGSTOP)
        finally:
            os._exit(1)
    try:
        os.waitpid(child, os.WUNTRACED)
        dist.barrier()
        assert free_bytes(NAME) == torch.accelerator.get_memory_info()[0] == 300
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(301, dtype=torch.uint8, device=NAME)
        dist.barrier()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    torch.empty(900, dtype=torch.uint8, device=NAME)


def test_a_users_script_is_checked(tmp_path):
    def checked(text):
        (tmp_path / "train.py").write_text(text)
        command = [*scripts.Script("train.py").launch(), "train.py", "--tiny"]
        return scripts.check(command, tmp_path, "--steps=2", path=SIMULATED_PATH)

    text = (ROOT / "benchmarks" / "fsdp2_script.py").read_text()
    result = passed(checked(text))
    assert [rank.device for rank in result.ranks] == [f"{NAME}:0"] * 2 and result.config["dtype"] == "bfloat16"
    faulty = checked(text.replace("    optimizer.zero_grad()\n", ""))
    assert faulty.verdict == "fail"
    assert [each["fault"] for each in faulty.output["diagnoses"]] == ["gradients not cleared"]


def test_ranks_that_share_a_gpu_say_so(tiny, monkeypatch, capsys):
    monkeypatch.setenv("SIMULATED_GPU_SHARED", "1")
    result = passed(tiny("gpt2 parallel=tp2_pp2 task=forward"))
    assert {rank.transport for rank in result.ranks} == {"gloo and shared memory"}
    show_result(result)
    assert "NCCL needs a GPU for each rank" in capsys.readouterr().out


def has_note(result, words):
    return any(words in note for note in result.notes)


def test_a_16_bit_job_that_fills_its_gpus_has_its_logic_checked_on_a_twin(tiny, monkeypatch):
    # A rank has 1.6 MB of weights, and would have 3.3 MB in float32.
    monkeypatch.setenv("SIMULATED_GPU_BYTES", "2.6e6")
    result = passed(tiny(f"{WIDE} {ONE_ROW} parallel=tp2 dtype=bfloat16"))
    assert check(result, "logits (tiny model, float32)").decided


def test_a_batch_sized_for_all_gpus_keeps_its_verdict_and_its_timings(tiny, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_BYTES", "3e7")
    result = passed(tiny(f"{WIDE} task=forward parallel.data=4 task.batch_size=16 task.seq_len=64 measure.repeats=1"))
    assert has_note(result, "The reference ran out of memory, so it ran again")
    assert has_note(result, "no speed-up to report")
    assert result.metrics["step_seconds"] > 0


def test_a_reference_with_no_room_for_a_wider_dtype_nudges_its_weights(tiny, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_BYTES", "4.2e6")
    assert has_note(passed(tiny(f"{WIDE} {ONE_ROW} parallel=tp2 dtype=bfloat16")), "the reference ran in bfloat16")


def test_tf32_passes_against_a_reference_on_the_cpu(tiny, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_BYTES", "3e6")
    assert has_note(passed(tiny(f"{WIDE} {ONE_ROW} parallel=tp4 tf32=true")), "The CPU has no TF32")


def test_sums_of_eight_ranks_in_bfloat16_are_within_the_limits(tiny):
    sizes = "model.config.num_hidden_layers=1 model.config.num_attention_heads=8 model.config.num_key_value_heads=8"
    passed(tiny(f"@llama {sizes} task=forward parallel.tensor=8 dtype=bfloat16"))


def test_a_judge_is_budgeted_beside_its_rank_and_says_so(tiny, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_BYTES", "8.2e7")
    result = passed(tiny(f"{WIDE} task=finetune task.steps=4 task.batch_size=2 task.seq_len=4 parallel=single"))
    assert has_note(result, "beside the ranks, the reference ran on the GPU, one block at a time"), result.notes
    assert not has_note(result, "ran out of memory")


@pytest.mark.breadth
def test_the_judges_share_a_later_step_on_their_devices(tiny):
    sampled = "task.batch_size=18 task.seq_len=256"
    result = passed(tiny(f"@llama {sampled} task=finetune task.steps=2 adapter=lora parallel=fsdp2 dtype=bfloat16"))
    assert result.coverage.sampled.keys() == {"positions"}


@on_ranks("dp2", on_gpu=True)
def test_verify_reads_tf32_however_it_was_set(layout):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    passed(split(small(), layout, device="auto").verify(rows()))
