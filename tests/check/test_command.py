"""How the command is started and ended. Most of these scripts load no torch."""

import os
import signal
import sys
import time

import pytest

from parallelx.check.cli import main
from tests.check.conftest import processes_in, start_check
from tests.helpers import ROOT, finish

LEAVES_A_DAEMON = """
import subprocess, sys, time
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
print("loading the data")
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_crash_is_an_error_with_the_last_output(checked):
    result = checked(LEAVES_A_DAEMON + "raise KeyError('no such column')", head=False)
    assert result.verdict == "error"
    assert "status 1" in result.reason and "(KeyError: 'no such column')" in result.reason
    assert "loading the data" in result.reason and "loading the data" in checked.screen


def test_a_hang_is_an_error(checked):
    result = checked(LEAVES_A_DAEMON + "time.sleep(600)", "--timeout=3", head=False)
    assert result.verdict == "error" and "no optimizer step for 3 s" in result.reason
    assert "loading the data" in result.reason


def test_a_script_that_never_trains_is_an_error_and_its_secrets_are_kept(checked, tmp_path):
    token = "hf_" + "a" * 34
    result = checked(f"print('\\x1b[2J{token}')", head=False)
    assert result.verdict == "error" and "before it trained" in result.reason
    assert token not in checked.screen + result.reason + (tmp_path / "out/logs/command.log").read_text()
    assert "\x1b[2J" not in checked.screen


def test_a_program_that_does_not_exist(checked):
    result = checked("", head=False, command=["tourchrun"])
    assert result.verdict == "error" and "tourchrun: No such file" in result.reason


def test_an_existing_sitecustomize_still_runs(checked, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 'my site'")
    path = f"{tmp_path / 'site'}{os.pathsep}{ROOT}"
    result = checked("import sys; print(sys.modules['sitecustomize'].MINE)", head=False, path=path)
    assert result.reason.endswith("my site")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_check(number, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/result.json").write_text("an earlier pass")
    (tmp_path / "train.py").write_text(LEAVES_A_DAEMON + "open('started', 'w'); time.sleep(600)")
    process = start_check(tmp_path, "sh", "-c", f"{sys.executable} train.py; touch uploaded")
    wait_until((tmp_path / "started").exists)
    process.send_signal(number)
    assert finish(process)[0] == (-number if number == signal.SIGKILL else 130)
    wait_until(lambda: not processes_in(tmp_path))
    assert not (tmp_path / "uploaded").exists()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["logs"]


@pytest.mark.parametrize("arguments", [[], ["--"], ["--steps=0", "--", "true"], ["--timeout=nan", "--", "true"]])
def test_a_wrong_request_is_refused(arguments, capsys):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == 2 and "error:" in capsys.readouterr().err


@pytest.mark.slow
def test_a_process_that_cannot_be_watched_is_stopped(checked):
    result = checked("import time, torch; time.sleep(600)", head=False, command=["env", "PYTHONPATH=.", sys.executable])
    assert result.verdict == "unsupported" and "PYTHONPATH=mine:$PYTHONPATH" in result.reason
