"""Runs a test's body as a user's script on real ranks, where each compares the split model with a plain copy."""

import copy
import functools
import importlib
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers

import parallelx
from parallelx.errors import UserError
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.launcher import get_launcher
from parallelx.parallel.mesh import start_process_group
from parallelx.utils.gpu import gpu_type

EACH_AXIS = ("tp2", "pp2", "dp2", "fsdp2")
VOCABULARY = 67
SIZES = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
# What each rank would otherwise import for itself. peft imports bitsandbytes, if there is one, for its first adapter.
_IMPORTS = [
    __name__,
    "parallelx.api.parallelize",
    "peft",
    "peft.tuners.lora.bnb",
    "transformers.models.llama.modeling_llama",
]


def on_ranks(*layouts, on_gpu=False, **more):
    """The body is called on every rank with each layout, and with each value of any further parameter."""
    layouts = layouts or EACH_AXIS

    def decorate(body):
        ((name, values),) = more.items() or [(None, [None])]

        @pytest.mark.parametrize("value", values, ids=lambda value: getattr(value, "__name__", str(value or "")))
        @pytest.mark.parametrize("layout", [slow_if_large(layout) for layout in layouts])
        def test(layout, value, tmp_path):
            size, arguments = parallelx.Layout.from_name(layout).world_size, {name: value} if name else {}
            run_on_ranks(body.__module__, body.__name__, size, tmp_path, on_gpu, layout=layout, **arguments)

        test.body = body
        return test

    return decorate


def run_on_ranks(module, name, size, folder, on_gpu=False, **arguments):
    """Returns what the function returned on each rank."""
    launcher, call = get_launcher(), (module, name, arguments, folder, on_gpu)
    launcher.preload(_IMPORTS)
    try:
        return launcher.run_ranks(f"{__name__}:_run", *call, world_size=size, logs=folder / "logs", timeout=120)
    except WorkerFailed as failure:
        raise AssertionError(f"{failure.reason}\n{failure.traceback}") from None


def slow_if_large(layout):
    if parallelx.Layout.from_name(layout).world_size > 2:
        return pytest.param(layout, marks=pytest.mark.slow)
    return layout


def _run(rank, module, name, arguments, folder, on_gpu):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    # A batch that runs whole is right whatever else is broken, so a test must expect it.
    warnings.filterwarnings("error", "The batch runs whole")
    os.chdir(folder)
    # More ranks than cores, so that none spins while it waits for another.
    os.environ["LOCAL_WORLD_SIZE"] = "1000"
    start = (
        functools.partial(start_process_group, gpu_type())
        if on_gpu
        else functools.partial(dist.init_process_group, "gloo")
    )
    start(init_method=rank.init_method, rank=rank.rank, world_size=rank.world_size)
    function = getattr(importlib.import_module(module), name)
    try:
        returned = getattr(function, "body", function)(**arguments)
    except UserError as error:
        # Only other errors come back with their traceback.
        raise AssertionError(error) from error
    dist.barrier()
    return returned


def small(kind="llama", auto=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | settings))


def split(plain, layout, example=None, **options):
    return parallelx.parallelize(copy.deepcopy(plain), layout, example or rows(), **{"device": "cpu"} | options)


def rows(count=4, length=10, seed=1):
    """Rows with unequal numbers of labels."""
    tokens = torch.randint(3, VOCABULARY, (count, length), generator=torch.Generator().manual_seed(seed))
    labels = tokens.clone()
    labels[:1, 3:] = -100
    return {"input_ids": tokens, "labels": labels}


def collate(batches):
    """One device's batch for all ranks' rows: padded on the right."""
    length, filling = max(batch["input_ids"].shape[1] for batch in batches), {"labels": -100}
    batches = [{"attention_mask": torch.ones_like(batch["input_ids"]), **batch} for batch in batches]

    def padded(name, value):
        padding = (0, length - value.shape[1]) if value.ndim == 2 else ()
        return torch.nn.functional.pad(value, padding, value=filling.get(name, 0))

    return {name: torch.cat([padded(name, batch[name]) for batch in batches]) for name in batches[0]}


def assert_same(actual, expected, what="value", limit=2e-4):
    actual, expected = (torch.as_tensor(each).detach() for each in (actual, expected))
    assert actual.shape == expected.shape, what
    if expected.is_floating_point():
        actual, expected = (each.nan_to_num(neginf=-1e4) for each in (actual, expected))
        assert (actual - expected).norm() <= limit * expected.norm() + 1e-6, f"{what}: {actual}, plain {expected}"
    else:
        assert actual.equal(expected), f"{what}: {actual}, plain {expected}"


def assert_same_gradients(model, plain):
    """Also that the same parameters have none, since those are not decayed."""
    gradients = dict(model.whole_gradients())
    expected = {name: each.grad for name, each in plain.named_parameters() if each.grad is not None}
    assert gradients.keys() == expected.keys(), gradients.keys() ^ expected.keys()
    for name, gradient in expected.items():
        assert_same(gradients[name], gradient, name)


def assert_same_step(model, plain, batch, loss_fn=None, *, own=None, **options):
    """`own` is what this rank passes, if that is not the whole batch."""
    plain.zero_grad()
    output = plain(**copy.deepcopy(batch))
    loss = output.loss if loss_fn is None else loss_fn(output, batch)
    loss = loss[0] / loss[1] if isinstance(loss, tuple) else loss
    loss.backward()
    assert_same(model.step(batch if own is None else own, loss_fn=loss_fn, **options), loss, "loss", 3e-6)
    assert_same_gradients(model, plain)


def refused(cause):
    return pytest.raises(UserError, match=cause)


def may_run_whole():
    return warnings.catch_warnings(action="ignore")


def runs_whole(cause):
    return pytest.warns(UserWarning, match=f"The batch runs whole.*{cause}")
