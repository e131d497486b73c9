"""`parallelx preview` shows what the job will get."""

import re
import sys

import pytest

from parallelx.api.cli import preview
from tests.data.samples import save_text_model
from tests.finetune.samples import write_rows
from tests.helpers import command, passed, tensors

ANSWER = "[red]4\x1b[2J «"
CHAT = [{"role": "user", "content": "2+2"}, {"role": "assistant", "content": ANSWER}]


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    """Runs it in a folder with a model that has no weights, and returns the exit status and the screen."""
    (save_text_model(tmp_path / "decoder") / "model.safetensors").unlink()
    write_rows(tmp_path / "chat.jsonl", [{"messages": CHAT}, {"prompt": "long " * 30, "completion": "never"}])
    write_rows(tmp_path / "rows.jsonl", [{"text": "good", "label": "yes"}, {"text": "not so good", "label": "no"}])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))

    def show(overrides):
        before = set(tmp_path.rglob("*"))
        capsys.readouterr()
        status = preview.main(overrides.split())
        assert set(tmp_path.rglob("*")) == before
        return status, "".join(capsys.readouterr())

    return show


def counts(screen):
    return {name: int(number) for name, number in re.findall(r"^  ([a-z ]+?) {2,}(\d+)$", screen, re.MULTILINE)}


def test_it_marks_the_targets_and_counts_the_rows(show):
    status, screen = show("model=./decoder data=chat data.path=chat.jsonl task.seq_len=64")
    assert status == 0, screen
    assert r"2+2<|im_end|>\n<|im_start|>assistant\n«[red]4\x1b[2J \«<|im_end|>»" in screen
    assert "\x1b" not in screen and "chat.jsonl, line 1" in screen
    expected = {"rows": 2, "targets": len(ANSWER.encode()) + 1, "rows truncated": 1, "rows skipped": 1}
    assert expected.items() <= counts(screen).items()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model=./decoder data=text data.pack=true task.seq_len=8", "  <s>«not so »\n"),
        ("model=./decoder data=text task=generate", "  <s>not so\n"),
        ("model=bert model.size=tiny data=dataset", "  good\n  label: «yes (id 1)»"),
        ("model=bert model.size=tiny data=text", "→"),
        ("model=gpt2-classifier model.size=tiny data=text task=forward", "  not so good\n"),
        ("model=t5-small model.size=tiny data=dataset", "  good\n  writes: «yes»"),
    ],
)
def test_it_shows_every_kind_of_row(show, overrides, expected):
    status, screen = show(f"{overrides} data.path=rows.jsonl")
    assert (status, expected in screen) == (0, True), screen


@pytest.mark.parametrize("overrides", ["model=gpt2", "model=resnet34 task=train", "model=t5-small task=forward"])
def test_it_shows_synthetic_rows(show, overrides):
    status, screen = show(f"{overrides} model.size=tiny --rows 1")
    assert (status, screen.count("Row ")) == (0, 1), screen


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [("data.field=body", 1, "line 1: no field 'body'"), ("data.feild=body", 2, "Did you mean data.field?")],
)
def test_it_gives_the_jobs_refusals(show, overrides, status, message):
    found, screen = show(f"model=./decoder data=text data.path=rows.jsonl {overrides}")
    assert (found, message in screen) == (status, True), screen


@pytest.mark.slow
def test_the_command_shows_the_batch_that_the_job_trains_on(job, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": f"row {number}"} for number in range(20)])
    overrides = f"model={save_text_model(tmp_path / 'model')} task=train data=text data.path={path} data.shuffle=true"
    labels = tensors(passed(job(f"{overrides} save_tensors=true")))["input.labels"]
    status, screen = command(f"preview {overrides}", tmp_path)
    assert status == 0, screen
    assert re.findall("<s>«(.*)»", screen) == [bytes(row[row != -100].tolist()).decode() for row in labels]
