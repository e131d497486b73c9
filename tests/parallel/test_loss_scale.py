import math

import torch

from parallelx.parallel.training.optimizer import INITIAL_LOSS_SCALE, LossScaler


def test_it_scales_and_skips_as_torchs_scaler_does():
    ours, theirs = LossScaler.for_autocast(torch.float16), torch.amp.GradScaler("cpu", INITIAL_LOSS_SCALE)
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], lr=1.0)
    for norm in [1.0, math.inf, math.nan, *[1.0] * 2001]:
        weight.grad, before = theirs.scale(torch.tensor([norm])), weight.item()
        theirs.step(optimizer)
        theirs.update()
        assert ours.update(norm) == (weight.item() != before)
        assert ours.scale == theirs.get_scale()
    assert ours.scale == INITIAL_LOSS_SCALE / 2


def test_other_dtypes_are_not_scaled_or_skipped():
    scaler = LossScaler.for_autocast(torch.bfloat16)
    scaler.load_state_dict({"loss_scale": 8.0, "steps_at_scale": 3})
    assert (scaler.update(math.nan), scaler.scale) == (True, 1.0)
