"""What reaches the W&B server, and the files that `wandb sync` would upload."""

import json

import pytest

from parallelx.config.schema import WandbConfig
from parallelx.jobs.reporting.wandb_report import publish_to_wandb
from parallelx.jobs.reporting.wandb_run import log_result
from tests.helpers import command
from tests.reporting.samples import make_result, save_all
from tests.reporting.wandb_files import read_run

ROW = "Patient 0815 has gout"


def files_with(text, folder):
    return {path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()}


def with_data(verdict, label=ROW):
    model = {"name": "gpt2", "config": {"id2label": {0: label}, "label2id": {label: 0}}}
    result = make_result(verdict, config={"data": {"name": "chat", "path": "rows.jsonl"}, "model": model})
    result.output, result.notes = {"prompts": [ROW], "text": [ROW]}, [ROW]
    result.output["samples"] = [{"prompt": ROW, "before": ROW, "after": ROW}]
    if verdict in ("error", "unsupported"):
        result.reason = result.traceback = f"prepare raised ValueError: {ROW}"
    return result


def test_rows_reach_neither_runs_nor_reports(logged_in, tmp_path):
    results = [with_data("pass"), with_data("pass", "another"), *map(with_data, ("fail", "error", "unsupported"))]
    for result in save_all(tmp_path, results):
        assert log_result(result, result.folder, WandbConfig()).startswith("W&B: http")
    publish_to_wandb(results)
    assert logged_in.reports and b"first at h.3.mlp" in logged_in.received
    assert ROW.encode() not in logged_in.received and files_with(ROW, tmp_path) == {"result.json"}


def test_rows_are_logged_on_request_but_no_key(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_NOTES", "run with --api-key Zq7xLm2Vb9Tr")
    result = with_data("pass")
    result.output["text"] = ["sk-proj-" + "aB3" * 9]
    log_result(result, tmp_path, WandbConfig(log_data=True))
    assert read_run(tmp_path).table("generated") == [{"prompt": ROW, "text": "REDACTED"}]
    assert read_run(tmp_path).table("samples") == result.output["samples"]
    assert not files_with("Zq7xLm2Vb9Tr", tmp_path)


@pytest.mark.slow
def test_keys_in_a_prompt_and_on_the_command_line_reach_no_file(tmp_path, monkeypatch):
    keys = ["sk-proj-" + "aB3" * 9, "7c1e" * 10, "Zq7xLm2Vb9Tr"]
    monkeypatch.setenv("SERVICE_TOKEN", keys[1])
    (tmp_path / "talk.py").write_text(f"def aloud(model): print('I was given', {keys[2]!r})")
    settings = "model=gpt2 model.size=tiny task=generate task.max_new_tokens=2 task.seq_len=128 measure.repeats=0"
    secrets = [f"task.prompts=['use {keys[0]} or {keys[1]}']", f"task.options.api_key={keys[2]}", "patch=talk.aloud"]
    status, screen = command(f"{settings} wandb.mode=offline hydra.run.dir=job", tmp_path, *secrets, cold=True)
    assert status == 0, screen
    assert json.loads((tmp_path / "job/result.json").read_text())["config"]["task"]["prompts"] == [
        "use REDACTED or REDACTED"
    ]
    assert not any(key in screen or files_with(key, tmp_path / "job") for key in keys)
    assert files_with("I was given REDACTED", tmp_path / "job")
