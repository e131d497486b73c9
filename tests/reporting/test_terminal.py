import io
import sys

import pytest

from parallelx.jobs.reporting.progress import ProgressDisplay
from parallelx.jobs.reporting.terminal import show_line, show_problems, show_result
from parallelx.result import Check, Result, Stepped, TrainStep
from tests.reporting.samples import MARKUP, make_result, save_all


def test_one_screen_has_verdict_checks_text_speed_memory_and_files(tmp_path, capsys):
    (result,) = save_all(tmp_path, [make_result(tensor=2)])
    show_result(result)
    screen = capsys.readouterr().out
    for fact in ("PASS", "tp2", "2.1e-07", "I am a model.", "40 tokens/s", "2.00x", "rank 1", "50%", str(tmp_path)):
        assert fact in screen


def test_a_large_job_still_fits_one_screen(capsys):
    result = make_result(data=64)
    result.output = {"text": ["word " * 2000] * 64, "losses": [1.0] * 1000}
    show_result(result)
    assert len(capsys.readouterr().out.splitlines()) < 30


@pytest.mark.parametrize("result", [make_result(metrics={"timing_valid": False}), make_result("fail")])
def test_no_speed_up_is_claimed_for_an_invalid_timing_or_a_wrong_result(result, capsys):
    show_result(result)
    show_line(result)
    assert "speed-up" not in capsys.readouterr().out


def test_the_traceback_is_pointed_to_and_not_shown(tmp_path, capsys):
    show_result(save_all(tmp_path, [make_result("error")])[0])
    screen = capsys.readouterr().out
    assert "rank 1 ran out" in screen and '"traceback" in result.json' in screen and "MemoryError" not in screen


def test_user_text_is_neither_markup_nor_an_escape(capsys):
    result = make_result("fail", model=MARKUP)
    result.reason = result.checks[0].name = result.checks[0].where = MARKUP
    result.notes, result.output = [MARKUP], {"text": [MARKUP + "\udcff"]}
    show_result(result)
    show_line(result)
    show_problems([MARKUP])
    with ProgressDisplay() as progress:
        progress.update(MARKUP)
    for stream in capsys.readouterr():
        assert "[bold red]x[/]\\x1b[2J" in stream and "\x1b" not in stream


@pytest.mark.parametrize("config", [{}, {"model": 3, "parallel": {"data": -1}, "task": None}, {"parallel": "tp2"}])
def test_any_config_can_be_shown_in_one_line(config, capsys):
    result = Result("error", "first\nsecond", config=config, metrics={"step_seconds": "fast"}, output={"text": 3})
    show_line(result)
    assert capsys.readouterr().out.count("\n") == 1
    show_result(result)


def test_an_ascii_stream_gets_other_characters_spelled_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    show_line(Result("error", "caf\xe9"))
    assert b"caf\\xe9" in sys.stdout.buffer.getvalue()


def test_progress_in_a_pipe_is_plain_lines_without_repeats(capsys):
    with ProgressDisplay() as progress:
        for stage in ("loading", "loading", "checking", "loading"):
            progress.update(stage)
    assert capsys.readouterr() == ("", "loading\nchecking\n")


def test_progress_on_a_terminal_erases_itself(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with ProgressDisplay() as progress:
        progress.update("loading")
    shown = capsys.readouterr().err
    assert "loading" in shown and shown.endswith("\x1b[2K")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_step_shows_its_loss_its_speed_and_the_time_left(capsys, monkeypatch, is_terminal):
    if is_terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TERM", "xterm")
    with ProgressDisplay() as progress:
        progress.update(Stepped(TrainStep(10, 2.5, 1.0), 100, seconds=2.0, tokens=500, rows=4))
    shown = capsys.readouterr().err
    assert "step 10/100  loss 2.5000  250 tokens/s  0:03:00 left" in shown and ("━" in shown) == is_terminal


def test_sharding_is_shown_as_a_share_and_not_as_a_near_miss(capsys):
    result = make_result(tensor=2)
    result.checks = [Check("sharding", True, 0.5, 0.5)]
    show_result(result)
    assert "50% held" in (screen := capsys.readouterr().out)
    assert "5.0e-01" not in screen
