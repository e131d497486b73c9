"""A run goes on only from a checkpoint that is whole and trusted, and only with the inputs that it began with."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import ViTConfig, ViTImageProcessor

from parallelx.checkpoint.files import write_file
from parallelx.config.schema import Config, DataConfig, ModelConfig
from parallelx.data.encoding import Encoder
from parallelx.data.position import DataPosition
from parallelx.data.sources import Source
from parallelx.data.stream import BatchStream, DataChanged
from parallelx.jobs.finetune.folder import Checkpoints
from parallelx.models.spec import ModelSpec
from parallelx.tasks import input_fingerprints
from parallelx.tasks.identity import RunIdentity
from tests.finetune.samples import CHATML, conversations, write_rows
from tests.folders import contents
from tests.helpers import failed_checks, passed

slow = pytest.mark.slow
STORED = Path(__file__).parents[1] / "promises/stored/f54246f"


@pytest.fixture
def run(job, tmp_path, monkeypatch):
    """Fine-tunes ./base, which a test may change, in ./run."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "base", "base")
    write_rows(Path("chat.jsonl"), [{"messages": messages} for messages in conversations(30)])
    common = "model=./base task=finetune data=chat data.path=chat.jsonl task.lr=3e-3 hydra.run.dir=run"
    return lambda overrides: job(f"{common} {overrides}")


def refused(run, overrides, why):
    before = contents(Path("run"))
    result = run(overrides)
    assert not result.succeeded and why in result.reason, result.reason
    assert contents(Path("run")) == before


def zero_the_end(pattern):
    path = next(Path().glob(pattern))
    path.write_bytes(path.read_bytes()[:-16] + bytes(16))


def change_one_value(path):
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    tensors[max(tensors)].view(-1)[1] += 0.5
    save_file(tensors, path, {"format": "pt"})


def checkpoints():
    return sorted(path.name for path in Path("run/checkpoints").glob("*step*"))


def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_the_last_to_a_refusal(run):
    settings = "task.steps=3 task.save_every=1 verify=false"
    unbroken = run(settings)
    zero_the_end("run/checkpoints/step-3/training/optimizer/*.safetensors")
    state = Path("run/checkpoints/step-2/training/state.json")
    state.write_text(state.read_text().replace("0.003", "0.004"))
    resumed = run(settings)
    assert resumed.output["losses"] == unbroken.output["losses"] and "The run resumed from step 1." in resumed.notes
    assert checkpoints() == ["damaged-step-2", "damaged-step-3", "step-1", "step-2", "step-3"]
    for step in (1, 2, 3):
        zero_the_end(f"run/checkpoints/step-{step}/training/model/*.safetensors")
    refused(run, "task.steps=4", "no intact checkpoint")


@slow
def test_other_inputs_under_the_same_names_are_refused_and_the_finished_record_stays(run):
    Path("own.jinja").write_text(CHATML)
    settings = "adapter=lora data.chat_template=own.jinja verify=false"
    assert run(f"{settings} task.steps=2").succeeded
    settings += " task.steps=3"
    refused(run, f"{settings} sweep.resume=false", "sweep.resume=false would start a new one")
    refused(run, f"{settings} parallel=pp4", "")

    Path("own.jinja").write_text(CHATML.replace("\n", ": "))
    refused(run, settings, "the chat template")
    refused(run, f"{settings} task.resume=run hydra.run.dir=branch", "the chat template")
    Path("own.jinja").rename("new.jinja")
    Path("own.jinja").write_text(CHATML)
    assert run(f"{settings} task.resume=run hydra.run.dir=branch data.chat_template=new.jinja").succeeded

    rows = Path("chat.jsonl").read_text()
    Path("chat.jsonl").write_text(rows.replace("It is", "That is"))
    refused(run, settings, "have changed since the checkpoint")
    Path("chat.jsonl").write_text(rows)

    change_one_value("base/model.safetensors")
    refused(run, settings, "the base model's weights")
    shutil.copytree("base", "other")
    refused(run, f"{settings} task.resume=run hydra.run.dir=third model=./other", "base model's weights are not")
    shutil.copyfile(STORED / "base/model.safetensors", "base/model.safetensors")
    assert "The run resumed from step 2." in run(settings).notes


def test_task_train_does_not_resume_on_another_base(run):
    settings = "task=train task.steps=1 adapter=lora"
    assert run(f"{settings} task.save=true verify=false").succeeded
    change_one_value("base/model.safetensors")
    assert "the base model's weights" in run(f"{settings} task.resume=run/model hydra.run.dir=next").reason


def test_another_optimizer_is_refused_in_the_commands_words(run):
    assert run("task.steps=1 verify=false").succeeded
    refused(run, "task.steps=2 task.resume=run hydra.run.dir=later optimizer=sgd", "which SGD cannot use. Set the")


@pytest.mark.parametrize(("data", "is_large"), [("chat", False), ("chat", True), ("preference", False)])
def test_each_input_has_a_fingerprint_of_its_own_contents(run, monkeypatch, tmp_path, data, is_large):
    monkeypatch.setenv("PARALLELX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(input_fingerprints, "_WORTH_CACHING", 0 if is_large else 2**30)
    shutil.copytree(STORED / "lora/model", "adapter")

    def fingerprints(base="./base"):
        adapter = {"name": "lora", "path": "./adapter"}
        return input_fingerprints.fingerprints(
            Config(model={"name_or_path": base}, adapter=adapter, data={"name": data})
        )

    def add_a_key(path):
        Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | {"other": 1}))

    changes = [
        (change_one_value, "base/model.safetensors", "the base model's weights"),
        (add_a_key, "base/config.json", "the base model's config"),
        (add_a_key, "base/tokenizer.json", "the tokenizer"),
        (lambda path: Path(path).write_text("{{ messages }}"), "base/chat_template.jinja", "the chat template"),
        (change_one_value, "adapter/adapter_model.safetensors", "the starting adapter"),
    ]
    for change, path, name in changes:
        before = fingerprints()
        change(path)
        assert RunIdentity({}, fingerprints()).changed_inputs(RunIdentity({}, before)) == [name]
    shutil.copytree("base", "moved", copy_function=shutil.copyfile)
    Path("moved/README.md").write_text("A model card.")
    assert fingerprints("./moved") == (before := fingerprints())
    if is_large:
        monkeypatch.setattr(input_fingerprints.checksums, "of_file", None)
        assert fingerprints() == before


@slow
def test_checkpoints_from_before_a_stop_become_suspect_too(tune, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = "task.steps=9 task.save_every=3 hydra.run.dir=run"
    monkeypatch.setenv("FAULT_STEP", "5")
    with pytest.raises(KeyboardInterrupt):
        tune(f"{settings} patch=tests.planted.finetune.terminated_with_a_fault")
    assert checkpoints() == ["step-3", "step-5"]
    monkeypatch.setenv("FAULT_STEP", "1")
    failed_checks(tune(f"{settings} patch=tests.planted.finetune.scaled_mlp"))
    assert checkpoints() == ["step-3", "suspect-step-5"]
    assert "may be wrong" in tune("task.steps=9 task.resume=run/checkpoints/suspect-step-5").reason
    assert "The run resumed from step 3." in passed(tune(settings)).notes


def test_no_suspect_replaces_another_and_no_other_programs_checkpoint_is_pruned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = Checkpoints(Path("run"))
    own.path(1).mkdir(parents=True)
    for _ in range(2):
        shutil.copytree(STORED / "full/checkpoints/step-2", own.path(2))
        own.prune(keep=1, last_verified=0)
        own.set_aside_unverified(last_verified=0)
    assert checkpoints() == ["step-1", "suspect-step-2", "suspect-step-2.2"]


@pytest.mark.parametrize("name", ["scores.txt", "eval.index.json", "training/notes.txt", "best.safetensors"])
def test_a_users_file_outlives_the_checkpoint_that_it_lies_in(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    own = Checkpoints(Path("run"))
    for step in (1, 2, 3):
        shutil.copytree(STORED / "full/checkpoints/step-2", own.path(step))
    # With parallelx's checksum, as a copy of an export has.
    write_file(own.path(1) / name, {"weight": torch.ones(2)})
    before = (own.path(1) / name).read_bytes()
    own.prune(keep=1, last_verified=0)
    assert checkpoints() == ["kept-step-1", "step-3"]
    kept = Path("run/checkpoints/kept-step-1")
    assert (kept / name).read_bytes() == before
    assert set(kept.rglob("*.safetensors")) <= {kept / name}


@slow
def test_a_head_does_not_go_on_under_other_classes(run):
    def label_the_unread_row(label):
        rows = [{"text": f"row {number}", "label": ("bad", "good")[number % 2]} for number in range(12)]
        write_rows(Path("rows.jsonl"), [*rows, {"text": "last", "label": label}])

    settings = "data=dataset data.path=rows.jsonl data.shuffle=false verify=false"
    settings += " model.architecture=LlamaForSequenceClassification"
    label_the_unread_row("odd")
    assert run(f"{settings} task.steps=1").succeeded
    label_the_unread_row("awful")
    refused(run, f"{settings} task.steps=2", "the classes")
    branch = f"{settings} task.steps=2 task.resume=run hydra.run.dir=branch"
    refused(run, branch, "other classes")
    assert run(f"{branch} data.labels=[bad,good,odd]").succeeded


@slow
def test_a_run_needs_its_chosen_start_only_until_it_has_a_checkpoint(run):
    assert run("task.steps=1 verify=false hydra.run.dir=first").succeeded
    assert "holds no training state" in run("task.steps=2 verify=false task.resume=first/model").reason
    settings = "verify=false task.resume=first/checkpoints/step-1"
    assert run(f"{settings} task.steps=2").succeeded
    shutil.rmtree("first")
    assert "The run resumed from step 2." in run(f"{settings} task.steps=3").notes
    assert "does not exist" in run(f"{settings} task.steps=3 hydra.run.dir=other").reason


@pytest.mark.parametrize("batches", [1, 3], ids=["in the first epoch", "after it"])
def test_images_are_known_by_their_contents(tmp_path, batches):
    ViTConfig(image_size=16, architectures=["ViTForImageClassification"]).save_pretrained(tmp_path / "vit")
    ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "vit")
    spec = ModelSpec(ModelConfig(name_or_path=str(tmp_path / "vit"), weights="random"))

    def stream(shade):
        for number in range(4):
            (folder := tmp_path / f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), shade + number).save(folder / f"{number}.bmp")
        data = DataConfig(name="dataset", path=str(tmp_path / "images"))
        return BatchStream(Encoder(spec, data, 8), Source.for_training(data), 2)

    *_, last, following = itertools.islice(stream(0).endless(DataPosition()), batches + 1)
    assert next(stream(0).endless(last.position)).position == following.position
    # A checkpoint of an earlier release knows only the files' names.
    assert next(stream(0).endless(dataclasses.replace(last.position, files_checksum=0))).origins == following.origins
    with pytest.raises(DataChanged):
        next(stream(100).endless(last.position))


@pytest.mark.slow
def test_a_setting_that_a_new_run_drops_returns_to_its_default(run):
    passed(run("task.steps=1 optimizer.betas=[0.5,0.6]"))
    passed(run("task.steps=2 task.resume=run hydra.run.dir=later"))


@pytest.mark.slow
def test_a_16_bit_adapter_resumes_in_float32_on_its_unrounded_base(run):
    passed(run("task.steps=1 adapter=lora dtype=bfloat16"))
    passed(run("task.steps=2 adapter=lora task.resume=run hydra.run.dir=later"))


@pytest.mark.slow
def test_steps_that_no_verification_of_their_own_setup_followed_are_named(run):
    passed(run("task.steps=6 task.save_every=5"))
    result = passed(run("task.steps=6 task.resume=run/checkpoints/step-5 parallel=dp2 hydra.run.dir=later"))
    assert any(note.startswith("Steps 4 to 5 ran under another layout") for note in result.notes)
