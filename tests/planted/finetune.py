"""Patches that start at the step which the variable FAULT_STEP names, counted by this process's updates."""

import functools
import itertools
import os
import resource
import signal
import time

import psutil
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from parallelx.backends.torch import TorchEngine
from parallelx.jobs.finetune import loop, verifier


def _started():
    """Returns a test for whether the fault's first step has been reached."""
    updates = []
    register_optimizer_step_post_hook(lambda *_: updates.append(1))
    return lambda: len(updates) + 1 >= int(os.environ["FAULT_STEP"])


def _scale_output(module, factor):
    started = _started()
    module.register_forward_hook(lambda _, __, output: output * factor if started() else None)


def _before_update(act, rank=0):
    started = _started()

    def before(*_):
        if started() and dist.get_rank() == rank:
            act()

    register_optimizer_step_pre_hook(before)


def scaled_mlp(model):
    _scale_output(model.model.layers[1].mlp, 1.02)


def nan_in_mlp(model):
    _scale_output(model.model.layers[1].mlp, torch.nan)


def scaled_in_every_llama(model):
    """It would reach a reference that ran in a rank's own process."""
    started, kind = _started(), type(model.model.layers[0].mlp)
    forward = kind.forward
    kind.forward = lambda self, x: forward(self, x) * (1.02 if started() else 1)


def moments_cleared(model):
    started = _started()

    def clear(optimizer, *_):
        for state in optimizer.state.values() if started() else ():
            state["exp_avg"].zero_()

    register_optimizer_step_post_hook(clear)


def no_schedule(model):
    TorchEngine.set_optimizer = lambda self, **settings: None


def frozen_weight_drifts(model):
    _before_update(lambda: model.model.norm.weight.data.mul_(1.01))


def masks_differ(model):
    def drop(module, _, output):
        is_on = module.self_attn.attention_dropout and module.training
        return output * (1 + dist.get_rank() / 100) if is_on else None

    model.model.layers[1].register_forward_hook(drop)


def killed(model):
    _before_update(lambda: os.kill(os.getpid(), signal.SIGKILL), rank=1)


def terminated(model):
    _before_update(lambda: os.kill(os.getpid(), signal.SIGTERM), rank=1)


def terminated_on_every_rank(model):
    _before_update(lambda: os.kill(os.getpid(), signal.SIGTERM))


def terminated_with_a_fault(model):
    scaled_mlp(model)
    terminated_on_every_rank(model)


def _signal_job(number):
    """The process that was started is the parent of the keeper, which leads the ranks' session."""
    job = psutil.Process(os.getsid(0)).parent()

    @functools.cache
    def send_once():
        # Time for the parent to log the steps before.
        time.sleep(1)
        job.send_signal(number)
        time.sleep(0.5)

    _before_update(send_once)


def job_terminated(model):
    _signal_job(signal.SIGTERM)


def job_interrupted(model):
    _signal_job(signal.SIGINT)


def job_killed(model):
    _signal_job(signal.SIGKILL)


def disk_fills(model):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    _before_update(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)), rank=1)


def killed_at_first_start(model):
    if not os.path.exists("started"):
        killed(model)
    dist.barrier()
    open("started", "w").close()


def gradient_off_by_a_little(model):
    """By less than a ReLU that flips in float32 would explain."""
    started, weight = _started(), model.encoder.block[0].layer[1].DenseReluDense.wi.weight
    weight.register_hook(lambda gradient: gradient * 1.001 if started() else None)


def second_rank_waits_for_a_core(model):
    clock = itertools.count(step=100 * dist.get_rank())
    loop.starved_seconds = lambda: next(clock)
    loop.RankWorker.has_own_hardware = lambda *_: True


def noisy_after_three_steps(model):
    """Later verifications can fail but not decide, as if the plain model's noise had grown."""
    close = verifier.StepVerifier.close_window

    def close_undecided(self):
        verification = close(self)
        for check in verification.checks:
            check.decided = verification.steps[-1] <= 3
        return verification

    verifier.StepVerifier.close_window = close_undecided


class DecaysOnlyMatrices(torch.optim.SGD):
    """No fault: a right optimizer, which a replay on flat samples would get wrong."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                parameter.mul_(1 - group["lr"] * group["weight_decay"] * (parameter.ndim > 1))
                parameter.sub_(group["lr"] * parameter.grad)


def wrong_only_in_evaluation(model):
    model.model.layers[0].mlp.register_forward_hook(lambda mlp, _, output: output if mlp.training else output * 1.05)


def overwrites_its_input(model):
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: inputs[0].masked_fill_(inputs[0] == 32, 33))


def weight_changes_after_the_last_verification(model):
    """Between the verification and the checkpoint, so that the checkpoint has the changed weight too."""
    close = verifier.StepVerifier.close_window

    def close_then_change(self):
        verification = close(self)
        model.model.norm.weight.data[0] += 1e-6
        return verification

    verifier.StepVerifier.close_window = close_then_change


def forget_frozen_weights(model):
    model.frozen_in_adapter.clear()
