"""Optimizers of the kinds that users bring, which torch does not have."""

import os
from unittest import mock

import pytest
import torch


def adamw_8bit(parameters, **settings):
    # On import, bitsandbytes asks the hub for a kernel.
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return pytest.importorskip("bitsandbytes").optim.AdamW8bit(parameters, **settings)


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr, weight_decay=0.0):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(average.lerp(weight.grad, 0.1).sign(), alpha=group["lr"])
                average.lerp_(weight.grad, 0.01)


class Annealed(torch.optim.Optimizer):
    """Its `power` is in no group, it counts its steps in an attribute, and it scales by the norm of all gradients."""

    def __init__(self, parameters, lr, power=1.0):
        super().__init__(parameters, {"lr": lr})
        self.power, self.taken = power, 0

    @torch.no_grad()
    def step(self):
        self.taken += 1
        pairs = [
            (each, group["lr"]) for group in self.param_groups for each in group["params"] if each.grad is not None
        ]
        norm = torch.stack([weight.grad.norm() for weight, _ in pairs]).norm()
        for weight, rate in pairs:
            weight.sub_(weight.grad / norm, alpha=rate / self.taken**self.power)


class RoundsAtRandom(torch.optim.Optimizer):
    """SGD that rounds its step stochastically, with a generator of its own."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.generator = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                chance = torch.rand(weight.shape, generator=self.generator)
                weight.sub_((weight.grad * 1024 + chance).floor() / 1024, alpha=group["lr"])


class OwnCount(torch.optim.Optimizer):
    """Steps that grow with one count, which is an attribute and an entry of the `state_dict`."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.count = 0

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count = state["count"]

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                parameter.sub_(parameter.grad, alpha=group["lr"] * self.count)
