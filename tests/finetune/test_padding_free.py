"""Rows that run without their padding give the padded rows' numbers, and a fault in that fails the verdict."""

import copy
import itertools
import random

import peft
import pytest
import torch
import transformers

from parallelx.errors import ConfigError
from parallelx.parallel.chunked_loss.cross_entropy import NO_TARGET, _rows_with_targets
from parallelx.parallel.matmul import MatmulKernels
from parallelx.parallel.matmul.lora import fuse_lora
from parallelx.parallel.padding_free.attention import attending_by_row, call_joined
from parallelx.parallel.padding_free.balance import balanced_order
from parallelx.parallel.padding_free.joiner import row_sizes
from parallelx.parallel.padding_free.rows import JoinedRows, joined_length
from parallelx.planning.packing import why_not_joinable
from tests.finetune.samples import SIZES
from tests.helpers import check, failed_checks, passed, twin_spec

slow = pytest.mark.slow
LENGTHS = [5, 23, 1, 14]
PLANTED = "task.padding_free=true patch=tests.planted.padding_free"
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}


def decoder(model_type, **settings):
    sizes = SIZES | {"num_key_value_heads": 2, "vocab_size": 64, "pad_token_id": 0, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def padded_batch(width=26):
    tokens = torch.randint(1, 64, (len(LENGTHS), width), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(width) < torch.tensor(LENGTHS)[:, None]
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def assert_same_gradients(actual, expected):
    for (name, one), other in zip(actual.named_parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad, rtol=1e-4, atol=1e-5, msg=name)


@pytest.mark.parametrize("is_attended_singly", [True, False])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 4}),
        ("gemma2", {"sliding_window": 4, "head_dim": 8, "attn_implementation": "eager"}),
        # The joined row is longer than its table of positions.
        ("gpt2", {"n_positions": 26}),
        # The padded rows are long enough for its other factors, and no row is.
        ("phi3", {"max_position_embeddings": 96, "original_max_position_embeddings": 24, "rope_parameters": LONG_ROPE}),
    ],
)
def test_joined_rows_give_the_padded_rows_loss_and_gradients(model_type, settings, is_attended_singly):
    plain, batch = decoder(model_type, **settings), padded_batch() | {"use_cache": False}
    model, rows = copy.deepcopy(plain), JoinedRows(LENGTHS, 26, torch.device("cpu"), is_attended_singly)
    with attending_by_row():
        (loss := call_joined(model, rows, batch).loss).backward()
    (expected := plain(**batch).loss).backward()
    torch.testing.assert_close(loss, expected)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_nothing_has_the_joined_length_squared(attention):
    model = decoder("mistral", sliding_window=4, attn_implementation=attention)
    rows = JoinedRows(LENGTHS, 26, torch.device("cpu"), True)
    with torch.profiler.profile(record_shapes=True) as profile, attending_by_row():
        call_joined(model, rows, padded_batch() | {"use_cache": False}).loss.backward()
    counts = {shape.count(rows.length) for event in profile.events() for shape in event.input_shapes}
    assert max(counts) == 1


@pytest.mark.parametrize(
    ("model_type", "why"),
    [
        ("llama", None),
        ("gpt2", None),
        ("mamba", "MambaForCausalLM"),
        ("lfm2", "does not keep joined rows apart"),
        ("bloom", "BloomForCausalLM"),
        ("t5", "is not a decoder-only model"),
    ],
)
def test_only_a_model_that_keeps_rows_apart_is_joined(model_type, why):
    mixers = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2} if model_type == "lfm2" else {}
    found = why_not_joinable(twin_spec(model_type, **mixers).meta_model())
    assert found is None if why is None else why in found


@pytest.mark.parametrize("counts_tokens", [True, False])
def test_a_model_that_counts_tokens_is_not_joined_though_short_rows_hide_it(counts_tokens):
    spec = twin_spec("llama4_text", moe_layers=[], attn_temperature_tuning=counts_tokens, floor_scale=8192)
    assert (why_not_joinable(spec.meta_model()) is not None) == counts_tokens


def test_a_patch_keeps_the_padding_by_default(tiny):
    notes = tiny("@llama task=finetune task.steps=2 dry_run=true patch=builtins.id").notes
    assert any("the patch may not keep" in note for note in notes)


def test_only_text_that_is_padded_on_the_right_is_joined():
    batch = padded_batch()
    assert row_sizes(batch) == [(length, length) for length in LENGTHS]
    assert row_sizes({name: value.flip(1) for name, value in batch.items()}) is None
    assert row_sizes(batch | {"labels": batch["input_ids"]}) is None
    assert row_sizes(batch | {"labels": torch.zeros(4, dtype=torch.long)}) is None
    assert row_sizes(batch | {"token_type_ids": batch["attention_mask"]}) is None


def test_joined_lengths_are_few_and_waste_little():
    assert len({joined_length(tokens) for tokens in range(4096, 8192)}) == 32
    assert all(tokens < joined_length(tokens) <= max(tokens + 8, 1.032 * tokens) for tokens in range(1, 9000))


@pytest.mark.parametrize(("rows", "ranks", "microbatches"), [(1, 2, 1), (7, 2, 3), (16, 2, 2), (64, 8, 1), (3, 4, 2)])
def test_balancing_keeps_every_row_and_evens_out_the_tokens(rows, ranks, microbatches):
    tokens = random.Random(0).choices(range(32, 513), k=rows)
    order = balanced_order(tokens, ranks, microbatches)
    assert sorted(order) == list(range(rows))
    if rows % ranks == 0:
        loads = torch.tensor(tokens)[order].view(ranks, -1).sum(1)
        assert loads.max() <= 1.01 * loads.min()


def test_the_head_gets_only_the_targets_where_the_host_knows_how_many_they_can_be():
    targets = torch.tensor([NO_TARGET, 3, NO_TARGET, 0])
    assert _rows_with_targets(targets, None).tolist() == [1, 3]
    # The meta device has no values to wait for.
    assert _rows_with_targets(targets.to("meta"), 3).shape == (3,)
    assert _rows_with_targets(targets.to("meta"), None) is None


@pytest.mark.parametrize(("model_type", "dropout"), list(itertools.product(["qwen2", "gpt2"], [0.0, 0.3])))
def test_a_fused_lora_layer_is_pefts(model_type, dropout):
    settings = {"lora_dropout": dropout, "init_lora_weights": False, "fan_in_fan_out": model_type == "gpt2"}
    plain = peft.get_peft_model(decoder(model_type), peft.LoraConfig(target_modules="all-linear", **settings)).train()
    fuse_lora(model := copy.deepcopy(plain), MatmulKernels())
    with torch.profiler.profile() as profile:
        for each in (model, plain):
            torch.manual_seed(0)
            each(**padded_batch()).loss.backward()
    assert any(event.name == "_LoraBackward" for event in profile.events())
    assert_same_gradients(model, plain)


def test_a_hook_inside_a_fused_lora_layer_is_not_bypassed():
    model, calls = peft.get_peft_model(decoder("llama"), peft.LoraConfig(target_modules=["q_proj"])), []
    fuse_lora(model, MatmulKernels())
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    layer.lora_B["default"].register_forward_hook(lambda *_: calls.append(1))
    model(**padded_batch())
    assert calls


@slow
@pytest.mark.sample("parallel=dp2 *", "parallel=pp2 *")
@pytest.mark.parametrize(
    "overrides",
    [
        "parallel=dp2 adapter=lora task.accumulate=2 task.batch_size=7",
        "parallel=pp2 adapter=lora parallel.microbatches=2",
        "parallel=fsdp2 adapter=lora task.activation_checkpointing=true task.batch_size=3",
        "parallel=dp2_pp2 adapter=lora",
        "parallel=tp2 parallel.chunked_loss=false",
    ],
)
def test_the_losses_are_the_padded_runs(tune, tmp_path, overrides):
    overrides += f" task.steps=5 task.dropout=false data.eval_path={tmp_path}/chat.jsonl task.samples=0"
    joined = passed(tune(f"{overrides} task.padding_free=true"))
    padded = tune(f"{overrides} task.padding_free=false verify=false")
    for name in ("losses", "eval_losses"):
        assert joined.output[name] == pytest.approx(padded.output[name], rel=1e-5)
    assert joined.coverage.replayed_modules >= 20


@slow
@pytest.mark.sample("qwen3")
@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "gemma3n_text", "opt", "gpt2"])
def test_modules_whose_outputs_have_other_shapes_raise_no_false_alarm(tiny, model_type):
    passed(tiny(f"@{model_type} task=finetune task.steps=2 task.padding_free=true task.accumulate=3"))


FAULTS = [
    "rows_see_each_other",
    "positions_stretched",
    "target_dropped",
    "row_taken_twice",
    "ranks_weighted_by_rows",
    "adapter_unscaled",
]


@slow
@pytest.mark.sample("float32-1-rows_see*", "bfloat16-5-target*", "bfloat16-5-ranks*")
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("dtype", "step"), [("float32", 1), ("bfloat16", 5)])
def test_a_fault_in_the_joined_rows_fails(tune, monkeypatch, dtype, step, fault):
    monkeypatch.setenv("FAULT_STEP", str(step))
    result = tune(f"parallel=dp2 adapter=lora task.steps=5 data.shuffle=false dtype={dtype} {PLANTED}.{fault}")
    assert failed_checks(result).keys() & {"logits", "gradients"}
    assert [each.passed for each in result.verifications] == [True] * (step > 1) + [False]


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        ("@mixtral", "an MoE router"),
        ("@lfm2 model.config.layer_types=[conv,full_attention] model.config.num_hidden_layers=2", "does not keep"),
        ("@llama parallel.context=2", "divides the sequence"),
    ],
)
def test_rows_keep_their_padding_where_nothing_is_proved(tiny, overrides, why):
    overrides += " task=finetune task.steps=2 dry_run=true"
    assert any(note.startswith("The rows keep their padding") and why in note for note in tiny(overrides).notes)
    refused = tiny(f"{overrides} task.padding_free=true")
    assert refused.verdict == "unsupported" and why in refused.reason


@slow
@pytest.mark.sample("compile=aot_eager *")
@pytest.mark.parametrize("overrides", ["compile=aot_eager parallel=fsdp2", "compile=inductor parallel=dp2"])
def test_a_compiled_run_has_the_eager_ones_losses_and_compiles_once(tune, tmp_path, overrides):
    run = f"adapter=lora task.dropout=false data.eval_path={tmp_path}/chat.jsonl"
    result = passed(tune(f"{run} task.steps=7 {overrides}"))
    assert check(result, "compiled").passed
    assert not any("ran eagerly" in note for note in result.notes)
    assert result.output["losses"] == pytest.approx(tune(f"{run} task.steps=7 verify=false").output["losses"], rel=1e-4)


@slow
def test_a_compiled_run_that_runs_no_graph_fails(tune):
    result = tune("task.steps=1 task.dropout=false compile=aot_eager patch=tests.planted.compiling.dynamo_disabled")
    assert "compiled" in failed_checks(result)


@pytest.mark.parametrize(("overrides", "fix"), [("", "task.dropout=false"), ("compile.whole=true", "each block")])
def test_what_cannot_be_compiled_is_refused(tune, overrides, fix):
    try:
        reason = tune(f"compile=inductor {overrides}").reason
    except ConfigError as error:
        reason = str(error)
    assert fix in reason
