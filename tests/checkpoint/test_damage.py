"""A checkpoint that is not as it was saved is refused before it changes the model."""

import random
from pathlib import Path

import pytest
import torch

import parallelx
from parallelx.checkpoint import files
from parallelx.errors import UserError
from tests.checkpoint.test_folders import each_save, single, with_lora
from tests.parallelize.scripts import refused, rows


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def after_a_step(model):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    model.step(rows())
    optimizer.step()
    return optimizer


def flip_a_bit(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


@each_save
@pytest.mark.parametrize("build", [single, lambda: with_lora("q_proj")], ids=["full", "lora"])
def test_a_flipped_bit_or_a_lost_file_is_noticed_anywhere(save, build):
    model, draws = build(), random.Random(0)
    optimizer = after_a_step(model)
    save(model, "out", optimizer)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    tensors = sorted(Path("out").rglob("*.safetensors"))
    assert len(tensors) >= 3
    for path in [*tensors, Path("out/training/state.json")]:
        whole = path.read_bytes()
        for place in [-2, *draws.sample(range(len(whole)), 3)]:
            flip_a_bit(path, place)
            with pytest.raises(UserError):
                parallelx.load_checkpoint(model, "out", optimizer)
            path.write_bytes(whole)
        path.unlink()
        with pytest.raises(UserError):
            parallelx.load_checkpoint(model, "out", optimizer)
        path.write_bytes(whole)
    assert not any(parameter.any() for parameter in model.parameters())
    parallelx.load_checkpoint(model, "out", optimizer)


@each_save
def test_the_checksum_is_of_what_was_to_be_written(save, monkeypatch):
    model, write = single(), files.save_file
    with monkeypatch.context() as bad_disk:
        bad_disk.setattr(files, "save_file", lambda *a, **k: (write(*a, **k), flip_a_bit(a[1], -1)))
        save(model, "out")
    with refused("does not match its checksum"):
        parallelx.load_checkpoint(model, "out")


def test_equal_weights_make_equal_files():
    tensors = [("scalar", torch.tensor(1.0)), ("empty", torch.ones(0, 2)), ("é", torch.ones(2, 1).bfloat16().T)]
    written = set()
    for _ in range(12):
        files.write_tensors(Path("out"), "model", tensors)
        written.add(Path("out/model.safetensors").read_bytes())
    assert len(written) == 1
