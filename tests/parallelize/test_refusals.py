"""What would treat one rank's part as the whole stops, with its fix."""

import contextlib
import copy
import os
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
import transformers

import parallelx
from parallelx.errors import OutOfStep
from parallelx.parallel.comm import together
from tests.parallelize.scripts import assert_same, assert_same_step, on_ranks, refused, rows, small, split


def assert_same_updates(model, plain, optimizers):
    for _ in range(2):
        assert_same_step(model, plain, rows())
        for optimizer in optimizers:
            optimizer.step()


@on_ranks()
def test_an_optimizer_from_before_the_split(layout):
    plain, original = small(), small()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (plain, original)]
    with_state = torch.optim.Adagrad(original.parameters())
    model = parallelx.parallelize(original, layout, rows(), device="cpu")
    if layout == "fsdp2":
        with refused("Build it after parallelize"):
            optimizers[1].step()
        return
    assert_same_updates(model, plain, optimizers)
    parallelx.save_checkpoint(model, "out", optimizers[1])
    parallelx.load_checkpoint(model, "out", optimizers[1])
    assert_same_updates(model, plain, optimizers)
    if layout == "tp2":
        with refused("state for the unsplit"):
            with_state.step()


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data -= group["lr"] * self.direction(parameter, group)

    def direction(self, parameter, group):
        return parameter.grad.tanh()


class Normalised(Lion):
    def direction(self, parameter, group):
        return parameter.grad / torch.stack([each.grad.norm() for each in group["params"]]).norm()


@on_ranks("tp2", "pp2")
def test_optimizers_that_need_more_than_a_rank_has(layout):
    plain = small()
    model = split(plain, layout)

    def matrices(each):
        return [value for name, value in each.named_parameters() if value.ndim == 2 and "layers" in name]

    assert_same_updates(model, plain, [Lion(matrices(each), 0.01) for each in (plain, model)])
    by_matrix = [torch.optim.Muon, torch.optim.Adafactor, transformers.optimization.Adafactor]
    for kind in [Normalised, *by_matrix * (layout == "tp2")]:
        with refused("needs whole matrices"):
            kind(matrices(model), **{"lr": 0.0} if kind is not by_matrix[2] else {}).step()
    if layout == "pp2":
        assert_same_updates(model, plain, [torch.optim.Adafactor(matrices(each)) for each in (plain, model)])


@on_ranks("tp2", "pp2")
def test_a_share_cannot_escape(layout):
    plain = small()
    model = split(plain, layout)
    model.step(rows())
    # As under torchrun, which Trainer's arguments ask for.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    for cause, call in [
        ("model.clip_grad_norm_", lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)),
        ("save_checkpoint", model.state_dict),
        ("save_checkpoint", model.module.model.state_dict),
        ("load_checkpoint", lambda: model.module.load_state_dict(plain.state_dict(), strict=False)),
        ("one rank's shard of the model", lambda: model.module.save_pretrained("share")),
        ("cannot be resized", lambda: model.module.resize_token_embeddings(70)),
        ("Copy it before", lambda: copy.deepcopy(model)),
        ("Copy it before", lambda: copy.deepcopy(model.module.model)),
        ("model.step", lambda: torch.nn.parallel.DistributedDataParallel(model.module)),
        ("model.step", lambda: transformers.Trainer(model, transformers.TrainingArguments("out", use_cpu=True))),
        ("split already", lambda: parallelx.parallelize(model.module, layout, rows())),
    ]:
        with refused(cause):
            call()
    assert_same_step(model, plain, rows())


@on_ranks("tp2", change=["head", "forward", "hook"])
def test_a_change_to_the_split_layers(layout, change):
    model = split(small(), layout)
    layer = model.module.model.layers[0].mlp.up_proj
    if change == "head":
        model.module.lm_head = torch.nn.Linear(32, 5)
    elif change == "forward":
        layer.forward = lambda input: input @ layer.weight.T
    else:
        layer.register_forward_hook(lambda _, __, output: output.softmax(-1))
    for call in (model, model.module):
        with refused("changed after the model was split"):
            call(**rows())


@on_ranks("pp2", "dp2", "fsdp2")
def test_backward_where_nothing_is_recorded(layout):
    model = split(small(), layout)
    for output in (model(**rows(), gather=True), model.module(**rows())):
        with refused("model.step"):
            (output.loss + torch.ones((), requires_grad=True)).backward()
    assert f"{output.loss:.1f}" == f"{output.loss.item():.1f}"
    head = torch.nn.Linear(67, 1)
    head(output.logits.detach()).sum().backward()
    with refused("requires a gradient"):
        model.step(rows() | {"weights": torch.ones(4, requires_grad=True)})


@on_ranks("pp2")
def test_another_stages_weights_are_not_zeros(layout):
    model = split(small(), layout)
    layers = model.module.model.layers
    assert layers[1 - dist.get_rank()].mlp.up_proj.weight.isnan().all()
    with refused("another pipeline stage"):
        model.module.model(rows()["input_ids"])
    with refused("Add it to example_inputs"):
        model(inputs_embeds=torch.ones(4, 10, 32))


@on_ranks("pp2", "fsdp2")
def test_layer_drop(layout):
    plain = small("opt", layerdrop=0.5, ffn_dim=48, word_embed_proj_dim=32)
    model = split(plain, layout)
    with refused("LayerDrop"):
        model.step(rows())
    assert_same_step(model.eval(), plain.eval(), rows())


@on_ranks("tp2", "dp2")
def test_ranks_that_do_different_things(layout):
    plain, rank = small(), dist.get_rank()
    model = split(plain, layout)
    with refused("different batches"):
        model.step({name: value.roll(rank, 0) for name, value in rows().items()})
    with refused("different batches"):
        model(**rows(), logits_to_keep=rank)
    with pytest.raises(OutOfStep, match="different calls"):
        model.step(rows()) if rank else model(**rows())
    with pytest.raises(OutOfStep, match="different calls"):
        model.whole_parameters() if rank else model.whole_gradients()
    assert_same(model(**rows(), gather=True).loss, plain(**rows()).loss)
    if rank:
        torch.optim.SGD(model.parameters()).step()
    with pytest.raises(OutOfStep, match="GradScaler"):
        model.step(rows())


@on_ranks("fsdp2")
def test_ranks_that_gather_different_blocks(layout):
    model = split(small(num_hidden_layers=3), layout)
    skipped = model.module.model.layers[dist.get_rank()]
    type(skipped).__call__ = lambda self, states, *args, **kwargs: (
        states if self is skipped else torch.nn.Module.__call__(self, states, *args, **kwargs)
    )
    with pytest.raises(OutOfStep, match="different collectives"):
        model.step(rows())


@on_ranks("tp2")
def test_tensor_ranks_must_have_the_same_rows(layout):
    model = split(small(), layout, batches="local")
    assert (model.data_rank, model.data_size) == (0, 1)
    with refused("model.data_size"):
        model.step(rows(seed=dist.get_rank()))
    with refused("different inputs"):
        model.module(**rows(seed=dist.get_rank()))
    with refused("only one rank's heads"):
        model(**rows(), output_attentions=True)


@on_ranks("tp2")
def test_batches_are_compared_in_whatever_form_they_come(layout):
    plain, batch = small(), rows(1)
    model = split(plain, layout)
    odd = {"column": batch["input_ids"][:, 0], "sparse": torch.eye(2).to_sparse(), "names": numpy.array([None])}
    assert_same_step(model, plain, batch | odd)
    for weights in (numpy.full(1, dist.get_rank()), numpy.float32(dist.get_rank())):
        with refused("different batches"):
            model.step(batch | {"weights": weights})


@on_ranks("dp2", "pp2")
def test_a_frozen_model_does_not_drop_the_gradient_of_its_inputs(layout):
    prompt = torch.ones(4, 10, 32, requires_grad=True)
    model = split(small().requires_grad_(False), layout, {"inputs_embeds": prompt})
    with refused("records no gradients"):
        (model(inputs_embeds=prompt, gather=True).logits.sum() + prompt.sum()).backward()
    # Every data rank has the whole model, whose own call does record this gradient.
    with refused("records no gradients") if layout == "pp2" else contextlib.nullcontext():
        (model.module(inputs_embeds=prompt).logits.sum() + prompt.sum()).backward()


@on_ranks("ep2", "fsdp2")
def test_a_call_of_the_module_that_needs_the_other_ranks(layout):
    plain, rank = small("mixtral", num_local_experts=4), dist.get_rank()
    model, own = split(plain, layout), rows(seed=rank)
    for meanwhile in (dist.barrier, lambda: assert_same_step(model, plain, rows())):
        if rank == 0:
            with mock.patch.object(together, "PATIENCE_SECONDS", 0.1), refused("Call it on every rank"):
                model.module(**own)
        meanwhile()
    assert_same(model.module(**own).logits, plain(**own).logits)
    if layout == "fsdp2":
        with refused("only in a call of the whole model"):
            model.get_input_embeddings()(own["input_ids"])


def test_arguments_of_the_wrong_kind():
    model = split(small(), {})
    for cause, call in [
        ("transformers or PEFT model", lambda: parallelx.parallelize(torch.nn.Linear(2, 2), {}, rows())),
        ("tensors", lambda: parallelx.parallelize(small(), {"tensors": 2}, rows())),
        ("example_inputs is a dict", lambda: parallelx.parallelize(small(), {}, rows()["input_ids"])),
    ]:
        with refused(cause):
            call()
    for call in (model.step, model.verify):
        for cause, options in [("autocast='bf16'", {"autocast": "bf16"}), ("loss_fn=2", {"loss_fn": 2})]:
            with refused(cause):
                call(rows(), **options)
    with refused("no rows"):
        model.verify({})
    with refused("loss_scale=0"):
        model.step(rows(), loss_scale=0)
