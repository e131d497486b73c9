"""A script that resumes from a checkpoint continues as an unbroken one does."""

import random

import numpy
import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

import parallelx
from tests.parallelize import losses
from tests.parallelize.scripts import assert_same, on_ranks, refused, rows, small, split
from tests.verdict.optimizers import adamw_8bit


def build(layout, kind, **settings):
    model = split(small(**settings), layout)
    temperature = torch.nn.Parameter(torch.ones(()).view(1))
    vectors, matrices = (
        [each for each in model.parameters() if (each.ndim == 2) == wanted] for wanted in (False, True)
    )
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "lr": 0.03}, {"params": [temperature]}]
    if kind == "zero":
        return model, ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01), temperature
    return model, getattr(torch.optim, kind)(groups, lr=0.01), temperature


def train(model, optimizer, temperature):
    """Its data comes from every global generator, and its rate falls."""
    seed = int(torch.randint(99, ())) + numpy.random.randint(99) + random.randrange(99)
    temperature.grad = None
    loss = model.step(rows(seed=seed), loss_fn=lambda *call: losses.dpo(*call) * temperature)
    optimizer.step()
    for group in optimizer.param_groups:
        group["lr"] /= 2
    return loss


def assert_resumes(first, second, kind, **settings):
    for save in (parallelx.save_checkpoint, parallelx.start_checkpoint):
        assert_resumes_from(save, first, second, kind, **settings)


def assert_resumes_from(save, first, second, kind, **settings):
    run = build(first, kind, **settings)
    numpy.random.seed(0)
    random.seed(0)
    train(*run)
    save(run[0], "out", run[1], extra={"temperature": run[2].item()})
    expected = [train(*run) for _ in range(3)]
    model, optimizer, temperature = build(second, kind, **settings)
    model.streams.seed += 1
    temperature.data.fill_(parallelx.load_checkpoint(model, "out", optimizer)["temperature"])
    assert [group["lr"] for group in optimizer.param_groups] == [0.005, 0.015, 0.005]
    assert_same(
        torch.stack([train(model, optimizer, temperature) for _ in range(3)]), torch.stack(expected), limit=2e-5
    )


@pytest.mark.slow
@pytest.mark.sample("pp2-", "fsdp2-")
@on_ranks()
def test_with_dropout_under_the_same_layout(layout):
    assert_resumes(layout, layout, "AdamW", attention_dropout=0.3)


@on_ranks("dp2", change=["tp2 pp2 NAdam", "pp2 fsdp2 AdamW", "dp2 dp2 zero"])
def test_under_another_layout(layout, change):
    assert_resumes(*change.split())


@on_ranks("pp2")
def test_another_optimizer_is_refused(layout):
    model, optimizer, _ = build(layout, "AdamW")
    parallelx.save_checkpoint(model, "out", optimizer)
    for other in (torch.optim.AdamW(model.parameters()), build(layout, "SGD")[1]):
        with refused("3 parameter groups"):
            parallelx.load_checkpoint(model, "out", other)


@on_ranks("single")
def test_extra_is_kept_without_an_optimizer(layout):
    model, optimizer, _ = build(layout, "AdamW")
    parallelx.save_checkpoint(model, "out", extra={"epoch": 2})
    assert parallelx.load_checkpoint(model, "out") == {"epoch": 2}
    with refused("without an optimizer"):
        parallelx.load_checkpoint(model, "out", optimizer)


@pytest.mark.slow
@on_ranks("dp2")
def test_8_bit_state_keeps_its_dtypes_and_resumes_only_where_parameters_are_whole(layout):
    def built(layout):
        model = split(small(), layout)
        return model, adamw_8bit(model.parameters(), lr=0.01, min_8bit_size=64)

    def losses_of(model, optimizer):
        return torch.stack([(model.step(rows(seed=seed)), optimizer.step())[0] for seed in range(3)])

    losses_of(*(run := built(layout)))
    parallelx.save_checkpoint(run[0], "out", run[1])
    expected = losses_of(*run)
    model, optimizer = built("pp2")
    parallelx.load_checkpoint(model, "out", optimizer)
    assert torch.uint8 in {state["state1"].dtype for state in optimizer.state.values() if state}
    assert_same(losses_of(model, optimizer), expected, limit=1e-3)
    model, optimizer = built("tp2")
    with refused("for the whole parameter"):
        parallelx.load_checkpoint(model, "out", optimizer)
    for unfit in ("tp2", "fsdp2"):
        with refused("AdamW8bit (needs whole|quantises)"):
            losses_of(*built(unfit))
