"""Calls of the model that `parallelize` returns give what the plain model's do."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers

import parallelx
from parallelx.utils.hooks import WatchingHook
from tests.parallelize.scripts import (
    EACH_AXIS,
    assert_same,
    assert_same_gradients,
    assert_same_step,
    collate,
    may_run_whole,
    on_ranks,
    refused,
    rows,
    runs_whole,
    small,
    split,
)


@pytest.mark.sample("tp2-", "fsdp2-")
@on_ranks()
def test_ranks_that_were_seeded_differently_get_the_first_ones_model(layout):
    plain, batch = small("qwen3", num_key_value_heads=1, head_dim=8), rows(3)
    torch.manual_seed(dist.get_rank())
    model = parallelx.parallelize(type(plain)(plain.config), layout, batch, device="cpu")
    assert (model(**batch) is None) == (layout == "pp2" and dist.get_rank() == 0)
    assert_same_step(model, plain, batch, accumulate=2)
    assert_same(model.clip_grad_norm_(0.1).float(), torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
    assert_same_gradients(model, plain)


@pytest.mark.sample("pp2-", "dp2-")
@on_ranks()
def test_positional_arguments_and_options(layout):
    plain, tokens = small(), rows()["input_ids"]
    model, mask = split(plain, layout), (torch.arange(10) < torch.tensor([[10], [7], [9], [4]])).long()
    assert_same(model(tokens, mask, gather=True).logits, plain(tokens, mask).logits)
    assert_same(model(tokens, return_dict=False, gather=True)[0], plain(tokens).logits)
    for options in (
        {"logits_to_keep": 2},
        {"logits_to_keep": torch.tensor([0, 3, 4, 9])},
        {"position_ids": torch.arange(10)[None] + 3},
        {"output_hidden_states": True},
    ):
        output, expected = model(tokens, **options, gather=True), plain(tokens, **options, use_cache=False)
        torch.testing.assert_close(output.logits, expected.logits)
        torch.testing.assert_close(output.hidden_states, expected.hidden_states)
    assert model.config is model.module.config


@on_ranks("pp2", "fsdp2")
def test_a_base_model_gives_its_hidden_states(layout):
    plain, inputs = small(auto=transformers.AutoModel), {"input_ids": rows()["input_ids"]}
    output = split(plain, layout, inputs)(**inputs, output_hidden_states=True, gather=True)
    torch.testing.assert_close(output.hidden_states, plain(**inputs, output_hidden_states=True).hidden_states)


def packed(lengths):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return collator([{"input_ids": list(range(3, 3 + length))} for length in lengths])


@on_ranks()
def test_a_packed_batch(layout):
    plain, batch = small(use_cache=False), packed([5, 9, 4])
    with contextlib.nullcontext() if layout == "tp2" else runs_whole("cu_seq_lens"):
        assert_same_step(split(plain, layout, batch), plain, batch)
    if "dp" in layout:
        own = packed([[5, 9], [4]][dist.get_rank()])
        assert_same_step(split(plain, layout, own, batches="local"), plain, batch, own=own, accumulate=2)


@pytest.mark.sample("tp2-", "fsdp2-", "dp2_pp2-")
@on_ranks(*EACH_AXIS, "dp2_pp2")
def test_freezing_and_unfreezing(layout):
    plain = small(tie_word_embeddings=True)
    plain.model.requires_grad_(False)
    plain.model.norm.requires_grad_(True)
    model = split(plain, layout)
    for trains in ("model.norm", "", "layers.0", "embed_tokens", ""):
        for each in (plain, model.module):
            for name, parameter in each.named_parameters():
                parameter.requires_grad_(trains in name)
        assert_same_step(model, plain, rows())


@pytest.mark.sample("pp2-True", "dp2-True", "fsdp2-*", "cp2-*", "tp2_sp-True")
@on_ranks("tp2", "pp2", "dp2", "fsdp2", "cp2", "tp2_sp", "fsdp2_tp2", is_reentrant=[True, False])
def test_transformers_own_checkpointing(layout, is_reentrant):
    plain, calls = small(), []
    plain.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    model = split(plain, layout)
    for layer in model.module.model.layers:
        layer.input_layernorm.register_forward_hook(
            WatchingHook(lambda *_: calls.append(torch._C._current_graph_task_id()))
        )
    for seed in (1, 2):
        assert_same_step(model, plain, rows(seed=seed))
    assert max(calls) >= 0, "no block ran again in a backward"


@pytest.mark.sample("tp2-", "pp2-")
@on_ranks()
def test_a_layers_own_forward_is_kept(layout):
    def build():
        model = small()
        layers = model.model.layers
        for layer in (layers[0].mlp.up_proj, layers[1].self_attn.o_proj, layers[1].mlp, model.lm_head):
            layer.forward = lambda input, forward=layer.forward: forward(input).tanh()
        torch.nn.utils.parametrizations.weight_norm(layers[0].self_attn.q_proj)
        return model

    assert_same_step(parallelx.parallelize(build(), layout, rows(), device="cpu"), build(), rows(), accumulate=2)


@on_ranks("tp2", "pp2", "dp2")
def test_a_decoding_loop_of_ones_own(layout):
    plain, tokens = small().eval(), rows()["input_ids"]
    model = split(plain, layout)
    with torch.no_grad(), may_run_whole():
        cache = model(input_ids=tokens[:, :9], use_cache=True, gather=True).past_key_values
        logits = model(input_ids=tokens[:, 9:], past_key_values=cache, use_cache=True, gather=True).logits
    assert_same(logits, plain(tokens).logits[:, 9:])
    if layout != "tp2":
        cache = model(input_ids=tokens[:, :9], gather=True).past_key_values
        with refused("use_cache=True"):
            model(input_ids=tokens[:, 9:], past_key_values=cache)


@pytest.mark.sample("tp2-", "pp2-", "fsdp2-")
@on_ranks()
def test_every_way_of_generating(layout):
    plain, tokens = small(eos_token_id=[2, 5, 11, 17, 23, 31]).eval(), rows(3)["input_ids"]
    model, scored = split(plain, layout), {"return_dict_in_generate": True, "output_scores": True}

    def assert_same_text(**options):
        found = []
        for each, seed in ((plain, 0), (model, dist.get_rank())):
            torch.manual_seed(seed)
            output = each.generate(tokens, max_new_tokens=8, **options)
            fields = ("sequences", "scores", "sequences_scores")
            found.append([torch.rand(()), *(map(output.get, fields) if isinstance(output, dict) else [output])])
        torch.testing.assert_close(*(each[0 if options.get("do_sample") else 1 :] for each in found))

    assert_same_text(do_sample=True, num_return_sequences=2)
    assert_same_text(num_beams=2, num_return_sequences=2)
    assert_same_text(eos_token_id=[7, 8, 9], bad_words_ids=[[4], [5], [6]], **scored)
    assert_same_text(generation_config=transformers.GenerationConfig(do_sample=True), **scored)
    with may_run_whole():
        assert_same_text(prefix_allowed_tokens_fn=lambda row, _: [10 + row, 40 + row])
        assert_same_text(num_beams=2, **scored)
        assert_same_text(num_beams=2, do_sample=True)
        assert_same_text(guidance_scale=2.0, negative_prompt_ids=tokens.flip(0)[:, :3])
    if layout != "dp2":
        with refused("max_time"):
            model.generate(tokens, max_time=1.0)


@on_ranks("dp2", "fsdp2")
def test_generating_from_local_prompts(layout):
    plain, prompts = small().eval(), [rows(2, 6)["input_ids"], rows(1, 4, seed=2)["input_ids"]]
    model = split(plain, layout, batches="local")
    own = prompts[model.data_rank]
    assert_same(model.generate(own, max_new_tokens=4), plain.generate(own, max_new_tokens=4))
    assert_same(model.generate(own, max_length=8), plain.generate(own, max_length=8))
    whole = {name: value.flip(1) for name, value in collate([{"input_ids": each.flip(1)} for each in prompts]).items()}
    assert_same(model.generate(own, max_new_tokens=4, gather=True), plain.generate(**whole, max_new_tokens=4))
    # The same prompt on two ranks must not draw the same sample.
    torch.manual_seed(0)
    expected = plain.generate(prompts[1].repeat(2, 1), max_new_tokens=4, do_sample=True)
    torch.manual_seed(0)
    assert_same(model.generate(prompts[1], max_new_tokens=4, do_sample=True)[0], expected[model.data_rank])


@on_ranks("tp2", "pp2")
def test_dropout_leaves_the_callers_generator_alone_and_replicas_equal(layout):
    model = split(small("gpt2"), layout)
    torch.manual_seed(dist.get_rank())
    before = torch.get_rng_state()
    model.step(rows())
    assert torch.get_rng_state().equal(before)
    for loss in (model.step(rows()), *[model.module(**rows()).loss for _ in range(layout == "tp2")]):
        assert len(set(model.mesh.world.gather_objects(loss.item()))) == 1


@on_ranks("dp2")
def test_a_model_that_every_rank_holds_whole_can_be_resized(layout):
    plain = small()
    model = split(plain, layout)
    assert_same_step(model, plain, rows())
    for each, seed in ((plain, 0), (model, dist.get_rank())):
        torch.manual_seed(seed)
        each.resize_token_embeddings(70, mean_resizing=False)
    assert_same_step(model, plain, rows())


@pytest.mark.sample("fsdp2_pp2-")
@on_ranks("fsdp2_pp2", "dp2_pp2")
def test_accumulating_over_parts_of_unequal_size_keeps_the_first_parts_gradients(layout):
    plain = small()
    assert_same_step(split(plain, layout), plain, rows(40), accumulate=2)


@on_ranks()
def test_a_model_that_is_dropped_after_a_step_is_freed(layout):
    model = split(small(), layout)
    model.step(rows())
    held = [weakref.ref(each) for each in (model.module, *model.module.parameters())]
    del model
    gc.collect()
    assert not any(each() is not None for each in held)


@on_ranks("pp2")
def test_an_object_in_the_batch_may_be_new_on_one_stage_alone(layout):
    """As happens when only one rank's allocator reuses an address."""
    plain, notes = small(), [object(), object()]
    model = split(plain, layout)
    with may_run_whole():
        for note in (notes[0], notes[dist.get_rank()]):
            assert_same_step(model, plain, rows() | {"note": note})


@on_ranks("tp2", "dp2")
def test_an_embedding_that_scales_gradients_by_frequency(layout):
    plain, batch = small(pad_token_id=None), rows(8, 30)
    plain.model.embed_tokens.scale_grad_by_freq = True
    batch["input_ids"][:, 0] = 0
    with runs_whole("how often") if layout == "dp2" else contextlib.nullcontext():
        assert_same_step(split(plain, layout), plain, batch)
