"""launch/gpu_check.sh goes on past a stage that fails or hangs, and keeps what each one said."""

import json
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Stage

FAILED_JOB = json.dumps({"verdict": "error", "reason": "rank 1 raised", "traceback": "in a kernel"})


def test_one_file_has_every_stage(tmp_path, monkeypatch):
    writes = f"import sys; open(sys.argv[1], 'w').write({FAILED_JOB!r}); sys.exit(1)"
    hangs = "import time; print('started'); time.sleep(600)"
    monkeypatch.setattr(gpu_check, "MACHINE", "print('GPU: one')")
    timed = [Stage("raises", ["-c", "1 / 0"]), Stage("hangs", ["-c", hangs], share=0.001)]
    monkeypatch.setattr(gpu_check, "first_uses", lambda _: [])
    monkeypatch.setattr(gpu_check, "benchmarks", lambda: timed)
    monkeypatch.setattr(gpu_check, "_is_installed", lambda _: False)
    others = [Stage("job", ["-c", writes, "{folder}/result.json"]), Stage("works", ["-c", "print('fine')"])]
    monkeypatch.setattr(gpu_check, "experiments", lambda _: others)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu_check", f"--output={tmp_path / 'new' / 'check.txt'}"])
    with pytest.raises(SystemExit) as exit:
        gpu_check.main()
    text = (tmp_path / "new" / "check.txt").read_text()
    assert exit.value.code
    assert [stage.outcome for stage in timed + others] == ["FAILED", "OUT OF TIME", "FAILED: 1 error", "ok"]
    for said in (
        "on 1 GPU",
        "ZeroDivisionError",
        "started",
        "in a kernel",
        "fine",
        "skipped (pytest is not",
    ):
        assert said in text


@pytest.mark.parametrize(
    ("gpus", "verdict", "note", "outcome"),
    [
        (1, "pass", "It injected its kernels into 2 layers.", "ok"),
        (1, "pass", "It injected no kernels.", "FAILED"),
        (1, "unsupported", "", "FAILED"),
        (0, "unsupported", "", "skipped"),
        (0, "error", "", "FAILED"),
    ],
)
def test_a_hybrid_engine_must_start_on_a_gpu(tmp_path, monkeypatch, gpus, verdict, note, outcome):
    monkeypatch.setattr(gpu_check, "_is_installed", lambda _: True)
    stage = gpu_check.first_uses(gpus)[-1]
    result = json.dumps({"verdict": verdict, "notes": [note], "reason": None, "traceback": None})
    stage.arguments = ["-c", f"import sys; open(sys.argv[1], 'w').write({result!r})", "{folder}/result.json"]
    gpu_check.Check(600, tmp_path).run(stage)
    assert stage.outcome.startswith(outcome)


def test_a_missing_extra_skips_only_its_own_cases(monkeypatch):
    monkeypatch.setattr(gpu_check, "_is_installed", lambda module: module != "deepspeed")
    hybrid, *others = gpu_check.experiments(gpus=8)
    assert "backend=torch" in hybrid.arguments and "not installed" in hybrid.note
    names = {stage.name.removeprefix("experiment ") for stage in [hybrid, *others]}
    assert names == {path.stem for path in Path(gpu_check.ROOT, "conf", "experiment").glob("*.yaml")}
