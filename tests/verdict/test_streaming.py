"""A plain model that holds one block at a time."""

import gc
import weakref

import torch

from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.spool import Spool
from parallelx.verdict.reference.streaming import Streamer
from tests.parallelize.scripts import assert_same, rows, small


def test_a_streamed_model_has_the_plain_gradients_and_is_freed(tmp_path):
    plain, batch, model = small(), rows(), small().to("meta")
    model.model.rotary_emb = plain.model.rotary_emb
    spool = Spool(ReferenceBudget("cpu", "float32"), tmp_path)
    streamer = Streamer(model, lambda name: plain.get_parameter(name).detach(), torch.device("cpu"), spool)
    with streamer.running():
        model(**batch).loss.backward()
    plain(**batch).loss.backward()
    gradients = streamer.take_gradients(1.0)
    for name, parameter in plain.named_parameters():
        assert_same(gradients[name], parameter.grad, name)

    embedding = weakref.ref(model.get_input_embeddings().weight)
    del model, streamer
    gc.collect()
    assert embedding() is None


def test_neither_weights_nor_each_micro_batchs_gradient_are_written(tmp_path):
    def written():
        return sum(file.stat().st_size for file in tmp_path.iterdir())

    plain, batch = small(intermediate_size=2048), rows(1, 4)
    model = small(intermediate_size=2048).to("meta")
    model.model.rotary_emb = plain.model.rotary_emb
    no_room = Spool(ReferenceBudget("cpu", "float32", limit_bytes=1), tmp_path)
    streamer = Streamer(model, lambda name: plain.get_parameter(name).detach(), torch.device("cpu"), no_room)
    for _ in range(3):
        with streamer.running():
            loss = model(**batch).loss
        assert written() in (0, sum(each.nbytes for each in plain.parameters()))
        loss.backward()
        plain(**batch).loss.backward()
    assert written() == sum(each.nbytes for each in plain.parameters())
    for name, gradient in streamer.take_gradients(1.0).items():
        assert_same(gradient, plain.get_parameter(name).grad, name)
