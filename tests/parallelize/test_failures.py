"""An exception on one rank is raised on all, and the script goes on as if the call had not been made."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import parallelx
from parallelx.errors import OutOfStep
from parallelx.parallel.comm import recovery
from parallelx.parallel.comm.shared_memory import SharedMemory
from tests.parallelize.scripts import (
    EACH_AXIS,
    assert_same,
    assert_same_step,
    may_run_whole,
    on_ranks,
    refused,
    rows,
    small,
    split,
)


class Planted(Exception):
    pass


class Fault:
    """Raises on one rank, in a chosen forward or backward of the model's norms."""

    def __init__(self, model):
        self._left, self._when = -1, None
        for name, module in model.named_modules():
            if name.endswith("input_layernorm"):
                module.__class__ = self._watched(type(module))

    @contextlib.contextmanager
    def raising(self, rank, when, skip=0):
        self._left, self._when = skip if dist.get_rank() == rank else -1, when
        with pytest.raises(Planted, match=f"on rank {rank}"):
            yield
        self._left = -1
        dist.barrier()

    def _watched(self, kind):
        """A hook would make the context axis leave the block whole."""
        return type(kind.__name__, (kind,), {"forward": lambda *args: self._watch(kind.forward(*args))})

    def _watch(self, output):
        self._count("forward")
        if output.requires_grad:
            self._count("training")
            output.register_hook(lambda _: self._count("backward"))
        return output

    def _count(self, when):
        if when == self._when:
            self._left -= 1
            if self._left == -1:
                raise Planted(f"on rank {dist.get_rank()}")


def faulty(layout, **options):
    plain = small("mixtral" if "ep" in str(layout) else "llama", num_hidden_layers=4, tie_word_embeddings=True)
    model = split(plain, layout, **options)
    return plain, model, Fault(model.module)


def fail_in_every_call(layout):
    plain, model, fault = faulty(layout)
    batch, prompts, ranks = rows(8), rows(4)["input_ids"], (0, dist.get_world_size() - 1)
    for rank, when in itertools.product(ranks, ("forward", "training", "backward")):
        with fault.raising(rank, when, skip=1):
            model.step(batch, accumulate=2)
        assert not dict(model.whole_gradients())
        assert_same_step(model, plain, batch)
    for rank in ranks:
        with fault.raising(rank, "forward", skip=1):
            model(**batch)
        with fault.raising(rank, "forward", skip=2):
            model.generate(prompts, max_new_tokens=4, eos_token_id=1000)
        with fault.raising(rank, "backward"):
            model.verify(batch)
        if not model.divides_rows:
            with fault.raising(rank, "backward", skip=1):
                (2 * model(**batch).loss).backward()
        if model.plan.divides_weights and model.data_size == 1:
            with fault.raising(rank, "forward"):
                model.module(**batch)
    assert_same(*(each.generate(prompts, max_new_tokens=3) for each in (model, plain)))
    assert_same_step(model, plain, batch)


@pytest.mark.sample("tp2-", "pp2-", "fsdp2-", "ep2-", "dp2_pp2-")
@on_ranks(*EACH_AXIS, "ep2", "cp2", "tp2_sp", "dp2_pp2", "fsdp4_replicas2", "tp2_pp2", "pp3")
def test_an_exception_on_one_rank(layout):
    fail_in_every_call(layout)


@pytest.mark.slow
@on_ranks("pp2", schedule=["interleaved", "zbv"])
def test_an_exception_in_any_schedule_over_gloo(layout, schedule):
    with mock.patch.object(SharedMemory, "connect", return_value=None):
        fail_in_every_call({"pipeline": 2, "schedule": schedule})


@on_ranks("pp2")
def test_what_only_one_stage_can_see(layout):
    plain, batch = small(), rows()
    model = split(plain, layout)
    with pytest.raises(IndexError), may_run_whole():
        model.step(batch | {"input_ids": batch["input_ids"] + 1000})
    with refused("no loss"):
        model.step({"input_ids": batch["input_ids"]})
    with refused("not a number of micro-batches"):
        model.step(batch, accumulate=dist.get_rank())

    def allowed(*_):
        raise type("Local", (Exception,), {})("cannot be pickled")

    with pytest.raises(Exception, match="cannot be pickled"):
        model.generate(batch["input_ids"], prefix_allowed_tokens_fn=allowed if dist.get_rank() else lambda *_: [5])
    assert_same_step(model, plain, batch)

    embeddings = {"inputs_embeds": torch.randn(2, 5, 32)}
    for each in (model, split(plain, layout, embeddings)):
        with refused("Pass input_ids"):
            each.generate(**embeddings, max_new_tokens=3)
    assert_same(each(**embeddings, gather=True).logits, plain(**embeddings).logits)


@on_ranks("tp2")
def test_a_save_or_a_load_that_fails_on_one_rank(layout):
    model = split(small(attention_dropout=0.5, resid_pdrop=0.5), layout)
    parallelx.save_checkpoint(model, "out")
    for call in (parallelx.save_checkpoint, parallelx.start_checkpoint, parallelx.load_checkpoint):
        with pytest.raises(TypeError):
            call(model, 3 if dist.get_rank() else "out")
    parallelx.load_checkpoint(model, "out")
    model.verify(rows()).raise_unless_passed()


@on_ranks("dp2")
def test_a_decoding_loop_that_no_longer_asks_whether_to_end(layout):
    model = split(small(), layout)
    with (
        mock.patch.object(transformers.GenerationMixin, "_sample", lambda _, tokens, **__: tokens),
        refused("_has_unfinished_sequences"),
    ):
        model.generate(rows()["input_ids"], do_sample=True, max_new_tokens=2)


def recover_under_nccl(layout):
    """For tests/gpu. A pipeline and the replicated data axis stay in step."""
    plain, model, fault = faulty(layout, device="auto")
    batch = {name: value.to(model.mesh.device) for name, value in rows(8).items()}
    plain.to(model.mesh.device)
    # An exception in a backward aborts the simulated device's process.
    for rank, when in itertools.product((0, dist.get_world_size() - 1), ("forward", "training")):
        with fault.raising(rank, when, skip=1):
            model.step(batch)
        assert_same_step(model, plain, batch)
    with fault.raising(0, "forward", skip=1):
        model(**batch)
    assert_same_step(model, plain, batch)


def lose_a_rank_under_nccl():
    """For tests/gpu. The hosts meet, as they do where the other rank has only queued its collective."""
    model = split(small(), "tp2", device="auto")
    with refused("no labels"):
        model.step(rows() | {"labels": torch.full((4, 10), -100)})
    model.step(rows())
    group = model.mesh.world.process_group
    ahead = group._get_sequence_number_for_group() + dist.get_rank()
    with (
        mock.patch.object(type(group), "_get_sequence_number_for_group", lambda _: ahead),
        pytest.raises(Planted, match="End the script"),
        recovery.failing_together(model.mesh.world),
    ):
        if dist.get_rank() == 0:
            raise Planted
    with pytest.raises(OutOfStep, match="End the script"):
        model.step(rows())
