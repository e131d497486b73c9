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
