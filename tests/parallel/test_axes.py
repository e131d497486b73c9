"""Jobs on the context, sequence and expert axes."""

import pytest

from parallelx import Layout
from tests.helpers import check, passed, plan
from tests.planted import axes
from tests.planted.tools import FAULTS

slow = pytest.mark.slow


def layout(name):
    keys = Layout.from_name(name).model_dump(exclude_defaults=True)
    return " ".join(f"parallel.{key}={value}" for key, value in keys.items())


@pytest.mark.slow
def test_every_module_is_judged_whole_though_each_rank_has_a_part(tiny):
    whole, divided = (
        passed(tiny(f"@llama task=train task.steps=1 task.seq_len=15 parallel={name}")) for name in ("single", "cp2")
    )
    assert [layer.name for layer in divided.layers] == [layer.name for layer in whole.layers]
    assert divided.metrics["divided_block_share"] == 1
    (kind,) = plan(divided)["context"]["divided"]
    assert kind["attention_exchanges"] == {"self_attn": ["heads", "keys"]}


def test_the_plan_and_a_note_name_what_gathers_the_sequence(tiny):
    result = passed(tiny("@qwen3_next parallel=cp2"))
    assert result.config["task"]["name"] == "forward"
    assert [kind["sequence_gathered_around"] for kind in plan(result)["context"]["divided"]] == [["linear_attn"], []]
    assert any("runs linear_attn on the whole sequence" in note for note in result.notes)


def test_the_result_has_each_experts_load(tiny):
    result = passed(tiny("@mixtral parallel=ep2 task=forward task.batch_size=3 model.config.num_experts_per_tok=2"))
    assert {sum(counts) for counts in result.output["expert_load"].values()} == {3 * 16 * 2}
    assert result.metrics["expert_share"] == 0.5
    assert result.metrics["expert_imbalance"] >= 1
    assert check(result, "sharding").error < 0.75


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("@llama parallel=ep2", "no stacked experts"),
        ("@llama parallel=cp4 task.seq_len=7", "at least 8 tokens"),
        ("@llama parallel=cp2 backend=transformers", "has no parallel.context"),
        ("@llama parallel=cp2 compile=aot_eager", "cannot be compiled"),
    ],
)
def test_what_cannot_be_divided_is_refused(tiny, overrides, cause):
    assert cause in tiny(overrides).reason


@slow
@pytest.mark.parametrize("overrides", ["@llama parallel=cp2", "@mixtral parallel=ep2", "@gpt2 parallel=tp2_sp"])
def test_generation_works(tiny, overrides):
    result = passed(tiny(f"{overrides} task=generate task.max_new_tokens=3"))
    assert any("does not divide the sequence" in note for note in result.notes) == ("ep2" not in overrides)


@slow
@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.patch.startswith(axes.__name__)])
def test_a_planted_fault_fails(tiny, name):
    fault = FAULTS[name]
    result = tiny(f"@{fault.job} task.steps=2 patch={fault.patch}")
    assert result.verdict == "fail", result.reason
    assert fault.place in result.reason


@slow
@pytest.mark.sample("llama-fsdp2_cp2", "gemma2-cp2_tp2_sp", "qwen3_next-ep2_pp2")
@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("llama", "fsdp2_cp2"),
        ("gemma2", "cp2_tp2_sp"),
        ("t5", "cp2_pp2"),
        ("mixtral", "fsdp2_cp2"),
        ("deepseek_v3", "cp2_tp2_sp"),
        ("qwen3_next", "cp2_pp2"),
        ("mixtral", "tp2_sp_pp2"),
        ("mixtral", "cp2_ep2"),
        ("deepseek_v3", "ep2_tp2"),
        ("qwen3_next", "ep2_pp2"),
        ("mixtral", "fsdp4_ep2"),
    ],
)
def test_pairs_of_axes(tiny, model, name):
    """benchmarks/axes.py runs every twin on every pair."""
    passed(tiny(f"@{model} task=train task.steps=2 task.seq_len=15 task.save=true {layout(name)}"))


@slow
def test_all_axes_at_once(tiny):
    passed(
        tiny(f"@mixtral task=train task.steps=1 model.config.num_hidden_layers=2 {layout('fsdp2_cp2_ep2_tp2_sp_pp2')}")
    )


@slow
def test_a_checkpoint_moves_between_the_axes(tiny):
    job = "@mixtral task=train task.lr=0.003 model.config.num_hidden_layers=2"
    losses, resume = [], ""
    for name in ("dp2_zero1_ep2", "cp2", "tp2_pp2", "ep2"):
        result = passed(tiny(f"{job} task.steps=1 task.save=true {layout(name)} {resume}"))
        losses, resume = losses + result.output["losses"], f"task.resume={result.folder}/model"
    assert losses == pytest.approx(tiny(f"{job} task.steps=4 verify=false").output["losses"], rel=1e-5)


@slow
@pytest.mark.parametrize("overrides", ["@llama parallel=cp2 adapter=lora data.pack=true", "@mixtral parallel=ep2"])
def test_fine_tuning(tiny, tmp_path, overrides):
    (text := tmp_path / "text.txt").write_text("".join(f"Line {at} of a short text.\n" for at in range(200)))
    result = passed(tiny(f"{overrides} task=finetune task.steps=5 task.seq_len=64 data=text data.path={text}"))
    assert len(result.output["losses"]) == 5
    assert ("expert_load" in result.output) == ("ep2" in overrides)


@slow
def test_the_search_and_a_dry_run_know_the_axes(tiny):
    job = "@mixtral task=train task.batch_size=2 task.seq_len=512 model.config.max_position_embeddings=512 dry_run=true"
    assert {"cp2", "ep2", "tp2_sp"} <= {
        each.name for each in tiny(f"{job} parallel=auto parallel.devices=2").candidates
    }
    whole, spread = (tiny(f"{job} parallel={name}").prediction[0] for name in ("dp2", "ep2"))
    assert spread.weights_bytes < 0.8 * whole.weights_bytes
