from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent / "example"


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)


def test_the_example_trains_and_generates_on_uneven_rows(run):
    result = run("gpt2", "backend=ddp parallel=dp2 task=hybrid task.batch_size=5", config_dir=str(EXAMPLE / "conf"))
    assert result.verdict == "pass", result.reason
    assert result.config["backend"]["bucket_mb"] == 25


def test_its_refusal_is_the_reason(run):
    result = run("gpt2", "backend=ddp parallel=tp2", config_dir=str(EXAMPLE / "conf"))
    assert (result.verdict, result.reason) == ("unsupported", "DDP only copies the model; choose parallel=dp2.")


def test_the_docs_show_the_tested_files():
    page = (Path(__file__).parents[2] / "docs" / "backends.md").read_text()
    assert (EXAMPLE / "ddp_backend.py").read_text() in page
    assert (EXAMPLE / "conf" / "backend" / "ddp.yaml").read_text() in page
