"""Faults for the tests of the replay, beside those in tests/planted/."""

import torch

from parallelx.backends.torch import TorchEngine
from parallelx.verdict.record.history import ReplaySchedule
from parallelx.verdict.record.tensor_file import sample_of
from tests.planted.tools import after_step, is_16_bit, on_output, on_weight_gradient, scale_gradients, steps_taken


def one_head_lost_in_layer_15(model):
    weight = model.model.layers[15].self_attn.o_proj.weight
    if weight.dtype.itemsize == 2:
        weight.data[:, :64] = 0


def clipping_undone(model):
    scale_gradients(model, lambda: 3.7, is_16_bit(model))


def one_gradient_wrong_in_step_2(model):
    taken = steps_taken()
    on_weight_gradient(model.model.layers[1].mlp.up_proj.weight, lambda gradient: gradient * 1.01, lambda: taken() == 1)


def gradients_wrong_in_step_10(model):
    taken = steps_taken()
    for parameter in model.parameters():
        on_weight_gradient(parameter, lambda gradient: gradient * 1.5, lambda: taken() == 9)


def overflows_for_no_reason(model):
    taken = steps_taken()
    on_weight_gradient(model.lm_head.weight, lambda gradient: gradient * torch.inf, lambda: taken() == 1)


def weights_become_nan(model):
    after_step(lambda _: model.lm_head.weight.fill_(torch.nan))


def reports_another_norm(model):
    """By less than the noise of 16 bits."""
    step, when = TorchEngine.train_step, is_16_bit(model)

    def train_step(*args):
        loss, norm = step(*args)
        return loss, norm * (1.008 if when() else 1)

    TorchEngine.train_step = train_step


def moment_spoilt_after_the_last_step(model):
    taken = steps_taken()
    after_step(lambda optimizer: optimizer.state[model.lm_head.weight]["exp_avg"].zero_(), lambda: taken() == 3)


def vision_tower_off(model):
    tower = next(module for name, module in model.named_modules() if name.endswith(("vision_tower", "visual")))
    on_output([each for each in tower.modules() if isinstance(each, torch.nn.Linear)][3], lambda output: output * 1.01)


def audio_tower_off(model):
    tower = next(module for name, module in model.named_modules() if name.endswith("audio_tower"))
    on_output([each for each in tower.modules() if isinstance(each, torch.nn.Linear)][3], lambda output: output * 1.01)


def one_element_moved_too_far(model):
    """Not one that the sample of each update has."""
    weight = model.lm_head.weight.data.view(-1)
    sampled = set(sample_of(torch.arange(len(weight)), ReplaySchedule.of(range(1, 4), 1, 0).sample_size).tolist())
    at = next(at for at in range(1000, len(weight)) if at not in sampled)
    after_step(lambda _: weight[at].add_(1e-4))


def last_row_of_one_mlp_large(model):
    def hook(_module, _inputs, output):
        return torch.cat([output[:-1], output[-1:] * 1.2]) if output.dtype.itemsize == 2 else output

    model.model.layers[1].mlp.register_forward_hook(hook)


def last_mlp_large_on_the_second_rank(model):
    def hook(_module, _inputs, output):
        return output * 1.06 if output.dtype.itemsize == 2 and torch.distributed.get_rank() else output

    model.model.layers[-1].mlp.register_forward_hook(hook)


def mlp_large_when_generating_after_training(model):
    steps = []
    after_step(steps.append)

    def hook(_module, _inputs, output):
        return output * 1.05 if steps and output.dtype.itemsize == 2 and not model.training else output

    model.model.layers[1].mlp.register_forward_hook(hook)
