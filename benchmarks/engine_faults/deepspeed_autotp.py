"""Compares a model that DeepSpeed's AutoTP has split over two ranks with the whole one.

torchrun --nproc-per-node=2 benchmarks/engine_faults/deepspeed_autotp.py mixtral:generate mixtral:train ...
"""

import collections
import sys

import deepspeed
import torch
from deepspeed.module_inject.layers import set_autotp_mode
from small import TOKENS, distance, generated_logits, share_held, show, small_model


def generate(split, whole):
    set_autotp_mode(training=False)
    engine = deepspeed.init_inference(split, dtype=torch.float32, tensor_parallel={"tp_size": 2})
    error = distance(generated_logits(engine), generated_logits(whole))
    return f"the second token's logits are off by {error:.2g}; {share_held(split, whole)}"


def train(split, whole):
    """With SGD at lr 1, the change in a parameter that AutoTP leaves whole is its clipped gradient."""
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.1,
        "tensor_parallel": {"autotp_size": 2, "vocab_parallel_lm_head": False},
    }
    before = {name: parameter.detach().clone() for name, parameter in whole.named_parameters()}
    engine, *_ = deepspeed.initialize(model=split, optimizer=lambda own: torch.optim.SGD(own, lr=1.0), config=config)
    output, expected = engine(TOKENS, labels=TOKENS), whole(TOKENS, labels=TOKENS)
    engine.backward(output.loss)
    engine.step()
    expected.loss.backward()
    torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
    errors = {
        name: distance(before[name] - parameter.detach(), whole.get_parameter(name).grad)
        for name, parameter in split.named_parameters()
        if name in before and parameter.shape == before[name].shape and whole.get_parameter(name).grad.norm() > 1e-4
    }
    worst = max(errors, key=errors.get)
    logits = distance(output.logits.detach(), expected.logits.detach())
    return f"logits off by {logits:.2g}, update of {worst} by {errors[worst]:.2g}; {share_held(split, whole)}"


def norm(split, whole):
    """The norm that DeepSpeed clips by, from the call that its `step` makes."""
    tensor_parallel = {"autotp_size": 2, "vocab_parallel_lm_head": False}
    config = {"train_micro_batch_size_per_gpu": 2, "tensor_parallel": tensor_parallel}
    engine, *_ = deepspeed.initialize(model=split, optimizer=lambda own: torch.optim.SGD(own, lr=1.0), config=config)
    engine.backward(engine(TOKENS, labels=TOKENS).loss)
    found = deepspeed.runtime.utils.clip_grad_norm_(split.parameters(), 1.0, mpu=engine.mpu)
    whole(TOKENS, labels=TOKENS).loss.backward()
    true = torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
    uncounted = [
        name
        for name, parameter in split.named_parameters()
        if parameter.shape != whole.get_parameter(name).shape
        and not deepspeed.runtime.utils.is_model_parallel_parameter(parameter)
    ]
    return f"the gradient norm is off by {distance(found, true):.2g}; split, but counted on one rank: {uncounted}"


TASKS = {task.__name__: task for task in (generate, train, norm)}

if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
    deepspeed.init_distributed("gloo")
    for case in sys.argv[1:]:
        model_type, task = case.split(":")
        try:
            show(case, TASKS[task](small_model(model_type), small_model(model_type)))
        except Exception as error:
            show(case, f"{type(error).__name__}: {error}")
