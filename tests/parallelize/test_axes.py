"""The context, sequence and expert axes in a user's script, beside a plain copy of the model."""

import copy

import pytest
import torch
import transformers
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils._python_dispatch import TorchDispatchMode

from parallelx.utils.lazy import LazyTensor
from tests.parallelize.scripts import assert_same, assert_same_step, on_ranks, refused, rows, small, split
from tests.planted.axes import drop_the_mask

MIXTURE = {"num_local_experts": 5, "num_experts_per_tok": 2}
DIVIDED = ("cp2", "tp2_sp")


def masked_batches():
    """With windows, padding and documents that lie across every cut."""
    batch = rows(3, 23)
    mask = torch.ones_like(batch["input_ids"])
    mask[1, :8] = mask[2, 15:] = 0
    # No position that is padding predicts a label.
    labels = batch["labels"].masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    packed = torch.cat([torch.arange(9), torch.arange(14)]).expand(3, -1)
    return [
        batch,
        batch | {"attention_mask": mask, "labels": labels},
        batch | {"position_ids": packed, "use_cache": False},
    ]


def saved_bytes(model, batch):
    weights, saved = {each.untyped_storage().data_ptr() for each in model.parameters()}, {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.step(batch) if hasattr(model, "step") else model(**batch, use_cache=False)
    return sum(size for address, size in saved.items() if address not in weights)


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for each in result if isinstance(result, tuple) else [result]:
            # A view may be of the memory that the ranks share.
            if type(each) is torch.Tensor and not (each.is_meta or func.is_view or func._schema.is_mutable):
                self.nbytes = max(self.nbytes, (each._values() if each.is_sparse else each).untyped_storage().nbytes())
        return result


@pytest.mark.sample("cp2-")
@on_ranks("cp2", "cp3")
def test_the_models_own_mask_holds(layout):
    """Two key heads are exchanged between two ranks. With three ranks, or one head, keys are passed."""
    for kind, settings in [
        ("llama", {}),
        ("mistral", {"sliding_window": 7, "num_key_value_heads": 1}),
        ("gemma2", {"sliding_window": 7, "head_dim": 8, "attn_implementation": "eager"}),
        ("gpt_oss", {"sliding_window": 7, "head_dim": 8, **MIXTURE}),
        ("bloom", {}),
    ]:
        plain = small(kind, **settings)
        model = split(plain, layout)
        for batch in masked_batches()[: 2 if kind == "bloom" else 3]:
            assert_same_step(model, plain, batch)


class ByLength(torch.nn.Module):
    def __init__(self, inner, factor):
        super().__init__()
        self.inner, self.factor = inner, factor

    def forward(self, states):
        return self.inner(states) * self.factor(states)


@on_ranks("cp2")
def test_a_branch_on_a_length_that_the_planner_never_reaches(layout):
    plain = small(num_hidden_layers=3)
    factors = (
        lambda states: 2 if states.shape[1] > 64 else 1,
        lambda states: max(states.size(1) + 1, 64) / 64,
        lambda states: 1 + states.size()[-2] // 64,
    )
    for layer, factor in zip(plain.model.layers, factors, strict=True):
        layer.mlp = ByLength(layer.mlp, factor)
    assert_same_step(split(plain, layout), plain, rows(2, 100))


@on_ranks(*DIVIDED)
def test_every_token_counts_once_at_any_length(layout):
    plain = small("gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = split(plain, layout)
    for length in (2, 3, 4, 5, 6, 7, 13):
        assert_same_step(model, plain, rows(2, length))


@on_ranks("cp2")
def test_recurrent_and_convolution_layers_keep_their_state(layout):
    for kind, settings in [("mamba", {"state_size": 4}), ("lfm2", {"layer_types": ["conv", "full_attention"]})]:
        plain = small(kind, **settings)
        assert_same_step(split(plain, layout), plain, rows(2, 21))


@on_ranks("cp2")
def test_what_shows_only_on_long_sequences_is_found_on_short_ones(layout):
    """An expert's capacity, which the planner's few tokens do not reach."""
    sizes = {"d_ff": 48, "d_kv": 8, "num_experts": 2, "expert_capacity": 14, "decoder_start_token_id": 0}
    settings = {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, **sizes}
    plain = small("switch_transformers", transformers.AutoModelForSeq2SeqLM, **settings).eval()
    assert_same_step(split(plain, layout), plain, rows(2, 60))


@on_ranks("cp2")
def test_cross_attention_at_any_two_lengths(layout):
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    plain = small("bart", transformers.AutoModelForSeq2SeqLM, dropout=0, **sizes)
    model = split(plain, layout)
    for source, target in [(10, 10), (5, 10), (10, 5), (3, 12)]:
        assert_same_step(model, plain, {"input_ids": rows(2, source)["input_ids"], "labels": rows(2, target)["labels"]})


@pytest.mark.sample("cp2-")
@on_ranks("cp2", "cp3", "cp2_tp2_sp")
def test_attention_outside_the_interface_keeps_its_queries_divided(layout):
    sizes = {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0, "dropout_rate": 0}
    for plain in [
        small("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=5),
        small("t5", transformers.AutoModelForSeq2SeqLM, **sizes),
        small("llama4_text", head_dim=8, no_rope_layers=[1, 0], floor_scale=30, moe_layers=[], attn_scale=1.0),
    ]:
        model = split(plain, layout, activation_checkpointing=True)
        assert all(kind.is_wholly_divided for kind in model.plan.context.kinds)
        for batch in [*masked_batches()[:2], rows(2, 70)]:
            assert_same_step(model, plain, batch)
    plain, batch = small("bloom"), rows(1, 256)
    assert saved_bytes(split(plain, layout), batch) < 0.6 * saved_bytes(plain, batch)


@on_ranks("cp2")
def test_no_rank_holds_a_length_by_length_tensor(layout):
    for heads in (1, 2):
        plain, batch = small(num_key_value_heads=heads), rows(1, 1500)
        model = split(plain, layout)
        with LargestTensor() as largest:
            model.step(batch)
        assert largest.nbytes < (1500 // 4) ** 2 * 4
        assert_same_step(model, plain, batch)


@on_ranks("cp2")
def test_a_context_rank_keeps_about_half_the_activations(layout):
    plain, batch = small(), rows(2, 256)
    assert saved_bytes(split(plain, layout), batch) < 0.55 * saved_bytes(plain, batch)


@on_ranks("tp2_sp")
def test_sequence_parallelism_keeps_less_than_the_tensor_axis(layout):
    plain, batch = small(), rows(2, 256)
    assert saved_bytes(split(plain, layout), batch) < 0.85 * saved_bytes(split(plain, "tp2"), batch)


@pytest.mark.sample("tp2_sp-", "ep2-", "cp2_zero3_ep2-")
@on_ranks(*DIVIDED, "ep2", "cp2_ep2", "cp2_zero3_ep2", "ep2_tp2_sp")
def test_routers_and_experts_get_one_devices_gradients(layout):
    plain = small(
        "qwen2_moe",
        num_experts=5,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
        router_aux_loss_coef=1.0,
    )
    model = split(plain, layout, activation_checkpointing=True)
    for batch in masked_batches()[:2]:
        assert_same_step(model, plain, batch | {"output_router_logits": True})
    assert_same_step(model, plain, rows(3, 9), accumulate=2)
    assert_same(model.clip_grad_norm_(1.0), torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0))


@on_ranks("ep2", "fsdp2_ep2")
def test_a_rank_whose_experts_get_no_token_makes_the_same_update(layout):
    plain = small("mixtral", num_local_experts=8, num_experts_per_tok=1)
    # With all tokens alike, the gradients of queries and keys are zero in theory, and only rounding would be compared.
    for layer in plain.model.layers:
        layer.self_attn.q_proj.requires_grad_(False)
        layer.self_attn.k_proj.requires_grad_(False)
    model, batch = split(plain, layout), {"input_ids": torch.full((2, 4), 5), "labels": torch.full((2, 4), 6)}
    assert_same_step(model, plain, batch)
    assert all(sorted(counts) == [0] * 7 + [8] for counts in model.expert_load().values())
    for each in (model, plain):
        torch.optim.SGD(each.parameters(), lr=0.1, weight_decay=0.5).step()
    for name, weight in model.whole_parameters():
        assert_same(weight, plain.get_parameter(name), name)


@on_ranks(*DIVIDED, "ep2")
def test_outputs_are_whole_and_plain(layout):
    plain, batch = small("mixtral", **MIXTURE).eval(), rows(2, 11)
    model, wanted = (
        split(plain, layout),
        {"output_hidden_states": True, "output_router_logits": True, "use_cache": False},
    )
    output, expected = model(**batch, **wanted, gather=True), plain(**batch, **wanted)
    for name in ("hidden_states", "router_logits"):
        for ours, theirs in zip([output.logits, *output[name]], [expected.logits, *expected[name]], strict=True):
            assert not isinstance(ours, LazyTensor)
            assert_same(ours, theirs, name)
    assert_same(*(each.generate(batch["input_ids"], max_new_tokens=3) for each in (model, plain)))
    model.verify(batch).raise_unless_passed()


@on_ranks(*DIVIDED)
def test_ranks_drop_different_values_and_draw_them_again_in_the_backward(layout):
    plain, gradients = small("gpt2", resid_pdrop=0.5, embd_pdrop=0, attn_pdrop=0), []
    for recomputes in (False, True):
        torch.manual_seed(0)
        model = split(plain, layout, activation_checkpointing=recomputes)
        model.step(rows(1, 8))
        gradients.append(dict(model.whole_gradients()))
    for name, gradient in gradients[0].items():
        assert_same(gradients[1][name], gradient, name)
    # With nothing else in a block's output, its zeros are the last mask.
    plain.transformer.wte.weight.data.zero_()
    plain.transformer.wpe.weight.data.zero_()
    plain.transformer.h[0].mlp.c_proj.bias.data.fill_(1)
    dropped = split(plain, layout)(**rows(1, 8), output_hidden_states=True, gather=True).hidden_states[1][0] == 0
    assert len(dropped.unique(dim=0)) == 8


@on_ranks(*DIVIDED)
def test_a_hook_that_picks_a_position_is_right_or_refused(layout):
    def steer(_module, _inputs, output):
        return torch.cat([output[:, :-1], 2 * output[:, -1:]], 1)

    plain = small()
    model = split(plain, layout)
    model.module.model.layers[0].register_forward_hook(steer)
    with refused("A hook of model.layers.0 was changed"):
        model.step(rows())
    model = split(plain, layout)
    model.module.model.layers[0].forward = lambda hidden, **_: hidden.flip(1)
    with refused("The forward of model.layers.0 was changed"):
        model.step(rows())
    plain.model.layers[0].register_forward_hook(steer)
    assert_same_step(split(plain, layout), plain, rows())


@on_ranks("ep2")
def test_a_share_of_the_experts_is_not_taken_for_all(layout):
    model = split(small("mixtral", **MIXTURE), layout)
    model.step(rows())
    for attempt in (model.module.state_dict, lambda: copy.deepcopy(model.module)):
        with refused("one rank's shard of the model"):
            attempt()
    with refused("clip_grad_norm_"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@on_ranks("cp2")
def test_padding_or_documents_lost_across_a_cut_get_fail(layout):
    model, batches = split(small(), layout), masked_batches()[1:]
    assert [model.verify(batch).verdict for batch in batches] == ["pass", "pass"]
    drop_the_mask()
    assert [model.verify(batch).verdict for batch in batches] == ["fail", "fail"]


class HalfGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, values: values * 1)
    backward = staticmethod(lambda _, gradient: gradient / 2)


def with_a_tensor_hook(values):
    if values.requires_grad:
        values.register_hook(lambda gradient: gradient / 10)
    return values


def less_a_constant(values):
    with torch.no_grad():
        constant = values / 2
    return values - constant


@on_ranks(*DIVIDED)
def test_what_a_user_does_to_gradients_holds(layout):
    for change in (HalfGradient.apply, with_a_tensor_hook, less_a_constant):
        for name in ("lm_head", "model.layers.0.mlp", "model.norm"):
            plain = small()
            plain.get_submodule(name).register_forward_hook(lambda _, __, output, change=change: change(output))
            assert_same_step(split(plain, layout), plain, rows())


class WithFeatureLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **inputs):
        features = []
        with self.model.layers[0].register_forward_hook(lambda _, __, output: features.append(output)):
            output = super().forward(input_ids, labels=labels, **inputs)
        if labels is not None:
            output["loss"] = output.loss + features[0][:, -1].square().mean()
        return output


@on_ranks(*DIVIDED)
def test_hooks_get_all_positions_and_the_logits(layout):
    torch.manual_seed(0)
    plain = WithFeatureLoss(small().config)
    assert_same_step(split(plain, layout), plain, rows())

    def with_z_loss(_module, _inputs, output):
        if output.loss is not None:
            output["loss"] = output.loss + output.logits.square().mean()

    plain, shapes = small(), set()
    plain.register_forward_hook(with_z_loss)
    plain.model.layers[1].mlp.register_forward_hook(lambda _, __, output: shapes.add(output.shape))
    model = split(plain, layout)
    shapes.clear()
    assert_same_step(model, plain, rows(2, 12))
    assert shapes == {(2, 12, 32)}


@on_ranks("cp2")
def test_batch_norm_has_the_statistics_of_all_positions(layout):
    sizes = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "conv_depthwise_kernel_size": 3, "layerdrop": 0}
    rates = ("hidden_dropout", "activation_dropout", "attention_dropout", "conformer_conv_dropout", "mask_time_prob")
    auto = transformers.AutoModelForAudioClassification
    plain = small("wav2vec2-conformer", auto, **sizes, **dict.fromkeys(rates, 0.0))
    batch = {"input_values": torch.randn(2, 92), "labels": torch.tensor([0, 1])}
    model = split(plain, layout, batch)
    model.step(batch)
    plain(**batch).loss.backward()
    gradients, name = dict(model.whole_gradients()), "wav2vec2_conformer.encoder.layers.0.conv_module.batch_norm"
    assert_same(gradients[f"{name}.weight"], plain.get_submodule(name).weight.grad)
    assert_same(model.module.get_submodule(name).running_var, plain.get_submodule(name).running_var)


@on_ranks("cp2")
def test_stochastic_depth_skips_whole_rows(layout):
    plain = small("dinov2", transformers.AutoModel, image_size=16, patch_size=4, drop_path_rate=0.5)
    batch = {"pixel_values": torch.randn(40, 3, 16, 16)}
    before, after, _ = split(plain, layout, batch)(**batch, output_hidden_states=True, gather=True).hidden_states
    skipped = (before == after).all(-1)
    assert skipped.any()
    assert skipped.any(1).equal(skipped.all(1))


@on_ranks("cp2")
def test_an_encoders_states_are_another_sequence_even_at_the_same_length(layout):
    plain = small("gpt2", add_cross_attention=True, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = split(plain, layout, rows(2, 10) | {"encoder_hidden_states": torch.randn(2, 10, 32)})
    assert_same_step(model, plain, rows(2, 11) | {"encoder_hidden_states": torch.randn(2, 5, 32)})


@on_ranks("ep2", "tp2")
def test_zero_1_may_not_copy_one_ranks_share_over_anothers(layout):
    model = split(small("mixtral", **MIXTURE), layout)
    model.step(rows())
    with refused("other ranks' different ones"):
        ZeroRedundancyOptimizer(list(model.parameters()), torch.optim.SGD, lr=0.1).step()
