"""A loss is called as if once in a step, and on the rows as their own ranks have them."""

import itertools
import random
import types

import numpy
import torch
import torch.distributed as dist

from tests.parallelize import losses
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

STEPS = {"ours": 0, "plain": 0}


def warming_up(_):
    calls = 0

    def loss_fn(output, batch):
        nonlocal calls
        calls += 1
        total, count = losses.label_smoothing(output, batch)
        return total * calls / 10, count

    return loss_fn


def by_a_global(side):
    def loss_fn(output, batch):
        STEPS[side] += 1
        return losses.dpo(output, batch) * STEPS[side]

    return loss_fn


class Centred(torch.nn.Module):
    def __init__(self, _):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))
        self.seen = types.SimpleNamespace(rows=[])

    def forward(self, output, batch):
        self.centre.lerp_(output.logits.detach().square().mean(), 0.5)
        self.seen.rows.append(len(output.logits))
        assert set(self.seen.rows) == {4} or len(output.logits) < 4
        return (output.logits - self.centre).square().sum(), output.logits.numel()


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls


def counters():
    """State that no dict and no tensor's version shows."""
    array, tensor, python, generator = numpy.zeros(1), torch.zeros(()), random.Random(0), numpy.random.default_rng(0)
    return [
        Slotted(),
        lambda: numpy.add(array, 1, out=array)[0],
        lambda: tensor.data.add_(1).item(),
        lambda: python.random() * 10,
        lambda: generator.random() * 10,
    ]


@on_ranks("dp2")
def test_state_that_is_hard_to_see(layout):
    plain, batch = small(), rows()
    model = split(plain, layout)

    def stepping_up(counter):
        return lambda output, _: (output.logits.square().sum() * (1 + counter() // 3), output.logits.numel())

    for ours, theirs in zip(map(stepping_up, counters()), map(stepping_up, counters()), strict=True):
        model._training_step.forget()
        for _ in range(3):
            assert_same(model.step(batch, ours, accumulate=2), torch.div(*theirs(plain(**batch), batch)))


@on_ranks("dp2", "pp2", "tp2")
def test_a_loss_with_state(layout):
    plain, batch = small(), rows()
    model = split(plain, layout)
    for make in (warming_up, by_a_global, Centred):
        ours, theirs = make("ours"), make("plain")
        for step in range(2):
            plain.zero_grad()
            loss = theirs(plain(**batch), batch)
            (loss := loss[0] / loss[1] if isinstance(loss, tuple) else loss).backward()
            assert_same(model.step(batch, ours, accumulate=2), loss)
            assert_same_gradients(model, plain)
            if step == 0:
                model.verify(batch, ours, accumulate=2).raise_unless_passed()
    assert ours.seen.rows == [4, 4]
    counter = itertools.count(1)
    with refused("keeps state"):
        model.step(batch, lambda output, _: (output.logits.sum() * next(counter), 1), accumulate=2)
    model.step(batch, lambda output, _: ((output.logits * torch.rand_like(output.logits)).sum(), 1), accumulate=2)


@on_ranks("dp2")
def test_gradients_within_a_loss_and_tables_beside_it(layout):
    plain, batch = small(), rows() | {"output_hidden_states": True}
    model = split(plain, layout)

    def penalised(by):
        def loss_fn(output, batch):
            total, count = losses.label_smoothing(output, batch)
            (gradient,) = torch.autograd.grad(total, by(output), create_graph=True, materialize_grads=True)
            return total + gradient.square().sum(), count

        return loss_fn

    with refused("no graph joins them"):
        model.step(batch, penalised(lambda output: output.hidden_states[1]))
    assert_same_step(model, plain, batch, penalised(lambda output: output.logits))

    def by_position(output, batch):
        return (output.logits.square().sum(-1) * batch["by position"]).sum(), len(output.logits)

    assert_same_step(model, plain, rows(4, 4) | {"by position": torch.arange(4.0)}, by_position, accumulate=2)
    kept = {}
    model.module.model.norm.register_forward_hook(lambda _, __, output: kept.update(states=output))
    with refused("a hook has kept"):
        model.step(rows(2), lambda output, batch: losses.dpo(output, batch) + kept["states"].square().mean())


@on_ranks("dp2")
def test_joined_rows_keep_their_positions(layout):
    def own(rank):
        batch = rows(2, 6 + 3 * rank, seed=rank)
        mask = torch.ones_like(batch["input_ids"])
        mask[0, :2] = 0
        return batch | {
            "attention_mask": mask,
            "labels": batch["input_ids"].masked_fill(mask.roll(1, 1) * mask == 0, -100),
        }

    rank, sizes = dist.get_rank(), {"ffn_dim": 48, "word_embed_proj_dim": 32}
    for plain in (small("gpt2").eval(), small("opt", **sizes).eval(), small("bloom").eval(), small().eval()):
        model = split(plain, layout, own(0), batches="local")
        alone = [plain(**own(each)) for each in range(2)]
        joined = model(**own(rank), gather=True)
        for at, output in enumerate(alone):
            assert_same(joined.logits[2 * at : 2 * at + 2, -4:], output.logits[:, -4:])
        counts = [(own(each)["labels"][:, 1:] != -100).sum() for each in range(2)]
        assert_same(
            joined.loss, sum(each.loss * count for each, count in zip(alone, counts, strict=True)) / sum(counts)
        )
    model.verify(own(rank), lambda output, _: output.logits[:, -1].square().mean()).raise_unless_passed()
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
    with refused("one length"):
        split(small("bart", **sizes).eval(), layout, own(0), batches="local")(**own(rank), gather=True)


@on_ranks("ep2")
def test_verify_counts_no_tokens(layout):
    model = split(small("mixtral"), layout)
    model.step(rows())
    before = model.expert_load()
    model.verify(rows())
    assert model.expert_load() == before
