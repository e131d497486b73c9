"""`model.verify` in a user's own script."""

from unittest import mock

import peft
import pytest
import torch
from transformers.activations import NewGELUActivation
from transformers.models.llama import modeling_llama as llama

import parallelx
from parallelx.errors import NotPassed
from parallelx.parallel.comm import serialize
from parallelx.utils.trees import tensors
from parallelx.verdict.reference.model import ReferenceModel
from parallelx.verdict.reference.streaming import Streamer
from tests.helpers import check
from tests.parallelize import losses
from tests.parallelize.scripts import EACH_AXIS, collate, on_ranks, refused, rows, small, split

pytestmark = pytest.mark.slow


@on_ranks(*EACH_AXIS)
def test_a_right_split_passes_and_is_left_as_it_was(layout):
    batch = collate([rows(3, 10), rows(1, 6, seed=2)])
    model = split(small(attention_dropout=0.1).train(), layout)
    model.step(batch, losses.label_smoothing)

    def state():
        tensors = [each.clone() for pairs in (model.whole_parameters(), model.whole_gradients()) for _, each in pairs]
        return [*tensors, torch.get_rng_state(), torch.tensor(model.streams.calls)]

    before = state()
    result = model.verify(batch, loss_fn=losses.dpo).raise_unless_passed()
    assert result.coverage.replayed_modules > 10
    assert [check.name for check in result.checks] == ["logits", "gradients", "gradient norm", "loss", "replicas"]
    assert all(one.equal(other) for one, other in zip(before, state(), strict=True))
    assert model.module.training and model.module.model.layers[0].self_attn.attention_dropout == 0.1


@on_ranks("dp2")
def test_local_batches_in_mixed_precision_with_todays_weights(layout):
    model = split(small(), layout, batches="local")
    own = rows(*[(3, 10), (1, 6)][model.data_rank], seed=model.data_rank)
    model.module.lm_head.requires_grad_(False)
    model.step(own)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.verify(own, losses.label_smoothing, accumulate=2, autocast=torch.bfloat16).raise_unless_passed()


@on_ranks("pp2")
def test_a_router_loss_over_the_whole_batch_passes(layout):
    model = split(small("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), layout)
    assert check(model.verify(rows(4, 10)).raise_unless_passed(), "routing").passed


@on_ranks("tp2")
def test_a_fault_fails_on_every_rank_at_its_module(layout):
    model = split(small(), layout)
    hook = model.module.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output * 1.001)
    with pytest.raises(NotPassed, match=r"at model.layers.1.mlp: .* 1.001 times"):
        model.verify(rows(2, 8)).raise_unless_passed()
    hook.remove()
    model.module.model.norm.weight.register_hook(lambda gradient: gradient * 2)
    assert "multiplied by the number of ranks" in model.verify(rows(2, 8)).reason


@on_ranks("dp2")
def test_a_loss_that_is_no_sum_but_is_given_as_one_fails(layout):
    def mean_of_each_piece(output, batch):
        return output.logits.mean(0).square().sum(), 1

    result = split(small(), layout).verify(rows(4, 8), mean_of_each_piece)
    assert {check.name for check in result.checks if not check.passed} >= {"gradients", "loss"}


@on_ranks("dp2")
def test_a_model_whose_copy_would_run_the_split_layers_is_refused(layout):
    model = small()
    forward = model.model.norm.forward
    model.model.norm.forward = lambda hidden: forward(hidden)
    with refused("holds one of its layers"):
        parallelx.parallelize(model, layout, rows(2, 8)).verify(rows(2, 8))


class Damped(torch.nn.Module):
    """Has a rate that is named like dropout's, but is no noise."""

    def __init__(self):
        super().__init__()
        self.drop_rate = 0.25

    def forward(self, input):
        return input * (1 - self.drop_rate)


@on_ranks("tp2")
def test_a_rate_that_shapes_the_model_stays_on(layout):
    plain = small()
    plain.model.norm = torch.nn.Sequential(plain.model.norm, Damped())
    model, rates = split(plain, layout), set()
    model.module.model.norm[1].register_forward_pre_hook(lambda module, _: rates.add(module.drop_rate))
    model.verify(rows()).raise_unless_passed()
    assert rates == {0.25}


@on_ranks("dp2")
def test_local_batches_of_unequal_length_are_not_padded_for_the_reference_alone(layout):
    rank = torch.distributed.get_rank()
    own = rows(2 + rank, 8 + 3 * rank, seed=rank)
    own["attention_mask"] = torch.ones_like(own["input_ids"])
    own["attention_mask"][0, :2], own["labels"][0, :3] = 0, -100
    model = split(small("gpt2").eval(), layout, own, batches="local")

    def over_all_positions(output, _):
        return output.logits.logsumexp(-1).sum(), output.logits.shape[:2].numel()

    for loss_fn in (None, over_all_positions):
        model.verify(own, loss_fn).raise_unless_passed()


@on_ranks("dp2")
def test_a_loss_whose_terms_cancel_passes(layout):
    def policy_gradient(output, batch):
        scores = output.logits.log_softmax(-1)[..., 5].sum(1)
        rewards = batch["input_ids"][:, 0].sin()
        return -((scores - scores.detach()).exp() * (rewards - rewards.mean()) / rewards.std()).mean()

    model = split(small(), layout)
    for seed in range(8):
        model.verify(rows(seed=seed), policy_gradient).raise_unless_passed()


@on_ranks("tp2")
def test_the_reference_runs_the_adapters_that_are_on_today(layout):
    plain = peft.get_peft_model(small(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    plain.add_adapter("other", peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    model = split(plain, layout)
    model.set_adapter("other")
    model.get_base_model().model.layers[0].self_attn.q_proj.set_scale("other", 0.5)
    model.verify(rows()).raise_unless_passed()


def with_lora():
    return peft.get_peft_model(small(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


def divergence_from(logits_of):
    def loss_fn(output, batch):
        with torch.no_grad():
            target = logits_of(batch["input_ids"]).log_softmax(-1)
        own = output.logits.log_softmax(-1)
        return (own.exp() * (own - target)).sum(), own.shape[:2].numel()

    return loss_fn


@on_ranks("tp2", "pp2", "fsdp2")
def test_a_loss_may_call_the_model_with_its_adapter_off(layout):
    model = split(with_lora(), layout)

    def without_adapter(caller):
        def logits_of(ids):
            with caller.disable_adapter():
                return caller(input_ids=ids).logits

        return divergence_from(logits_of)

    model.verify(rows(), without_adapter(model)).raise_unless_passed()
    if layout != "pp2":
        model.verify(rows(), without_adapter(model.module)).raise_unless_passed()
    layer = model.get_base_model().model.layers[1]
    adapter = layer.self_attn.q_proj
    layer.mlp.register_forward_hook(lambda _, __, output: output * 1.05 if adapter.disable_adapters else None)
    result = model.verify(rows(), without_adapter(model))
    assert result.verdict == "fail" and check(result, "logits").passed and not check(result, "loss").passed


@on_ranks("tp2", "dp2")
def test_a_loss_may_call_a_teacher_whether_split_or_not(layout):
    model, plain = split(small(), layout), small(initializer_range=0.1).eval().requires_grad_(False)
    teacher = split(plain, layout)
    for caller in (plain, teacher, teacher.module):
        model.verify(rows(), divergence_from(lambda ids, call=caller: call(input_ids=ids).logits)).raise_unless_passed()
    teacher.module.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * 1.05)
    assert model.verify(rows(), divergence_from(lambda ids: teacher(input_ids=ids).logits)).verdict == "fail"


@on_ranks("tp2")
def test_a_loss_may_read_what_a_hook_has_kept(layout):
    model, kept = split(small(), layout), {}
    model.module.model.layers[0].register_forward_hook(lambda _, __, output: kept.update(hidden=output.detach()))
    model.verify(rows(), lambda output, _: output.loss * kept["hidden"].std()).raise_unless_passed()


@on_ranks("single")
def test_on_one_rank_a_loss_may_read_weights_and_call_the_model_with_gradients(layout):
    model = split(small(), layout)
    weights = list(model.parameters())

    def loss_fn(output, batch):
        backwards = model(input_ids=batch["input_ids"].flip(1)).logits
        return (output.logits - backwards).square().mean() + sum(each.square().sum() for each in weights)

    model.verify(rows(), loss_fn).raise_unless_passed()
    assert all(each.grad is None for each in weights)


@on_ranks("dp2")
def test_a_random_loss_is_undecided(layout):
    result = split(small(), layout).verify(rows(), lambda output, _: output.loss * torch.rand(()))
    assert result.verdict in ("pass", "unsupported"), result.reason


@on_ranks("dp2")
def test_a_layer_that_edits_its_inputs_fails_and_leaves_the_users_batch(layout):
    model, batch = split(small(), layout), rows()
    model.module.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: inputs[0].clamp_(max=20))
    assert check(model.verify(batch), "logits").where == "model.embed_tokens"
    assert batch["input_ids"].equal(rows()["input_ids"])


@on_ranks("tp2")
def test_code_that_is_patched_after_the_split_fails_and_stays_patched(layout):
    model = split(small(), layout)
    mlp, rotate = llama.LlamaMLP.forward, llama.apply_rotary_pos_emb
    with mock.patch.object(llama.LlamaMLP, "forward", lambda self, hidden: mlp(self, hidden) * 1.01):
        assert check(model.verify(rows()), "logits").where == "model.layers.0.mlp"
        assert llama.LlamaMLP.forward is not mlp
    with mock.patch.object(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: rotate(q, k, cos, -sin)):
        assert model.verify(rows()).verdict == "fail"
    with mock.patch.object(torch.nn.functional, "silu", lambda hidden, inplace=False: hidden * hidden.sigmoid()):
        model.verify(rows()).raise_unless_passed()


@on_ranks("tp2")
def test_a_reference_without_room_is_streamed_and_one_that_overflows_is_narrowed(layout):
    batch = collate([rows(3, 10), rows(1, 6, seed=2)])
    batch = {name: value.flip(1) for name, value in batch.items()}
    model = split(small("bloom"), layout, batch)
    with (
        mock.patch("parallelx.verdict.reference.size.free_bytes", return_value=0),
        mock.patch.object(Streamer, "_drop", autospec=True, side_effect=Streamer._drop) as dropped,
    ):
        result = model.verify(batch).raise_unless_passed()
    assert any("estimated in float32" in note for note in result.notes)
    assert dropped.called or torch.distributed.get_rank()


@on_ranks("tp2")
def test_running_out_of_memory_is_retried_and_called_by_its_name(layout):
    model, call = split(small(), layout), ReferenceModel.call

    def call_if_streamed(plain, inputs):
        if not plain._streamer:
            raise torch.OutOfMemoryError
        return call(plain, inputs)

    with mock.patch.object(ReferenceModel, "call", call_if_streamed):
        assert any("ran out of memory" in note for note in model.verify(rows()).raise_unless_passed().notes)
    with mock.patch.object(ReferenceModel, "call", side_effect=torch.OutOfMemoryError):
        result = model.verify(rows())
    assert result.verdict == "error" and "ran out of memory" in result.reason

    def loss_without_room(output, batch):
        if len(output.logits) < 4:
            raise torch.OutOfMemoryError
        return output.logits.sum()

    with pytest.raises(torch.OutOfMemoryError):
        model.step(rows(), loss_without_room, accumulate=2)


@on_ranks("dp2")
def test_no_rank_gathers_all_logits(layout):
    model, sent = split(small(vocab_size=8000), layout), []
    gather = serialize.all_gather

    def measured(group, value, device):
        sent.extend(each.numel() for each in tensors(value))
        return gather(group, value, device)

    with mock.patch.object(serialize, "all_gather", measured):
        assert model.verify(rows(16, 32)).raise_unless_passed().coverage.sampled == {"logits": 1 / 4}
    assert max(sent) == 8 * 32 * 8000 // 4


@on_ranks("tp2")
def test_a_split_relu_that_rounding_flips_is_decided(layout):
    plain, inputs = small("opt", ffn_dim=51, word_embed_proj_dim=32, init_std=0.1, dropout=0.0).double(), []
    layer = plain.model.decoder.layers[1].fc1
    with layer.register_forward_hook(lambda _, __, output: inputs.append(output.detach().flatten(0, -2))):
        plain(**rows())
    layer.bias.data[:16] -= inputs[0][10:26, :16].diagonal()
    model = split(plain.float(), layout)
    assert model.verify(rows()).raise_unless_passed().coverage.smallest_fault["gradients"] < 1e-4
    model.module.model.decoder.layers[0].fc1.weight.register_hook(lambda gradient: gradient * 1.01)
    assert model.verify(rows()).verdict == "fail"


def doubling(kind):
    forward = kind.forward

    def doubled(*args, **kwargs):
        output = forward(*args, **kwargs)
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    return mock.patch.object(kind, "forward", doubled)


@on_ranks(*EACH_AXIS, patched=[llama.LlamaDecoderLayer, llama.LlamaMLP, llama.LlamaAttention, torch.nn.Embedding])
def test_a_class_that_is_patched_after_the_split_runs_as_patched(layout, patched):
    model, batch = split(small(), layout), rows(2, 8)
    with doubling(patched):
        torch.testing.assert_close(model(**batch, gather=True).logits, small()(**batch).logits)
        assert model.verify(batch).verdict == "fail"


@on_ranks("pp2")
def test_our_faster_layers_give_way_to_a_patched_class(layout):
    for kind, patched in (("llama", torch.nn.Linear), ("gpt2", NewGELUActivation)):
        plain, batch = small(kind).eval(), rows(2, 8)
        model = split(plain, layout, fastest_kernels=True)
        with doubling(patched):
            torch.testing.assert_close(model.step(batch), plain(**batch).loss)


@on_ranks("tp2")
def test_a_layer_that_is_split_by_its_inputs_refuses_a_patched_class(layout):
    model = split(small(), layout)
    with doubling(torch.nn.Linear), refused("cannot run a patched forward"):
        model(**rows(2, 8))
