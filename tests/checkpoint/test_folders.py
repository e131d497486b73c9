"""What a save keeps of the folder that it replaces, and what a load notices in one. One rank shows all of it."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import parallelx
from parallelx.checkpoint import files, replacing
from parallelx.models.stored import StoredWeights
from tests.parallelize.scripts import assert_same, refused, rows, small, split

pytestmark = pytest.mark.filterwarnings("error:.*are left out")


def in_shards(model, folder, optimizer=None):
    parallelx.start_checkpoint(model, folder, optimizer).wait()


each_save = pytest.mark.parametrize("save", [parallelx.save_checkpoint, in_shards])


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def single(**settings):
    return split(small(**settings), "single")


def with_lora(*targets, name="default"):
    import peft

    return split(peft.get_peft_model(small(), peft.LoraConfig(target_modules=list(targets)), name), "single")


def load(folder):
    return parallelx.parallelize(folder, "single", rows(), device="cpu")


def assert_same_weights(model, other):
    torch.testing.assert_close(dict(model.whole_parameters()), dict(other.whole_parameters()), rtol=0, atol=0)


def test_several_files_of_weights_replace_one(monkeypatch):
    model = single()
    model.save_pretrained("out")
    assert load_file("out/model.safetensors").keys() == model.placement.places.keys()
    monkeypatch.setattr(files, "FILE_BYTES", 2**14)
    model.save_pretrained("out")
    assert not Path("out/model.safetensors").exists()
    assert_same_weights(load("out"), model)


@each_save
@pytest.mark.parametrize("can_exchange", [True, False])
def test_the_users_files_are_kept(save, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(replacing, "_RENAME_EXCHANGE", 2**20)
    model, mine = single(), ["tokenizer.json", "model_ema.safetensors", "training/train.py", "notes/a/b.txt"]
    save(model, "out")
    for path in (Path("out", name) for name in mine):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    Path("out/data").symlink_to("../missing")
    with open("out/train.log", "w") as log:
        save(model, "out")
        log.write("later")
    assert [Path("out", name).read_text() for name in [*mine, "train.log"]] == [*["mine"] * len(mine), "later"]
    assert os.readlink("out/data") == "../missing"
    assert os.listdir() == ["out"]
    assert_same_weights(load("out"), model)


def test_a_file_that_is_added_while_the_folders_are_exchanged_is_kept(monkeypatch):
    model, exchange = single(), replacing._exchange
    in_shards(model, "out")
    monkeypatch.setattr(replacing, "_exchange", lambda *folders: (Path("out/late").touch(), exchange(*folders)))
    in_shards(model, "out")
    assert Path("out/late").exists()


@pytest.mark.parametrize("name", ["thesis.tex", "config.json"])
def test_a_folder_of_other_files_is_not_replaced(name):
    Path(name).write_text('{"lr": 1}')
    with refused("other than a checkpoint"):
        single().save_pretrained(".")
    assert Path(name).read_text() == '{"lr": 1}'


@each_save
def test_the_working_folder_takes_one_save_after_another(save):
    model = single()
    save(model, ".")
    save(model, ".")
    assert Path("config.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default", "mine"])
def test_an_adapters_shards_replace_its_own_export_and_no_other(name):
    model = with_lora("q_proj", name=name)
    for folder in ("run", "run/best"):
        model.save_pretrained(folder)
    in_shards(model, "run")
    assert [path.parts[1] for path in Path("run").rglob("adapter_model.*")] == ["best"]


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (in_shards, "pytorch_model.bin"),
        (in_shards, "model.safetensors"),
        (parallelx.save_checkpoint, "adapter_model.safetensors"),
    ],
)
def test_no_save_removes_weights_that_another_program_wrote(save, name):
    small().save_pretrained("out")
    before = Path("out/model.safetensors").rename(f"out/{name}").read_bytes()
    with refused(f"{name} holds weights that another program saved"):
        save(single(), "out")
    assert Path("out", name).read_bytes() == before and os.listdir() == ["out"]


def test_transformers_does_not_take_an_earlier_export_for_the_shards():
    single().save_pretrained("out")
    in_shards(single(), "out")
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained("out")


def test_a_model_card_and_a_folder_named_earlier_outlast_a_save(monkeypatch):
    monkeypatch.setattr(replacing, "_RENAME_EXCHANGE", 2**20)
    model, mine = with_lora("q_proj"), [Path("out/README.md"), Path("out.earlier/notes.txt")]
    model.save_pretrained("out")
    mine[1].parent.mkdir()
    for path in mine:
        path.write_text("mine")
    model.save_pretrained("out")
    assert [path.read_text() for path in mine] == ["mine", "mine"] and len(os.listdir()) == 2


@pytest.mark.slow
@each_save
def test_an_adapter_is_never_left_out_nor_left_over(save):
    base, adapted = single(), with_lora("q_proj", "v_proj")
    base.save_pretrained("out")
    save(adapted, "out")
    with refused("has an adapter"):
        load("out")
    parallelx.load_checkpoint(adapted, "out")
    with pytest.warns(UserWarning, match="4 tensors of out are left out.*v_proj"):
        parallelx.load_checkpoint(with_lora("q_proj"), "out")
    base.save_pretrained("out")
    assert_same(transformers.AutoModelForCausalLM.from_pretrained("out")(**rows()).loss, base(**rows()).loss)
    assert not any(Path("out").glob("adapter*"))


@each_save
def test_tensors_that_the_model_has_no_place_for_are_named(save):
    save(single(), "out")
    with refused("different model.embed_tokens.weight and lm_head.weight"):
        parallelx.load_checkpoint(single(tie_word_embeddings=True), "out")
    with pytest.warns(UserWarning, match="9 tensors of out are left out.*layers.1"):
        parallelx.load_checkpoint(single(num_hidden_layers=1), "out")


@each_save
def test_a_head_that_only_the_config_ties_stays_apart(save):
    plain = small()
    plain.config.tie_word_embeddings = True
    model = split(plain, "single")
    save(model, "out")
    assert_same_weights(load("out"), model)


@each_save
@pytest.mark.parametrize("read", [load, lambda folder: parallelx.load_checkpoint(single(), folder)])
def test_a_save_by_another_process_during_a_load_is_noticed(save, read, monkeypatch):
    save(single(), "out")
    save(single(initializer_range=0.5), "later")
    read_one = StoredWeights.read

    def read_then_replace(*arguments):
        value = read_one(*arguments)
        if Path("later").exists():
            shutil.rmtree("out")
            Path("later").rename("out")
        return value

    monkeypatch.setattr(StoredWeights, "read", read_then_replace)
    with refused("replaced out while it was being read"):
        read("out")


def test_parallelize_waits_for_this_processs_save(monkeypatch):
    in_shards(single(), "out")
    later, write = single(initializer_range=0.5), files.save_file
    monkeypatch.setattr(files, "save_file", lambda *a, **k: (threading.Event().wait(0.5), write(*a, **k)))
    parallelx.start_checkpoint(later, "out")
    assert_same_weights(load("out"), later)


@pytest.mark.parametrize("part", ["model", "optimizer"])
def test_a_shard_of_another_save_is_refused(part):
    model = single()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for folder in ("earlier", "out"):
        model.step(rows())
        optimizer.step()
        in_shards(model, folder, optimizer)
    shutil.copytree(f"earlier/training/{part}", f"out/training/{part}", dirs_exist_ok=True)
    with refused("from different saves"):
        parallelx.load_checkpoint(model, "out", optimizer)


def test_lost_momentum_is_noticed_though_sgd_counts_no_steps():
    model = single()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model.step(rows())
    optimizer.step()
    in_shards(model, "out", optimizer)
    assert json.loads(Path("out/training/state.json").read_text())["counters"] == {}
    shutil.rmtree("out/training/optimizer")
    with refused("lost its optimizer files"):
        parallelx.load_checkpoint(model, "out", optimizer)


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
def test_a_damaged_index_is_named(damage):
    small().save_pretrained("out", max_shard_size="20KB")
    damage("out/model.safetensors.index.json")
    with refused("index.json is missing, truncated or damaged"):
        load("out")


@pytest.mark.parametrize("start", [b"version 1\noid sha256:0\nsize 1\n", None])
def test_a_damaged_pickle_is_named(start):
    plain, path = small(dtype="float32"), Path("out/pytorch_model.bin")
    plain.config.save_pretrained("out")
    torch.save(plain.state_dict(), path)
    path.write_bytes(start or path.read_bytes()[:5000])
    with refused("pytorch_model.bin is missing, truncated or damaged"):
        parallelx.parallelize("out", "single", rows(), device="cpu", allow_pickle=True)
