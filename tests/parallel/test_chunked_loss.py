"""The loss that never holds the logits is the model's own."""

import pytest
import torch
import transformers

from parallelx.parallel.chunked_loss import cross_entropy
from tests.parallelize.scripts import assert_same, assert_same_step, on_ranks, rows, small, split
from tests.parallelize.test_axes import LargestTensor

SEQ2SEQ, MASKED = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForMaskedLM


def in_small_chunks():
    cross_entropy._CPU_ELEMENTS, cross_entropy._FEWEST_ROWS = 1, 7


@pytest.mark.sample("tp2-", "cp2-", "fsdp2-")
@on_ranks("single", "tp2", "cp2", "fsdp2")
def test_scales_caps_and_biases_are_kept_and_the_logits_are_not(layout):
    in_small_chunks()
    batch, vocabulary = rows(4, 80), {"vocab_size": 2001}
    for plain in [
        small("gemma2", final_logit_softcapping=0.7, head_dim=8, **vocabulary),
        small("cohere", logit_scale=0.3, **vocabulary),
        small("granite", logits_scaling=3.0, **vocabulary),
        small("bert", MASKED, **vocabulary).eval(),
        small("t5", SEQ2SEQ, d_ff=48, d_kv=8, num_decoder_layers=2, decoder_start_token_id=0, **vocabulary).eval(),
    ]:
        model = split(plain, layout)
        with LargestTensor() as largest:
            model.step(batch)
        assert largest.nbytes < 2 * 80 * 2001 * 4, type(plain)
        assert_same_step(model, plain, batch)


@on_ranks("single", "tp2")
def test_whatever_else_is_done_to_the_logits_is_right(layout):
    def in_place(logits):
        logits[..., 3] += 1
        return logits

    def stale(logits):
        halved = logits / 2
        logits.mul_(0)
        return halved

    for change in (in_place, stale, lambda logits: logits.flip(-1), lambda logits: logits * torch.arange(67.0) / 67):
        plain = small()
        plain.lm_head.register_forward_hook(lambda _module, _inputs, logits, change=change: change(logits))
        assert_same_step(split(plain, layout), plain, rows())


@on_ranks("tp2")
def test_counts_ignored_rows_and_bad_labels_are_as_in_torch(layout):
    plain, batch = small(), rows()
    model = split(plain, layout)
    assert_same_step(model, plain, batch | {"num_items_in_batch": torch.tensor(7)})
    batch["labels"][1:3] = -100
    assert_same_step(model, plain, batch, accumulate=4)
    batch["labels"][0, 1] = 67
    with pytest.raises(RuntimeError, match="out of bounds"):
        model.step(batch)


@on_ranks("tp2", dtype=[torch.bfloat16, torch.float16])
def test_sixteen_bits_are_as_exact_as_with_logits(layout, dtype):
    in_small_chunks()
    plain, batch, gradients = small(), rows(4, 40), []
    for chunked in (True, False):
        model = split(plain, {"tensor": 2, "chunked_loss": chunked})
        model.step(batch, autocast=dtype, loss_scale=1024)
        gradients.append(dict(model.whole_gradients())["lm_head.weight"])
    assert_same(*gradients, limit=2 * torch.finfo(dtype).eps)
