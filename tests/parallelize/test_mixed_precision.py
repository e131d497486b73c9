"""FSDP gathers weights in autocast's dtype, whichever calls came before."""

import itertools

import torch

from tests.parallelize.scripts import on_ranks, rows, small, split


@on_ranks("fsdp2", "dp2_zero2")
def test_generating_and_forwards_in_any_order_and_dtype(layout):
    plain, tokens = small(tie_word_embeddings=False), rows(2, 6)["input_ids"]
    calls = {
        "forward": lambda model, **gather: model(input_ids=tokens, **gather).logits,
        "generate": lambda model, **_: model.generate(tokens, max_new_tokens=3, do_sample=False),
    }
    for first, second in itertools.permutations(calls):
        model = split(plain, layout)
        for is_mixed, name in itertools.product((True, False, True), (first, second)):
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
                torch.testing.assert_close(calls[name](model, gather=True), calls[name](plain))


@on_ranks("fsdp2")
def test_a_block_that_is_gathered_ahead_comes_in_16_bits(layout):
    """Under NCCL, each block starts the gather of the next."""
    plain, batch, seen = small(), rows(2, 6), []
    model = split(plain, layout)
    first, second = model.module.model.layers
    model.data_axis._sharded._next["model.layers.0"] = second
    for block in (first, second):
        block.mlp.up_proj.register_forward_hook(lambda layer, *_: seen.append(layer.weight.dtype))
    loss = model.step(batch, autocast=torch.bfloat16)
    assert seen == [torch.bfloat16] * 2
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(loss, plain(**batch).loss)
