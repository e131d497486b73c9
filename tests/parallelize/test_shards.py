"""What a script does to parameters, their gradients and an optimizer's state is what it does on one device."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.init import xavier_normal_

import parallelx
from tests.parallelize.scripts import (
    assert_same,
    assert_same_gradients,
    assert_same_step,
    on_ranks,
    refused,
    rows,
    small,
    split,
)

SHARDED = ("tp2", "pp2", "fsdp2", "ep2", "fsdp2_tp2")


def both(layout):
    plain = small("mixtral" if "ep" in layout else "llama", tie_word_embeddings=True, num_key_value_heads=1)
    return plain, split(plain, layout)


def assert_same_weights(model, plain, what=""):
    for name, value in model.whole_parameters():
        assert_same(value, plain.get_parameter(name), f"{name} after {what}")


def averaged(weight):
    average = weight.detach().clone()
    weight.mul_(3)
    average.lerp_(weight, 0.25)
    weight.data.copy_((0.5 * average + (1 - weight) / 4).clamp(min=-1))


def masked(weight):
    mask = torch.ones_like(weight)
    mask[:3] = 0
    weight.mul_(mask)


def by_value(weight):
    weight[weight.abs() < 0.1] = 0


EDITS = {
    "a row": lambda weight: weight.data.__setitem__(3, 0),
    "the last rows": lambda weight: weight.__setitem__(slice(-2, None), 0.5),
    "columns": lambda weight: weight.index_fill_(1, torch.tensor([1, 20]), 2),
    "decay": lambda weight: weight.data.mul_(0.9).clamp_(-0.3, 0.3),
    "an average": averaged,
    "a mask": masked,
    "pruning": by_value,
    "foreach": lambda weight: torch._foreach_add_([weight], [weight.square()], alpha=0.1),
    "noise": lambda weight: weight.add_(torch.randn_like(weight), alpha=0.1),
    "normal": lambda weight: weight.data.normal_(0, 0.2),
    "init.normal": lambda weight: nn.init.normal_(weight, std=0.2),
    "xavier": lambda weight: nn.init.xavier_uniform_(weight),
    "kaiming": lambda weight: nn.init.kaiming_normal_(weight),
    "truncated": lambda weight: nn.init.trunc_normal_(weight, std=0.2),
    "orthogonal": lambda weight: nn.init.orthogonal_(weight),
}


@pytest.mark.sample("tp2-", "pp2-", "fsdp2-", "ep2-")
@on_ranks(*SHARDED)
def test_edits_and_initialisers(layout):
    plain, model = both(layout)
    with torch.no_grad():
        for what, edit in EDITS.items():
            for each in (plain, model):
                torch.manual_seed(1)
                for weight in (weight for weight in each.parameters() if weight.ndim > 1):
                    edit(weight)
            assert_same_weights(model, plain, what)
        for each in (plain, model):
            torch.manual_seed(2)
            each.apply(lambda layer: isinstance(layer, nn.Linear) and layer.reset_parameters())
            each.get_input_embeddings().weight.data[5] = torch.arange(32) / 32
        assert_same_weights(model, plain, "reset_parameters")
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            ours.copy_(theirs.add_(0.01))
    assert_same_step(model, plain, rows())
    for each in (plain, model):
        each.get_input_embeddings().weight.grad[:40] = 0
        nn.utils.clip_grad_value_(each.parameters(), 0.01)
        for weight in each.parameters():
            weight.data -= 0.1 * weight.grad
    assert_same_weights(model, plain, "an update by hand")
    model.zero_grad()
    assert all(weight.grad is None for weight in model.parameters())
    model.verify(rows()).raise_unless_passed()


@on_ranks("tp2", "fsdp2")
def test_edits_that_need_other_ranks_values(layout):
    plain, model = both(layout)
    weight = model.get_input_embeddings().weight
    edits = [
        lambda: weight.data[3].zero_(),
        lambda: weight.T[:5].zero_(),
        lambda: xavier_normal_(weight),
        lambda: weight.copy_(torch.ones(weight.to_local().shape)),
    ]
    if layout == "fsdp2":
        edits += [lambda: setattr(weight, "data", weight * 2)]
    else:
        edits += [
            lambda: weight.norm(),
            lambda: weight.double().pow(2).sum(),
            lambda: (weight - weight.clone()).norm(),
            lambda: weight.flatten().abs().mean(),
            lambda: torch.cat([each.view(-1) for each in model.parameters()]).norm(),
            lambda: weight.mul_((weight - weight.clone()).abs().max()),
            lambda: weight.data.__setitem__(3, weight.data.mean(0)),
            lambda: weight.div_(weight.square().sum(0)),
            lambda: weight.mul_(weight.abs() > weight.abs().median()),
        ]
    with torch.no_grad():
        for edit in edits:
            with refused("shard"):
                edit()
    assert_same_weights(model, plain)
    with torch.no_grad():
        for each, saved in zip(model.parameters(), copy.deepcopy(list(model.parameters())), strict=True):
            each.zero_().copy_(saved)
    assert_same_weights(model, plain)
    assert not (weight - weight.clone()).any()
    assert "Parameter" in repr(weight) or "DTensor" in repr(weight)
    if layout == "tp2":
        tokens = rows()["input_ids"]
        assert_same(model.get_input_embeddings()(tokens), plain.get_input_embeddings()(tokens))


@on_ranks("pp2")
def test_freezing_by_position(layout):
    plain, model = both(layout)
    assert [name for name, _ in model.module.named_parameters()] == [name for name, _ in plain.named_parameters()]
    assert sum(each.numel() for each in model.parameters()) < sum(each.numel() for each in plain.parameters())
    for root in (plain, model):
        for parameter in [*list(root.parameters())[:10], *list(root.model.layers.parameters())[-2:]]:
            parameter.requires_grad = False
    # The first stage has nothing left to train.
    optimizers = [torch.optim.AdamW([p for p in each.parameters() if p.requires_grad]) for each in (plain, model)]
    for _ in range(2):
        assert_same_step(model, plain, rows())
        for optimizer in optimizers:
            optimizer.step()
    assert_same_weights(model, plain)


@on_ranks("tp2", "pp2", "fsdp2")
def test_a_state_dict_goes_back_only_to_the_rank_that_it_came_from(layout):
    _, model = both(layout)
    optimizer = torch.optim.AdamW(model.parameters())
    model.step(rows())
    optimizer.step()
    makers = [lambda: torch.optim.AdamW(model.parameters())]
    if layout == "fsdp2":
        makers.append(lambda: model)
    for make in makers:
        fresh = make()
        saved = model if fresh is model else optimizer
        torch.save(saved.state_dict(), f"{dist.get_rank()}.pt")
        dist.barrier()
        with refused("a file of its own"):
            fresh.load_state_dict(torch.load("0.pt", weights_only=False))
        fresh.load_state_dict(torch.load(f"{dist.get_rank()}.pt", weights_only=False))
        if fresh is not model:
            torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"])
    if layout != "fsdp2":
        with refused("not by a whole model"):
            torch.optim.AdamW(small().parameters()).load_state_dict(optimizer.state_dict())


@on_ranks("tp2", "pp2", "dp2", "fsdp2")
def test_a_hook_gets_the_whole_gradient_once(layout):
    (plain, model), calls = both(layout), []
    for each in (plain, model):
        for name, weight in each.named_parameters():
            if "k_proj" in name or "embed" in name:
                weight.register_hook(lambda gradient: gradient.roll(1, 0) / gradient.norm())
    model.get_input_embeddings().weight.register_post_accumulate_grad_hook(calls.append)
    assert_same_step(model, plain, rows(), accumulate=2)
    assert model.verify(rows()).verdict == "fail"
    assert len(calls) == 1
    if layout == "tp2":
        model.zero_grad()
        model(**rows()).loss.backward()
        assert_same_gradients(model, plain)
        if dist.get_rank():
            model.module.model.layers[0].mlp.up_proj.weight.register_hook(torch.neg)
        with refused("on every rank"):
            model.step(rows())


class NeedsAClosure(torch.optim.SGD):
    def step(self, closure):
        closure()
        super().step()


@on_ranks("tp2")
def test_an_optimizer_that_cannot_be_tried(layout):
    _, model = both(layout)
    with refused("is_elementwise"):
        NeedsAClosure(model.parameters()).step(lambda: model.step(rows()))
    NeedsAClosure.is_elementwise = True
    NeedsAClosure(model.parameters()).step(lambda: model.step(rows()))
    optimizer = NeedsAClosure(model.parameters())
    try:
        optimizer.step(lambda: 1 / 0)
    except ZeroDivisionError:
        optimizer.zero_grad()
    with refused("shard"):
        model.get_input_embeddings().weight.norm()


@on_ranks("tp2", "pp2", "fsdp2")
def test_edits_in_a_closure_and_in_hooks(layout):
    plain, model = both(layout)
    for each in (plain, model):
        weight, optimizer = each.get_input_embeddings().weight, torch.optim.SGD(each.parameters(), lr=0.1)

        def closure(each=each, weight=weight):
            model.step(rows()) if each is model else plain(**rows()).loss.backward()
            if weight.grad is not None:
                weight.grad[:10] = 0

        weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.__setitem__(slice(10, 20), 0))
        optimizer.register_step_post_hook(lambda *_, weight=weight: weight.data.__setitem__(3, 0))
        optimizer.step(closure)
    assert_same_weights(model, plain)


@on_ranks("tp2", "pp2", "fsdp2")
def test_what_ordinary_loops_do(layout):
    plain, model = both(layout)
    for options in ({}, {"only_trainable": True, "exclude_embeddings": True}):
        assert model.num_parameters(**options) == plain.num_parameters(**options)
    torch.save([each.detach().clone() for each in model.parameters()], file := io.BytesIO())
    optimizer = torch.optim.Adagrad(model.named_parameters())
    model.step(rows())
    optimizer.step()
    optimizer.load_state_dict(saved := optimizer.state_dict())
    for group in (*saved["param_groups"], *optimizer.param_groups):
        assert len(group["params"]) == len(group["param_names"])
    file.seek(0)
    for each, before in zip(model.parameters(), torch.load(file, weights_only=layout != "fsdp2"), strict=True):
        each.data.copy_(before)
    assert_same_weights(model, plain)


@pytest.mark.slow
@on_ranks("tp2")
def test_a_compiled_optimizer(layout):
    plain, model = both(layout)
    assert_same_step(model, plain, rows())
    torch.compile(torch.optim.SGD(model.parameters(), lr=0.1).step, backend="eager")()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert_same_weights(model, plain)


@on_ranks("dp2_pp2")
def test_zero_1_beside_a_pipeline(layout):
    plain, model = both(layout)
    group = model.mesh.copies.group.process_group
    ours = ZeroRedundancyOptimizer(list(model.parameters()), torch.optim.SGD, group, lr=0.1, momentum=0.9)
    theirs = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        assert_same_step(model, plain, rows())
        ours.step()
        theirs.step()
        parallelx.save_checkpoint(model, "out", ours)
        parallelx.load_checkpoint(model, "out", ours)
    assert_same_weights(model, plain)
