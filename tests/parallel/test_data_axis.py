"""Mixed precision and replicas under FSDP, and the buckets of replicated gradients."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import parallelx
from parallelx.parallel.comm import averaging
from parallelx.parallel.data import buckets, fsdp, local
from parallelx.parallel.matmul import deferred_weight_grads
from tests.helpers import passed
from tests.parallelize.scripts import assert_same_step, on_ranks, refused, rows, small, split


class WholeMatrices(TorchDispatchMode):
    """Finds the most matrices of one shape that have gone into products and still take up memory, and their dtypes."""

    def __init__(self, shape):
        super().__init__()
        self.most, self.dtypes, self._shape, self._seen = 0, set(), shape, set()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        if operator is torch.ops.aten.mm.default and args[1].shape == self._shape:
            self._seen.add(StorageWeakRef(args[1].untyped_storage()))
            self.dtypes.add(args[1].dtype)
            alive = (torch.UntypedStorage._new_with_weak_ptr(each.cdata) for each in self._seen)
            self.most = max(self.most, sum(each is not None and each.nbytes() > 0 for each in alive))
        return operator(*args, **kwargs or {})


@on_ranks("fsdp2")
def test_bfloat16_gathers(layout):
    plain = small(num_hidden_layers=6)
    model, gathered = split(plain, {"data": 2, "zero": 3, "chunked_loss": False}), set()
    for layer in (model.module.model.layers[3].mlp.up_proj, model.module.model.layers[3].input_layernorm):
        layer.register_forward_pre_hook(lambda layer, _: gathered.add((layer.weight.ndim, layer.weight.dtype)))
    # Each block's forward multiplies by one matrix of this shape, and its backward by two.
    with WholeMatrices((48, 32)) as whole:
        model.step(rows(), autocast=torch.bfloat16)
    assert 0 < whole.most <= 4
    assert whole.dtypes == {torch.bfloat16}
    assert gathered == {(2, torch.bfloat16), (1, torch.float32)}
    assert {each.dtype for parameter in model.parameters() for each in (parameter, parameter.grad)} == {torch.float32}

    # The ranks' gradients are one device's for their rows to the bit, and are summed without rounding to 16 bits.
    tokens = rows()["input_ids"]
    for half in tokens.chunk(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = plain(half, labels=half, use_cache=False).loss
        (loss / 2).backward()
    model.step({"input_ids": tokens, "labels": tokens}, autocast=torch.bfloat16)
    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(dict(model.whole_gradients()), expected, rtol=0, atol=0)
    assert_same_step(model, plain, rows())


@pytest.mark.slow
def test_bfloat16_gathers_of_experts_that_run_one_by_one(tiny):
    sizes = "model.config.num_hidden_layers=1 model.config.experts_implementation=eager"
    passed(tiny(f"@mixtral {sizes} task=train task.steps=2 parallel=fsdp2 dtype=bfloat16"))


def adapted_in_bfloat16():
    """PEFT keeps the adapter in float32."""
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(small().bfloat16(), config)


@on_ranks("fsdp2")
def test_an_adapter_is_gathered_and_reduced_with_its_block(layout):
    plain, tokens = adapted_in_bfloat16(), rows()["input_ids"]
    model, calls = split(plain, {"data": 2, "zero": 3, "chunked_loss": False}), []
    run = fsdp._Collective.__call__
    fsdp._Collective.__call__ = lambda *call, **options: (calls.append(None), run(*call, **options))[1]
    model.step({"input_ids": tokens, "labels": tokens}, autocast=torch.bfloat16)
    # Two gathers and a reduction at most, for each of the two blocks and for the rest.
    assert 0 < len(calls) <= 3 * 3

    for half in tokens.chunk(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = plain(half, labels=half, use_cache=False).loss
        (loss / 2).backward()
    expected = {name: each.grad for name, each in plain.named_parameters() if each.requires_grad}
    torch.testing.assert_close(dict(model.whole_gradients()), expected, rtol=0, atol=0)

    model.module.get_base_model().model.layers[0].input_layernorm.weight.requires_grad_()
    with refused("input_layernorm.weight.*before parallelize"):
        model.step(rows())


@on_ranks("fsdp4_replicas2")
def test_replicas_each_hold_all_shards(layout):
    plain = small()
    model = split(plain, layout)
    assert_same_step(model, plain, rows(6), accumulate=2)
    shards = model.mesh.world.gather_objects(local(model.module.model.norm.weight.grad))
    assert [len(shard) for shard in shards] == [16] * 4
    assert shards[0].equal(shards[2]) and shards[1].equal(shards[3]) and not shards[0].equal(shards[1])


@pytest.mark.parametrize("layout", ["dp4_replicas2", "fsdp4_replicas3"])
def test_replicas_need_shards_to_divide(layout, tiny):
    fields = parallelx.Layout.from_name(layout).model_dump(include={"data", "zero", "replicas"})
    with refused("replicas"):
        tiny(" ".join(["gpt2", *(f"parallel.{key}={value}" for key, value in fields.items())]))


@on_ranks("dp2", "dp2_pp2")
def test_buckets_are_reduced_while_the_backward_runs(layout):
    averaging.BUCKET_BYTES, events, plain = 16_000, [], small(num_hidden_layers=4)
    buckets.Average = lambda bucket, group: (events.append(len(bucket)), averaging.Average(bucket, group))[1]
    # As at real sizes. Under a pipeline, the products of a few rows would wait for the end of the backward.
    deferred_weight_grads._ENOUGH_ROWS = 1
    model = split(plain, layout)
    first = model.module.model.layers[2 * model.mesh.pipeline.rank].input_layernorm

    def watch(_module, _inputs, output):
        if output.requires_grad:
            output.register_hook(lambda _: events.append("the stage's first layer"))

    first.register_forward_hook(watch)
    for _ in range(2):
        events.clear()
        assert_same_step(model, plain, rows(8))
    sizes = [event for event in events if isinstance(event, int)]
    assert sum(sizes) == sum(each.numel() > 0 for each in model.parameters()) > 2 * len(sizes)
    end = max(at for at, event in enumerate(events) if isinstance(event, str))
    assert sum(isinstance(event, int) for event in events[:end]) >= len(sizes) // 3, events
