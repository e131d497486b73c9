"""The faults that users of such systems keep meeting, each with its right result."""

import pytest
import torch

from parallelx.models.whole import whole_model
from tests.helpers import check, passed, plan, spec_of, tensors

pytestmark = pytest.mark.slow


def plain_gradients(result):
    """Computed here, apart from the verdict."""
    model = whole_model(spec_of(result), torch.float64)
    saved = tensors(result)
    model(**{name[6:]: value for name, value in saved.items() if name.startswith("input.")}).loss.backward()
    return {name: parameter.grad.float() for name, parameter in model.named_parameters()}


def assert_gradient(result, name):
    torch.testing.assert_close(tensors(result)[f"grad.{name}"], plain_gradients(result)[name], rtol=1e-3, atol=1e-6)


def test_a_row_bias_counts_once_and_an_odd_tied_vocabulary_stays_whole(tiny):
    result = passed(tiny("gpt2 parallel=tp2 task=train save_tensors=true"))
    assert_gradient(result, "transformer.h.0.mlp.c_proj.bias")
    assert_gradient(result, "transformer.h.0.attn.c_attn.weight")
    assert_gradient(result, "transformer.wte.weight")
    assert tensors(result)["logits"].shape[-1] == 101
    assert "grad.lm_head.weight" not in tensors(result)


@pytest.mark.sample("4-1-2", "9-3-2")
@pytest.mark.parametrize(("heads", "groups", "ranks"), [(4, 1, 2), (9, 3, 2), (9, 3, 4)])
def test_few_or_uneven_key_value_heads(tiny, heads, groups, ranks):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": groups, "hidden_size": 8 * heads, "head_dim": 8}
    overrides = [f"model.config.{key}={value}" for key, value in sizes.items()]
    result = passed(
        tiny(f"@llama parallel.tensor={ranks} task=hybrid task.max_new_tokens=4 save_tensors=true", *overrides)
    )
    assert [split["kind"] for split in plan(result)["tensor"]["splits"]][:2] == ["paired", "paired"]
    assert_gradient(result, "model.layers.0.self_attn.k_proj.weight")


@pytest.mark.sample("parallel=tp2")
@pytest.mark.parametrize("layout", ["parallel=tp2", "parallel=dp2_tp2 parallel.zero=3"])
def test_a_weight_shared_by_all_heads_has_its_gradient_summed(tiny, layout):
    result = passed(tiny(f"@qwen3 {layout} task=train save_tensors=true"))
    assert_gradient(result, "model.layers.0.self_attn.q_norm.weight")
    assert check(result, "replicas").error == 0


@pytest.mark.sample("parallel=dp2_pp2 *")
@pytest.mark.parametrize("layout", ["parallel=pp2", "parallel=dp2_pp2 parallel.zero=3", "parallel=pp4"])
def test_tied_embeddings_across_stages(tiny, layout):
    result = passed(tiny(f"gpt2 {layout} task=train save_tensors=true"))
    assert list(plan(result)["pipeline"]["held_by_several_ranks"]) == ["transformer.wte.weight"]
    assert_gradient(result, "transformer.wte.weight")
    assert check(result, "replicas").error == 0


@pytest.mark.parametrize("layout", ["parallel=dp2", "parallel=pp2", "task.accumulate=2"])
def test_rows_with_1_and_7_labels_are_weighted_by_their_counts(tiny, tmp_path, layout):
    (tmp_path / "rows.txt").write_text("ab\nabcdefgh\n")
    result = tiny(
        f"gpt2 {layout} task=train task.batch_size=2 save_tensors=true data=text data.path={tmp_path}/rows.txt"
    )
    assert (tensors(passed(result))["input.labels"] != -100).sum(1).tolist() == [1, 7]
    assert_gradient(result, "transformer.ln_f.weight")


def test_accumulation_gives_the_same_update(tiny):
    once, in_four = (
        passed(tiny(f"gpt2 parallel=dp2 task=train task.batch_size=8 task.accumulate={n}")) for n in (1, 4)
    )
    assert in_four.output["losses"] == pytest.approx(once.output["losses"], rel=1e-6)


def test_clipping_uses_one_global_norm(tiny):
    result = passed(
        tiny("@llama parallel=tp2_pp2 task=train task.clip=0.01 model.config.num_key_value_heads=1 save_tensors=true")
    )
    norm = torch.cat([gradient.flatten() for gradient in plain_gradients(result).values()]).double().norm()
    assert result.steps[0].grad_norm == pytest.approx(norm.item(), rel=1e-5)
    assert norm > 0.01


@pytest.mark.sample("*microbatches=3", "parallel=fsdp2 *")
@pytest.mark.parametrize(
    "overrides",
    [
        "parallel=dp2 task.batch_size=5",
        "parallel=pp2 task.batch_size=8 parallel.microbatches=3",
        "parallel=pp2 task.batch_size=1",
        "parallel=fsdp2 task.batch_size=1",
    ],
)
def test_every_row_counts_exactly_once(tiny, overrides):
    result = passed(tiny(f"gpt2 {overrides} task=train save_tensors=true"))
    assert len(tensors(result)["logits"]) == result.config["task"]["batch_size"]
    assert_gradient(result, "transformer.wpe.weight")


def test_the_length_changes_between_batches_under_a_pipeline(tiny, tmp_path):
    (tmp_path / "rows.txt").write_text("abc\nabcd\nabcdefghijk\nab\nabcdef\nabcde\n")
    result = passed(tiny(f"gpt2 parallel=pp2 task=train task.batch_size=2 data=text data.path={tmp_path}/rows.txt"))
    assert len(result.output["losses"]) == 3


@pytest.mark.sample("gpt2 *")
@pytest.mark.parametrize(
    "overrides",
    [
        "gpt2 model.config.n_head=3 model.config.n_embd=48 parallel=tp2 task.activation_checkpointing=true",
        "t5-small parallel=tp2_pp2",
    ],
)
def test_replicas_stay_equal_with_dropout_on(tiny, overrides):
    result = passed(tiny(f"{overrides} task=train task.dropout=true"))
    assert check(result, "replicas").error == 0


@pytest.mark.sample("dp2_pp2")
@pytest.mark.parametrize("layout", ["tp2", "dp2_pp2"])
def test_sampling_draws_the_plain_models_tokens(tiny, layout):
    result = passed(tiny(f"gpt2 parallel={layout} task.sample=true task.batch_size=3 seed=5 save_tensors=true"))
    prompts = {name[6:]: value for name, value in tensors(result).items() if name.startswith("input.")}
    model = whole_model(spec_of(result), torch.float32)
    torch.manual_seed(5)
    expected = model.generate(**prompts, do_sample=True, top_k=50, max_new_tokens=20)[:, 8:].tolist()
    assert [row[: len(ours)] for row, ours in zip(expected, result.output["token_ids"], strict=True)] == result.output[
        "token_ids"
    ]


@pytest.mark.sample("fsdp2")
@pytest.mark.parametrize("layout", ["dp2", "fsdp2"])
def test_rows_that_end_at_different_steps_do_not_hang(tiny, tmp_path, layout):
    free = passed(tiny("gpt2 task.sample=true task.max_new_tokens=8"))
    first, second = free.output["token_ids"]
    model = whole_model(spec_of(free), torch.float32)
    model.generation_config.eos_token_id = [first[1], second[4]]
    model.save_pretrained(tmp_path / "ending")
    result = passed(
        tiny(f"auto model.size=full model.name_or_path={tmp_path}/ending parallel={layout} task.sample=true")
    )
    assert result.output["token_ids"] == [first[:2], second[:5]]


@pytest.mark.parametrize("overrides", ["parallel=tp2", "parallel=pp2 task.cache=static"])
def test_left_padded_rows_equal_their_solo_runs(tiny, tmp_path, overrides):
    (tmp_path / "rows.txt").write_text("abc\nabcdefgh\n")
    result = passed(tiny(f"gpt2 {overrides} data=text data.path={tmp_path}/rows.txt save_tensors=true"))
    saved, model = tensors(result), whole_model(spec_of(result), torch.float32)
    assert saved["input.attention_mask"][0].tolist() == [0] * 5 + [1] * 3
    for row, mask, ours in zip(
        saved["input.input_ids"], saved["input.attention_mask"], result.output["token_ids"], strict=True
    ):
        prompt = row[mask.bool()].unsqueeze(0)
        assert model.generate(prompt, max_new_tokens=20)[0, prompt.shape[1] :].tolist() == ours


def test_a_kernel_size_that_equals_the_head_count_is_not_divided(tiny):
    """A norm follows it, so halving it changes the output by only 1e-5."""
    passed(tiny("@inkling2_text parallel=tp2 task=train"))


@pytest.mark.parametrize(
    "model",
    [
        pytest.param("nllb-moe", id="casts a layer as it runs"),
        pytest.param("fsmt", id="writes into its labels"),
        pytest.param("qwen2_audio", id="asks another stage's part for its device"),
    ],
)
def test_a_model_with_odd_habits_trains_through_a_pipeline(tiny, model):
    passed(tiny(f"@{model} parallel=pp2 task=train task.steps=2"))


def test_reversible_layers_are_refused_by_a_pipeline(tiny):
    result = tiny("@reformer parallel=pp2 task=train")
    assert result.verdict == "unsupported"
    assert "reversible" in result.reason
