"""Checkpoints that all ranks write at once, in the background."""

import itertools
import json
import math
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import parallelx
from parallelx.checkpoint import files, shards, state
from parallelx.models.cut import Chunk, Cut, Shard
from tests.helpers import finish, start
from tests.parallelize.scripts import on_ranks, refused, rows, run_on_ranks, small, split


def trained(layout, kind="llama", **sizes):
    model = split(small(kind, **sizes), layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    advance(model, optimizer)
    return model, optimizer


def advance(model, optimizer):
    model.step(rows())
    optimizer.step()


def everything(model, optimizer):
    """Gathered by collectives, which share no code with the shards."""
    found = dict(model.whole_parameters())
    for key in ("exp_avg", "exp_avg_sq"):
        moments = model.placement.whole(lambda _, parameter, key=key: optimizer.state[parameter][key])
        found |= {f"{key}.{name}": value.clone() for name, value in moments}
    return found


def assert_loads(folder, layout, expected, **model):
    resumed = trained(layout, **model)
    advance(*resumed)
    parallelx.load_checkpoint(resumed[0], folder, resumed[1])
    torch.testing.assert_close(everything(*resumed), expected, rtol=0, atol=0)
    return resumed[0]


@settings(max_examples=200, deadline=None)
@given(st.lists(st.lists(st.integers(0, 7), max_size=9), min_size=1, max_size=3), st.integers(0, 1), st.integers(1, 3))
def test_the_disjoint_chunks_of_any_cut_tile_the_whole(held, dim, data_ranks):
    cut, whole = Cut.of_indices(dim, 8, [*held, range(8)]), torch.arange(64.0).view(8, 8)
    writes = torch.zeros(8, 8)
    for rank in (rank for rank, ranges in enumerate(cut.ranges) if ranges):
        parts = cut.take(whole, rank).chunk(data_ranks)
        for first, part in zip(itertools.accumulate(map(len, parts), initial=0), parts, strict=False):
            shard = Shard((8, 8), Chunk((first, 0), part), cut, rank)
            assert sum(chunk.values.numel() for chunk in shard.chunks()) == part.numel()
            assert all(chunk.within(whole).equal(chunk.values) for chunk in shard.chunks())
            for chunk in shard.chunks(disjoint=True):
                assert chunk.within(whole).equal(chunk.values)
                chunk.within(writes).add_(1)
    assert (writes == 1).all()


@on_ranks("fsdp2_tp2")
def test_each_value_is_written_once_and_read_under_any_layout(layout):
    # Fused weights, a key/value head on several ranks, a tie across stages, and rows that do not divide.
    sizes = {"kind": "phi3", "num_key_value_heads": 1, "tie_word_embeddings": True}
    files.FILE_BYTES = 2**14
    for first, second in itertools.pairwise([layout, "dp2_pp2", "tp4", {"data": 4, "zero": 3, "replicas": 2}, layout]):
        model, optimizer = trained(first, **sizes)
        expected = everything(model, optimizer)
        parallelx.start_checkpoint(model, "out", optimizer).wait()
        paths = list(Path("out").glob("training/*/*.safetensors"))
        assert {path.name[:9] for path in paths} == {f"rank{rank:05}" for rank in range(4)}
        written = sum(value.numel() for path in paths for value in load_file(path).values())
        assert written == sum(value.numel() for value in expected.values())
        resumed = assert_loads("out", second, expected, **sizes)

    weights = {name: torch.zeros_like(value) for name, value in resumed.whole_parameters()}
    dcp.load(weights, storage_reader=dcp.HuggingFaceStorageReader("out/training/model"), no_dist=True)
    torch.testing.assert_close(weights, {name: expected[name] for name in weights}, rtol=0, atol=0)
    resumed.save_pretrained("out")
    plain = transformers.AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(dict(plain.named_parameters()), weights, rtol=0, atol=0)


@pytest.mark.slow
@on_ranks("fsdp2")
def test_saves_in_the_background(layout):
    for case in (training_goes_on, a_failure_is_raised_everywhere, damage_is_named, no_disk_is_shared):
        case(layout, *trained(layout))


def training_goes_on(layout, model, optimizer):
    parallelx.save_checkpoint(model, "out", optimizer)
    assert json.loads(Path("out/training/state.json").read_text())["format"] == 2
    assert len(list(Path("out/training/optimizer").glob("rank*"))) == 2
    write, may_write = shards.write_file, threading.Event()
    shards.write_file = lambda *args, **options: (may_write.wait(60), write(*args, **options))
    advance(model, optimizer)
    expected = everything(model, optimizer)
    pending = parallelx.start_checkpoint(model, "out", optimizer)
    advance(model, optimizer)
    assert not pending.done()
    assert Path("out/model.safetensors").exists()
    dist.barrier()
    may_write.set()
    assert_loads("out", "tp2", expected)
    assert pending.done()
    assert not Path("out/model.safetensors").exists(), "from_pretrained would load the earlier save"

    buffers = dict(state._WRITERS[model]._buffers)
    parallelx.start_checkpoint(model, "out", optimizer).wait()
    assert all(state._WRITERS[model]._buffers[path] is buffer for path, buffer in buffers.items())
    shards.write_file = write


def a_failure_is_raised_everywhere(layout, model, optimizer):
    expected, write = everything(model, optimizer), shards.write_file
    parallelx.start_checkpoint(model, "out", optimizer).wait()
    advance(model, optimizer)

    def full(*_, **__):
        raise OSError("No space left on device")

    shards.write_file = full if dist.get_rank() == 1 else write
    pending = parallelx.start_checkpoint(model, "out", optimizer)
    if dist.get_rank() == 0:
        with refused("No space left"):
            pending.wait()
    # Rank 1 has not heard of it.
    with refused("No space left"):
        parallelx.start_checkpoint(model, "other")
    with refused("No space left"):
        parallelx.save_checkpoint(model, "out", optimizer)
    shards.write_file = write
    assert_loads("out", layout, expected)
    assert not any(Path().glob(".*partial*"))


def damage_is_named(layout, model, optimizer):
    parallelx.start_checkpoint(model, "out", optimizer).wait()
    advance(model, optimizer)
    before = everything(model, optimizer)
    if dist.get_rank() == 0:
        next(Path("out/training/optimizer").glob("rank00001*")).unlink()
    with refused("has lost a file"):
        parallelx.load_checkpoint(model, "out", optimizer)
    torch.testing.assert_close(everything(model, optimizer), before, rtol=0, atol=0)
    with refused("another model"):
        parallelx.load_checkpoint(split(small(intermediate_size=64), layout), "out")


def no_disk_is_shared(layout, model, optimizer):
    rank, expected = dist.get_rank(), everything(model, optimizer)
    os.mkdir(f"machine{rank}")
    os.chdir(f"machine{rank}")
    with pytest.warns(UserWarning, match="Not every rank sees"):
        parallelx.start_checkpoint(model, "out", optimizer).wait()
    assert Path("out/training/optimizer/rank00000-000.safetensors").exists() == (rank == 0)
    with refused("1 of 2 ranks cannot read.*Rank 1 says: There is no folder out"):
        parallelx.load_checkpoint(model, "out", optimizer)
    if rank == 1:
        shutil.copytree("../machine0/out", "out")
    assert_loads("out", "pp2", expected)
    advance(model, optimizer)
    parallelx.save_checkpoint(model, "out", optimizer)
    with refused("different checkpoints"):
        parallelx.load_checkpoint(model, "out", optimizer)


def killed_in_the_second_save():
    model, optimizer = trained("tp2")
    expected = everything(model, optimizer)
    parallelx.start_checkpoint(model, "out", optimizer).wait()
    advance(model, optimizer)

    def die_after_one_file(_):
        # Rank 0 has the time to finish its own files.
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == 1:
        torch.save(expected, "expected.pt")
        shards.flush_to_disk = die_after_one_file
    parallelx.start_checkpoint(model, "out", optimizer).wait()


@pytest.mark.slow
def test_a_kill_in_the_middle_leaves_the_earlier_checkpoint_whole(tmp_path):
    with pytest.raises(AssertionError, match="rank 1 was killed"):
        run_on_ranks(__name__, "killed_in_the_second_save", 2, tmp_path)
    assert any(tmp_path.glob(".out.partial*/training/model/rank00001*"))
    model = assert_loads(tmp_path / "out", "single", torch.load(tmp_path / "expected.pt"))
    parallelx.start_checkpoint(model, tmp_path / "out").wait()
    assert not any(tmp_path.glob(".out.partial*"))


SCRIPT_THAT_JUST_ENDS = """
import os, socket, sys, time
import torch.distributed as dist
import parallelx.api.parallelize
from parallelx.checkpoint import shards
from tests.parallelize.scripts import small, split

with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
# Two pairs of ranks from one import. The second pair's disk is full.
for is_full in (False, True):
    children = []
    for rank in range(2):
        if not (child := os.fork()):
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            write = shards.write_file

            def late(*args, **options):
                time.sleep(1)
                if is_full and rank == 1:
                    raise OSError("No space left on device")
                write(*args, **options)

            shards.write_file = late
            parallelx.start_checkpoint(split(small(), "dp2"), f"full={is_full}")
            dist.destroy_process_group()
            sys.exit()
        children.append(child)
    print("statuses", [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children], flush=True)
"""


@pytest.mark.slow
def test_the_exit_waits_for_a_save_and_fails_if_it_does(tmp_path):
    _, output = finish(start(["-c", SCRIPT_THAT_JUST_ENDS], tmp_path))
    assert [line for line in output.splitlines() if "statuses" in line] == ["statuses [0, 0]", "statuses [1, 1]"], (
        output
    )
    assert "No space left" in output
    assert [path.name for path in tmp_path.iterdir()] == ["full=False"]
    saved = shards.open_tensors(tmp_path / "full=False", "model")
    assert sum(map(math.prod, saved.shapes.values())) == small().num_parameters()
