"""Any loss gives one process's value and gradients, however the rows are divided."""

import numpy
import pytest
import torch
import transformers

from tests.parallelize import losses
from tests.parallelize.scripts import (
    EACH_AXIS,
    assert_same,
    assert_same_step,
    collate,
    may_run_whole,
    on_ranks,
    refused,
    rows,
    runs_whole,
    small,
    split,
)

USUAL = (None, losses.label_smoothing, losses.dpo, losses.contrastive)
ODD = (losses.own_loss_by_count, losses.own_loss_squared, losses.weighted_by_confidence)


@pytest.mark.slow
@pytest.mark.sample("tp2-", "pp2-", "fsdp2-")
@on_ranks(*EACH_AXIS, "dp2_tp2_pp2", "fsdp2_tp2_pp2")
def test_a_global_batch(layout):
    plain, batch = small(), collate([rows(4, 10), rows(2, 6, seed=2)]) | {"reference": torch.arange(6.0)}
    batch["labels"][1] = -100
    model = split(plain, layout)
    for loss_fn in (*USUAL, *ODD):
        for accumulate in (1, 2):
            assert_same_step(model, plain, batch, loss_fn, accumulate=accumulate)
    assert_same_step(model, plain, batch | {"output_hidden_states": True}, losses.contrastive, accumulate=2)
    # The blocks get no gradient, and are not decayed.
    assert_same_step(model, plain, batch | {"output_hidden_states": True}, losses.first_state_only, accumulate=2)


@pytest.mark.slow
@pytest.mark.sample("dp2-", "fsdp2_pp2-")
@on_ranks(*EACH_AXIS, "dp2_tp2_pp2", "fsdp2_pp2")
def test_local_batches_of_unequal_number_and_length(layout):
    plain = small()
    model = split(plain, layout, batches="local")
    for shapes in ([(3, 10), (1, 6)], [(2, 5), (4, 9)], [(0, 4), (2, 7)]):
        batches = [rows(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        whole = collate(batches)
        own = batches[model.data_rank] if model.data_size > 1 else whole
        for loss_fn in USUAL:
            assert_same_step(model, plain, whole, loss_fn, own=own, accumulate=2)
        gathered = model(**own, gather=True)
        assert_same(gathered.loss, plain(**whole).loss)
        assert_same(gathered.logits, plain(**whole).logits)
        if (output := model(**own)) is not None:
            assert_same(output.logits, plain(**own).logits)


@pytest.mark.sample("pp2-", "dp2-")
@on_ranks()
def test_a_given_count_of_items(layout):
    plain, batch = small(), rows() | {"num_items_in_batch": torch.tensor(72)}
    model = split(plain, layout)
    assert_same_step(model, plain, batch, accumulate=2)
    assert_same(model(**batch, gather=True).loss, plain(**batch).loss)


@pytest.mark.slow
@pytest.mark.sample("pp2-argument", "dp2-config", "tp2-config")
@on_ranks(*EACH_AXIS, "dp2_tp2_pp2", where=["argument", "config"])
def test_a_routers_loss_is_that_of_the_whole_batch(layout, where):
    settings = {"output_router_logits": True} if where == "config" else {"router_aux_loss_coef": 0.5}
    plain = small("mixtral", num_local_experts=4, **settings)
    option = {"output_router_logits": True} if where == "argument" else {}
    batches = [rows(3, 10), rows(1, 6, seed=2)]
    batches[0]["labels"][1] = -100
    batch = collate(batches) | option
    model = split(plain, layout, batch)
    assert_same_step(model, plain, batch, accumulate=2)
    output, expected = model(**batch, gather=True), plain(**batch)
    for name in ("loss", "aux_loss"):
        assert_same(output[name], expected[name], name, 3e-6)
    if model.data_size > 1:
        local = split(plain, layout, batch, batches="local")
        assert_same_step(local, plain, batch, own=batches[local.data_rank] | option)


@pytest.mark.sample("tp2-", "dp2-")
@on_ranks()
def test_the_loss_is_replaced_later(layout):
    def worst_token(logits, labels, vocab_size, **_):
        return (
            torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none").flatten().logsumexp(0)
        )

    plain, batch = small(), rows()
    model = split(plain, layout)
    assert_same_step(model, plain, batch, accumulate=2)
    model.loss_function = plain.loss_function = worst_token
    assert_same_step(model, plain, batch, accumulate=2)
    assert_same(model(**batch, gather=True).loss, plain(**batch).loss)


@on_ranks("pp2", "dp2")
def test_a_loss_that_does_not_shift_its_labels(layout):
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48, "dropout": 0.0}
    plain = small("bart", **sizes)
    assert_same_step(split(plain, layout), plain, rows(), accumulate=2)


@on_ranks("pp2", "fsdp2")
def test_a_loss_of_two_means_runs_whole(layout):
    plain = small("bert", transformers.AutoModelForPreTraining).eval()
    batch = rows() | {"next_sentence_label": torch.tensor([0, 1, 1, 0])}
    with runs_whole("not a mean"):
        assert_same_step(split(plain, layout, batch), plain, batch)


@on_ranks("dp2")
def test_a_tiny_term_of_the_whole_batch_does_not_slip_past(layout):
    class Penalised(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **options):
            output = super().forward(input_ids, labels=labels, **options)
            output.loss = output.loss + 1e-5 * output.logits.mean((0, 1)).square().sum()
            return output

    plain = Penalised(small().config)
    with runs_whole("not a mean"):
        assert_same_step(split(plain, layout), plain, rows())


@on_ranks()
def test_a_loss_with_a_parameter_of_its_own(layout):
    plain, temperature = small(), torch.nn.Parameter(torch.tensor(2.0))

    def tempered(output, batch):
        output.logits = output.logits / temperature
        return losses.label_smoothing(output, batch)

    total, count = tempered(plain(**rows()), rows())
    (expected,) = torch.autograd.grad(total / count, temperature)
    split(plain, layout).step(rows(), loss_fn=tempered, accumulate=2)
    assert_same(temperature.grad, expected)


@on_ranks()
def test_a_loss_that_reads_the_weights_is_refused(layout):
    model = split(small(), layout)

    def penalised(output, batch):
        squares = sum(each.square().sum() for each in model.parameters())
        return output.loss + (squares.to_local() if hasattr(squares, "to_local") else squares)

    with refused("other than through"):
        model.step(rows(), loss_fn=penalised)


@on_ranks("pp2", "fsdp2")
def test_an_error_in_the_loss_reaches_every_rank_and_spoils_nothing(layout):
    plain = small()
    model = split(plain, layout)
    with pytest.raises(KeyError, match="rewards"):
        model.step(rows(), loss_fn=lambda output, batch: batch["rewards"])
    with refused("one number"):
        model.step(rows(), loss_fn=lambda output, batch: output.logits)
    with refused("no labels"):
        model.step(rows() | {"labels": torch.full((4, 10), -100)})
    assert_same_step(model, plain, rows())


@pytest.mark.sample("pp2-", "fsdp2-")
@on_ranks()
def test_two_passes_draw_the_same_masks(layout):
    """A loss that is a sum gives the same either way, so its one pass is the reference."""
    model = split(small(attention_dropout=0.3), layout)

    def as_one_tensor(output, batch):
        total, count = losses.label_smoothing(output, batch)
        return total / count

    found = []
    for loss_fn in (losses.label_smoothing, as_one_tensor):
        model.streams.calls = 0
        loss = model.step(rows(), loss_fn=loss_fn, accumulate=2)
        found.append({"loss": loss} | {name: value.clone() for name, value in model.whole_gradients()})
    torch.testing.assert_close(*found)
    assert not model.step(rows(), loss_fn=as_one_tensor, accumulate=2).isclose(loss)


@on_ranks("pp2", "dp2")
def test_batch_norm_sees_all_rows(layout):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic")
    plain = transformers.ResNetForImageClassification(config)
    batch = {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.tensor([0, 1, 1, 0])}
    model = split(plain, layout, batch)
    with runs_whole("batch norm"):
        assert_same_step(model, plain, batch)
    with may_run_whole():
        assert_same_step(model, plain, batch, losses.own_loss_squared)
    torch.testing.assert_close(dict(model.placement.whole_buffers()), dict(plain.named_buffers()))
    assert_same_step(model.eval(), plain.eval(), batch)


@on_ranks("dp2")
def test_verify_leaves_the_gradients_of_parameters_in_the_loss(layout):
    model, temperature = split(small(), layout), torch.nn.Parameter(torch.tensor(2.0))

    def tempered(output, _batch):
        return (output.logits / temperature).square().mean()

    for earlier in (torch.tensor(7.0), None):
        temperature.grad = earlier
        model.verify(rows(), tempered).raise_unless_passed()
        assert temperature.grad is earlier and earlier in (7.0, None)
    model.step(rows(), tempered, loss_scale=4.0)
    expected = temperature.grad / 4
    model.verify(rows(seed=2), tempered)
    model.verify(rows(seed=2))
    model.clip_grad_norm_(None, loss_scale=4.0)
    assert_same(temperature.grad, expected)


@on_ranks("dp2")
def test_verify_follows_the_callers_autocast_and_not_its_grad_mode(layout):
    model, batch = split(small(), layout), rows()
    for context in (torch.autocast("cpu", torch.bfloat16), torch.no_grad(), torch.inference_mode()):
        with context:
            model.verify(batch).raise_unless_passed()


@on_ranks("pp2", "fsdp2")
def test_verify_says_on_every_rank_what_it_cannot_train_on(layout):
    model = split(small(), layout)
    with refused("no loss"):
        model.verify({"input_ids": rows()["input_ids"]})
    with refused("finite"):
        model.step(rows(), loss_scale=float("inf"))
    with torch.inference_mode():
        model.verify(rows(), accumulate=numpy.int64(2)).raise_unless_passed()
    with refused("frozen"):
        model.requires_grad_(False).verify(rows())
