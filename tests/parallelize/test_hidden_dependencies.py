"""Ways in which rows, ranks or steps depend on each other that a first batch need not show."""

import pytest
import torch
import transformers
from torch.nn import functional

import parallelx
from tests.parallelize.scripts import (
    SIZES,
    assert_same,
    assert_same_step,
    on_ranks,
    refused,
    rows,
    runs_whole,
    small,
    split,
)


def weighted_by_torch(logits, labels):
    return functional.cross_entropy(logits, labels, weight=logits.new_tensor([1.0, 1.0, 1.0, 9.0]))


def weighted_by_hand(logits, labels):
    weights = logits.new_tensor([1.0, 1.0, 1.0, 9.0])[labels]
    return (functional.cross_entropy(logits, labels, reduction="none") * weights).sum() / weights.sum()


@on_ranks("dp2", loss=[weighted_by_torch, weighted_by_hand])
def test_class_weights_of_a_rare_class(layout, loss):
    class Weighted(transformers.BertForSequenceClassification):
        def forward(self, input_ids, labels=None, **options):
            output = super().forward(input_ids, **options)
            return type(output)(loss=None if labels is None else loss(output.logits, labels), logits=output.logits)

    torch.manual_seed(0)
    plain = Weighted(transformers.BertConfig(**SIZES, num_labels=4)).eval()
    batch = {"input_ids": rows(8)["input_ids"], "labels": torch.tensor([0, 3, 3, 0, 0, 0, 0, 0])}
    model = split(plain, layout, batch)
    with runs_whole("not a mean"):
        assert_same_step(model, plain, batch)


@on_ranks("dp2")
def test_labels_that_are_shifted_already(layout):
    plain, batch = small(), rows()
    batch["shift_labels"] = functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    assert_same_step(split(plain, layout), plain, batch)


@on_ranks("dp2")
def test_rotary_positions_that_follow_the_longest_row(layout):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    plain, batch = small(max_position_embeddings=20, rope_parameters=rope).eval(), rows(4, 24)
    batch["position_ids"] = torch.arange(24).repeat(4, 1) % torch.tensor([[24], [24], [12], [12]])
    model, plain.config.use_cache = split(plain, layout), False
    with runs_whole("longest row"):
        assert_same_step(model, plain, batch)
    prompts = {
        "input_ids": batch["input_ids"],
        "attention_mask": (torch.arange(24) >= torch.arange(4)[:, None] * 5).long(),
    }
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True, "use_cache": True}
    with runs_whole("longest row"):
        assert_same(model.generate(**prompts, **options).logits[1], plain.generate(**prompts, **options).logits[1])


@on_ranks("dp2")
def test_a_table_that_is_as_long_as_the_last_batch(layout):
    def loss_fn(output, batch):
        return (output.logits[..., :4] * batch["table"]).sum(), len(output.logits)

    plain, table = small(), {"table": torch.arange(4.0)}
    model = split(plain, layout)
    for count in (6, 4):
        with runs_whole("table"):
            assert_same_step(model, plain, rows(count) | table, loss_fn)


@on_ranks("dp2", "pp2")
def test_a_table_that_is_as_long_as_the_first_batch(layout):
    plain, values = small(), torch.tensor([1.0, 2.0, 4.0, 8.0])
    model = split(plain, layout)

    def by_row(output):
        return output.logits.square().mean((1, 2))

    def looked_up(output, batch):
        return (by_row(output) * batch["table"][batch["domain"]]).sum(), len(output.logits)

    def normalised(output, batch):
        return (by_row(output) * batch["table"] / batch["table"].mean()).sum(), len(output.logits)

    def chosen(output, batch):
        return output.logits[..., batch["tokens"]].mean(-1).square().sum(), len(output.logits)

    def weighted(output, batch):
        return (by_row(output) * batch["table"]).sum(), len(output.logits)

    batch = rows() | {"table": values, "domain": torch.zeros(4, dtype=torch.long), "tokens": torch.arange(5, 9)}
    for loss_fn in (looked_up, normalised, chosen, weighted):
        assert_same_step(model, plain, batch, loss_fn, accumulate=2)
        assert model._training_step.was_joined == (loss_fn is not weighted)


@on_ranks("dp2", "tp2")
def test_the_parameters_of_a_loss_are_cleared_unscaled_and_compared(layout):
    plain, batch = small(), rows()
    model, (ours, expected) = split(plain, layout), (torch.ones((), requires_grad=True) for _ in range(2))
    (plain(**batch).logits * expected).square().mean().backward()
    for _ in range(2):
        model.step(batch, lambda output, _: (output.logits * ours).square().mean(), loss_scale=1024.0)
        model.clip_grad_norm_(None, loss_scale=1024.0)
        assert_same(ours.grad, expected.grad)
    ours.data += model.mesh.world.rank
    with refused("differ between the ranks"):
        model.step(batch, lambda output, _: (output.logits * ours).square().mean())


@on_ranks("fsdp2")
def test_hooks_on_sharded_parameters_run(layout):
    plain, module = small(), small()
    for each in (plain, module):
        each.model.norm.weight.register_hook(lambda gradient: gradient * 0.5)
    model = parallelx.parallelize(module, layout, rows(), device="cpu")
    for each in (plain, module):
        each.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: gradient * (torch.arange(32) < 5))
    assert_same_step(model, plain, rows())


@on_ranks("tp2")
def test_a_hook_between_split_layers_is_refused(layout):
    model = split(small(), layout)
    model.module.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, output: output.flip(-1))
    with refused("act_fn"):
        model.step(rows())


@on_ranks("dp2")
def test_extra_comes_back_as_each_rank_gave_it(layout):
    model = split(small(), layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    state = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], 0.1).state_dict()
    parallelx.save_checkpoint(model, "out", optimizer, extra={"scheduler": state, "position": model.data_rank})
    extra = parallelx.load_checkpoint(model, "out", optimizer)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5], 0.1)
    scheduler.load_state_dict(extra["scheduler"])
    optimizer.step()
    scheduler.step()
    assert (extra["position"], optimizer.param_groups[0]["lr"]) == (model.data_rank, pytest.approx(0.1))
