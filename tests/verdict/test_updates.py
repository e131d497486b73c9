"""The replay of updates, on optimizers that step small tensors in this process."""

import functools
import pickle
from unittest import mock

import pytest
import torch
import transformers

from parallelx.check.pickled_optimizer import PickledOptimizer, dump_optimizer
from parallelx.errors import Unsupported
from parallelx.verdict.record.history import History, ReplaySchedule
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.step import ParameterState
from parallelx.verdict.training import Trajectory, UpdateRule
from parallelx.verdict.updates import Update, judge_updates
from tests.verdict.optimizers import Annealed, Lion, RoundsAtRandom, adamw_8bit

KINDS = {
    "AdamW": functools.partial(torch.optim.AdamW, eps=1e-6),
    "NAdam": torch.optim.NAdam,
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9),
    "Adagrad": torch.optim.Adagrad,
    "Adafactor": torch.optim.Adafactor,
    "transformers' Adafactor": functools.partial(transformers.Adafactor, relative_step=False),
    "Muon": torch.optim.Muon,
    "Lion": Lion,
    "8-bit AdamW": adamw_8bit,
    "8-bit AdamW with a constructor-only argument": functools.partial(adamw_8bit, min_8bit_size=64),
    "state in attributes": functools.partial(Annealed, power=0.5),
}


def states_of(optimizer, weights):
    def of(entries):
        tensors = {key: value.clone().clone for key, value in entries.items() if getattr(value, "ndim", 0)}
        counters = {key: pickle.loads(pickle.dumps(value)) for key, value in entries.items() if key not in tensors}
        return ParameterState(counters, tensors)

    return {name: of(optimizer.state.get(weight, {})) for name, weight in weights.items()}


def verdict_of(make, fault=lambda optimizer, weights: None, dtype=torch.float32):
    """Four steps, with `fault` at the end of the third. As after clipping, the recorded gradients are a bit off."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"large": (96, 64), "small": (12, 8)}
    weights = {name: torch.randn(shape, generator=generator).mul(0.02).to(dtype) for name, shape in shapes.items()}
    weights = {name: torch.nn.Parameter(weight) for name, weight in weights.items()}
    optimizer, updates = make(list(weights.values()), lr=1e-3), []
    names = {id(weight): name for name, weight in weights.items()}
    for step in range(1, 5):
        for weight in weights.values():
            weight.grad = torch.randn(weight.shape, generator=generator).to(dtype)
        contents = dump_optimizer(optimizer, optimizer.param_groups, names)
        settings = dict.fromkeys(weights, optimizer.param_groups[0])
        build = functools.partial(PickledOptimizer(pickle.dumps(type(optimizer)), contents).build, settings=settings)
        before = {name: weight.detach().clone().clone for name, weight in weights.items()}
        gradients = {name: (weight.grad * (1 + 2**-23)).clone for name, weight in weights.items()}
        first = states_of(optimizer, weights) if step == 1 else {}
        optimizer.step()
        if step == 3:
            with torch.no_grad():
                fault(optimizer, weights)
        after = {name: weight.detach().clone().clone for name, weight in weights.items()}
        updates.append(
            Update(step, type(optimizer), build, before, gradients, after, first, states_of(optimizer, weights))
        )
    return judge_updates(updates)


def failures(verdict):
    return [(check.name, check.where, check.step) for check in verdict.checks if not check.passed]


@pytest.mark.parametrize("kind", KINDS)
def test_right_updates_pass_and_a_wrong_one_fails_at_its_step(kind):
    verdict = verdict_of(KINDS[kind])
    assert not failures(verdict) and all(check.decided for check in verdict.checks), verdict
    wrong = verdict_of(KINDS[kind], lambda _, weights: weights["large"].mul_(1.005))
    assert failures(wrong) == [("weights", "large", 3)]


@pytest.mark.parametrize("kind", ["AdamW", "Adafactor", "8-bit AdamW"])
def test_a_reset_step_count_fails(kind):
    def reset(optimizer, weights):
        optimizer.state[weights["small"]]["step"] *= 0

    assert ("optimizer state", "step.small", 3) in failures(verdict_of(KINDS[kind], reset))


@pytest.mark.parametrize("key", ["state1", "absmax2"])
def test_damaged_8_bit_state_fails(key):
    def damage(optimizer, weights):
        state = optimizer.state[weights["large"]]
        state[key].copy_(state[key].roll(1))

    assert ("optimizer state", f"{key}.large", 3) in failures(verdict_of(adamw_8bit, damage))


def test_8_bit_state_beside_16_bit_weights_keeps_its_own_dtypes():
    assert not failures(verdict_of(adamw_8bit, dtype=torch.bfloat16))


def test_an_optimizer_that_draws_random_numbers_is_undecided():
    def round_otherwise(_, weights):
        weights["small"] += 1e-6

    with pytest.raises(Unsupported, match="RoundsAtRandom draws random numbers"):
        verdict_of(RoundsAtRandom, round_otherwise)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"fused": True}, None),
        ({"weight_decay": 0.0}, "step 1 is wrong; the weights were not decayed"),
        ({"lr": 2.2e-5}, "step 1 is wrong; it is 1.1 times"),
        ({"betas": (0.8, 0.999)}, "step 2"),
    ],
)
def test_a_jobs_updates_are_replayed_from_its_gradients(changes, words, tmp_path):
    settings = {"lr": 2e-5, "weight_decay": 0.01, "eps": 1e-6}
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(size, generator=generator) * 0.02 for name, size in [("matrix", 4096), ("bias", 32)]}
    first = {name: weight.clone().clone for name, weight in weights.items()}
    optimizer = torch.optim.AdamW(weights.values(), **settings | changes)
    history = History(Observation(tmp_path), ReplaySchedule(range(1, 30), (1,)))
    for step in history.schedule.steps:
        for weight in weights.values():
            weight.grad = torch.randn(weight.shape, generator=generator) * 1e-3
        history.record_gradients(step, [(name, weight.grad) for name, weight in weights.items()])
        optimizer.step()
        history.record_weights(step, weights.items())
    reference = mock.Mock(**{"model.return_value.first_weights.return_value": first})
    norms = dict.fromkeys(history.schedule.steps, 0.1)
    (check,) = Trajectory(history, reference, UpdateRule(torch.optim.AdamW, settings), norms).check_updates().checks
    assert check.passed == (words is None)
    assert words is None or words in check.detail
