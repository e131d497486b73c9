import csv
import subprocess
import sys

import pytest

from parallelx.jobs.reporting.cli import main
from parallelx.result import LayerError, Result, TrainStep
from tests.helpers import finish, start
from tests.reporting.samples import make_result, save_all


def csv_rows(folder):
    with (folder / "report.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def against_baseline(folder, before, now, *options):
    save_all(folder / "before", before)
    save_all(folder / "now", now)
    return main([str(folder / "now"), "--baseline", str(folder / "before"), *options])


def test_the_command_reports_several_folders_without_heavy_imports(tmp_path):
    save_all(tmp_path / "a", [make_result(step_seconds=1.0)])
    save_all(tmp_path / "b", [make_result(tensor=2)])
    command = [sys.executable, "-X", "importtime", "-m", "parallelx", "report", "a", "b", "b/0/result.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Fastest correct: tp2" in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "transformers", "wandb"}
    rows = [(row["place"], row["setup"], row["folder"]) for row in csv_rows(tmp_path / "a")]
    assert rows == [("1", "tp2", "../b/0"), ("2", "single", "0")]
    assert (tmp_path / "a" / "report.html").exists()


def test_ctrl_c_during_the_imports_shows_no_traceback(tmp_path):
    # The working folder comes first on the import path.
    (tmp_path / "jinja2.py").write_text("raise KeyboardInterrupt")
    assert finish(start(["-m", "parallelx", "report", "."], tmp_path, cold=True)) == (130, "Interrupted.\n")


@pytest.mark.parametrize(
    "damage", [b'{"format": 1, "verd', b"\xff\x00", b"[]", b'{"format": 1}', b"[" * 10**5], ids=len
)
def test_a_corrupt_result_is_named_and_the_others_are_reported(tmp_path, capsys, damage):
    save_all(tmp_path, [make_result(), make_result(tensor=2)])
    (tmp_path / "0" / "result.json").write_bytes(damage)
    assert main([str(tmp_path)]) == 0
    assert "0/result.json" in capsys.readouterr().err
    assert "0/result.json" in (tmp_path / "report.html").read_text()
    assert [row["setup"] for row in csv_rows(tmp_path)] == ["tp2"]


def test_missing_empty_and_unwritable_folders_are_named(tmp_path, capsys):
    assert main([str(tmp_path / "typo")]) == main([str(tmp_path)]) == 2
    save_all(tmp_path, [make_result()])
    (tmp_path / "report.csv").mkdir()
    assert main([str(tmp_path)]) == 2
    problems = capsys.readouterr().err
    assert "typo does not exist" in problems and "no readable result" in problems and "cannot be written" in problems


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t=1", "\r=1"])
def test_csv_cells_stay_text(tmp_path, formula):
    result = make_result("fail", model=formula, metrics={formula: formula, "change": -1.5})
    result.reason = formula
    save_all(tmp_path, [result])
    main([str(tmp_path)])
    (row,) = csv_rows(tmp_path)
    assert row.pop("change") == "-1.5"
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in [*row, *row.values()])


def test_odd_values_do_not_stop_the_report(tmp_path):
    diverged = make_result("fail", task="train")
    diverged.steps = [TrainStep(0, 1e308, None), TrainStep(1, None, None), TrainStep(2, -1e308, None)]
    diverged.layers = [LayerError("exact", 0, 0), LayerError("overflowed", None, None)]
    flat = make_result(model="flat", task="train", metrics={"tokens_per_second": 0, "speedup": "x", "mfu": 10**400})
    flat.steps = [TrainStep(0, 0.0, 0.0)]
    odd = Result("pass", config={"model": [], "parallel": 3}, environment={"devices": 1, "versions": 2, "cores": "x"})
    save_all(tmp_path, [diverged, flat, odd])
    assert main([str(tmp_path)]) == 0
    assert len(csv_rows(tmp_path)) == 3


@pytest.mark.parametrize(
    ("before", "now", "code"),
    [
        (make_result(), make_result(), 0),
        (make_result(), make_result("fail"), 1),
        (make_result(), make_result("error"), 1),
        (make_result(), make_result("unsupported"), 1),
        (make_result("unsupported"), make_result("error"), 1),
        (make_result("fail"), make_result("fail"), 0),
        (make_result("fail"), make_result(), 0),
        (make_result(), make_result(step_seconds=0.7), 1),
        (make_result(), make_result(step_seconds=0.54), 0),
        (make_result(), make_result(step_seconds=0.2), 0),
        (make_result(), make_result(step_seconds=0.7, metrics={"step_seconds_spread": 0.3}), 0),
        (make_result(), make_result(step_seconds=0.7, metrics={"timing_valid": False}), 0),
        (make_result(), make_result(step_seconds=0.7, config={"timeout": 5, "wandb": {"group": "new"}}), 1),
        (make_result(), make_result("fail", tensor=2), 1),
        (make_result(), make_result(config={"model": {"name": "gpt2", "config": {"n_layer": 2}}}), 2),
    ],
)
def test_the_baseline_flags_new_failures_and_slow_downs_beyond_noise(tmp_path, capsys, before, now, code):
    assert against_baseline(tmp_path, [before], [now]) == code
    assert ("REGRESSION" in capsys.readouterr().out) == (code == 1)


def test_a_baseline_that_was_stored_with_a_dynamic_cache_matches_the_default(tmp_path):
    before, now = make_result(), make_result("fail")
    before.config["task"]["cache"], now.config["task"]["cache"] = "dynamic", "auto"
    assert against_baseline(tmp_path, [before], [now]) == 1


def test_the_tolerance_can_be_widened(tmp_path):
    assert against_baseline(tmp_path, [make_result()], [make_result(step_seconds=0.7)], "--tolerance", "0.5") == 0


def test_speeds_on_other_hardware_are_not_compared(tmp_path, capsys):
    slower = make_result(step_seconds=5.0)
    slower.environment["cores"] = 2
    assert against_baseline(tmp_path, [make_result(), make_result(data=2)], [slower]) == 0
    screen = capsys.readouterr().out
    assert "speed not compared" in screen and "dp2: only in the baseline" in screen


def test_one_folder_may_lie_inside_the_other(tmp_path):
    against_baseline(tmp_path, [make_result()], [make_result("fail")])
    assert main([str(tmp_path / "now"), "--baseline", str(tmp_path)]) == 1
    assert main([str(tmp_path), "--baseline", str(tmp_path / "before")]) == 1
    assert len(csv_rows(tmp_path)) == 1


def test_a_corrupt_result_cannot_slip_past_the_baseline(tmp_path):
    assert against_baseline(tmp_path, [make_result()], [make_result(), make_result(data=2)]) == 0
    (tmp_path / "now" / "1" / "result.json").write_text("{")
    assert main([str(tmp_path / "now"), "--baseline", str(tmp_path / "before")]) == 1
