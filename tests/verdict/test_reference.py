"""The reference by itself: its code, its dtypes, and whether it is random."""

import contextlib
from unittest import mock

import pytest
import torch
import transformers
from transformers.integrations import sdpa_attention
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

from parallelx.errors import NoReference, UserError
from parallelx.verdict.compare.tolerance import Tolerance
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Mode, ReferenceModel
from parallelx.verdict.reference.reference import Reference
from parallelx.verdict.reference.routing import Follower, check_routing, intercepting_choices, routing_modules
from parallelx.verdict.reference.row_parts import RowParts
from parallelx.verdict.reference.snapshot import CodeSnapshot
from tests.parallelize.scripts import rows, small


def scale(hidden):
    return hidden * 0.5


class Scaling(torch.nn.Module):
    def forward(self, hidden):
        return scale(hidden)


def doubled(function):
    def wrong(*args, **kwargs):
        output = function(*args, **kwargs)
        return (output[0] * 2, *output[1:]) if isinstance(output, tuple) else output * 2

    return wrong


def doubling(holder, name):
    return lambda: mock.patch.object(holder, name, doubled(getattr(holder, name)))


@contextlib.contextmanager
def attention_entry():
    ALL_ATTENTION_FUNCTIONS["sdpa"] = doubled(ALL_ATTENTION_FUNCTIONS["sdpa"])
    yield
    del ALL_ATTENTION_FUNCTIONS["sdpa"]


@contextlib.contextmanager
def registered_attention():
    right = ALL_ATTENTION_FUNCTIONS["sdpa"]
    transformers.AttentionInterface.register("sdpa", doubled(right))
    yield
    transformers.AttentionInterface.register("sdpa", right)


@contextlib.contextmanager
def swapped_code():
    right, scale.__code__ = scale.__code__, (lambda hidden: hidden).__code__
    yield
    scale.__code__ = right


PATCHES = {
    "forward": doubling(llama.LlamaMLP, "forward"),
    "inherited method": doubling(llama.LlamaRMSNorm, "__call__"),
    "torch's layer": doubling(torch.nn.Linear, "forward"),
    "function": doubling(llama, "apply_rotary_pos_emb"),
    "function of a function": doubling(llama, "rotate_half"),
    "function of an entry": doubling(sdpa_attention, "repeat_kv"),
    "loss": doubling(loss_utils, "fixed_cross_entropy"),
    "functional": doubling(torch.nn.functional, "scaled_dot_product_attention"),
    "torch": doubling(torch, "rsqrt"),
    "tensor method": doubling(torch.Tensor, "cos"),
    "user's function": lambda: mock.patch.dict(globals(), scale=doubled(scale)),
    "code": swapped_code,
    "entry": attention_entry,
    "registered entry": registered_attention,
    "global hook": lambda: torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: output * 2 if isinstance(module, Scaling) else None
    ),
}


def test_a_snapshot_takes_every_kind_of_patch_out_and_puts_it_back():
    model, batch, snapshot = small().eval(), rows(), CodeSnapshot()
    model.model.norm = torch.nn.Sequential(model.model.norm, Scaling())
    # With padding, the attention repeats its keys.
    batch["attention_mask"] = (torch.arange(10) < 8).long().expand(4, 10)
    snapshot.add(model)
    right = model(**batch).loss
    for name, patch in PATCHES.items():
        with patch():
            wrong = model(**batch).loss
            with snapshot.restored():
                assert model(**batch).loss == right != wrong, name
            assert model(**batch).loss == wrong, name
        assert model(**batch).loss == right, name


def reference_of(make, folder, dtype=torch.float32):
    budget = ReferenceBudget("cpu", "float64" if dtype.itemsize > 2 else "float32")

    def build(precision):
        own = precision.dtype_for(dtype)
        return ReferenceModel(make().to(own), None, own, precision, budget, folder)

    return Reference(build, dtype, dtype, budget, folder)


def test_work_is_done_again_in_the_ranks_dtype_only_if_that_helps(tmp_path):
    def raising(error, *dtypes):
        def work(reference):
            if (dtype := reference.model(True).model.dtype) in dtypes:
                raise error
            return dtype

        return work

    reference = reference_of(small, tmp_path)
    with pytest.raises(UserError):
        reference.run(raising(UserError(), torch.float64))
    with pytest.raises(NoReference):
        reference.run(raising(NoReference(), torch.float64, torch.float32))
    assert reference.run(raising(None)) == torch.float64 and not reference.notes
    assert reference.run(raising(NoReference(), torch.float64)) == torch.float32
    assert "estimated in float32" in reference.notes[0]
    truth, noisy = (reference.model(is_truth).call(rows()).logits for is_truth in (True, False))
    assert 0 < (truth - noisy).norm() / truth.norm() < 1e-5


def tied_phimoe(gap=0.0):
    """Two of its experts have the same score for every token."""
    model = small("phimoe", num_local_experts=3, router_jitter_noise=0.0, input_jitter_noise=0.0).train()
    for layer in model.model.layers:
        weight = layer.mlp.router.weight.data
        weight[1] = weight[0] * (1 + gap)
    return model


def test_a_model_is_random_if_its_draws_change_its_outputs(tmp_path):
    def is_random(make):
        return reference_of(make, tmp_path).is_random(rows(), Mode(training=True))

    assert is_random(tied_phimoe)
    # It draws for its layer drop, at any rate.
    assert not is_random(lambda: small("opt", ffn_dim=16, word_embed_proj_dim=32))
    assert not is_random(small)


def test_the_reference_follows_a_tie_that_rounding_made():
    actual, choices = tied_phimoe(), {}
    names = routing_modules(actual)
    with intercepting_choices(actual, names, lambda name, _, chosen: choices.setdefault(name, []).append(chosen)):
        loss = actual(**rows()).loss
    loss.backward()

    def replay(gap):
        plain, follower = tied_phimoe(gap), Follower()
        with follower.following(plain, [(slice(0, 4), choices)], 4, RowParts()):
            plain(**rows()).loss.backward()
        return plain, follower

    (plain, truth), (_, noisy) = replay(2e-7), replay(0.0)
    for one, other in zip(actual.parameters(), plain.parameters(), strict=True):
        assert (one.grad - other.grad).norm() < 1e-4 * other.grad.norm()
    assert check_routing(truth, noisy, Tolerance.of(torch.float32)).passed
    far, also_far = replay(0.01)[1], replay(0.01)[1]
    assert not check_routing(far, also_far, Tolerance.of(torch.float32)).passed
