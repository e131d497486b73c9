"""How the command is started and ended. Most of these scripts load no torch."""

import os
import signal
import sys

import pytest

from parallelx.check.cli import main
from parallelx.result import Result
from tests.check.conftest import processes_in, start_check, wait_until
from tests.helpers import ROOT, finish

LEAVES_A_DAEMON = """
import subprocess, sys, time
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
print("loading the data")
"""


def test_a_crash_is_an_error_with_one_traceback(checked):
    result = checked(LEAVES_A_DAEMON + "raise KeyError('no such column')", head=False)
    assert result.verdict == "error"
    assert "status 1" in result.reason and "(KeyError: 'no such column')" in result.reason
    assert result.reason.count("Traceback") == 1 and "loading the data" not in result.reason
    assert "raise KeyError" in checked.screen


def test_an_unknown_finding_is_refused_with_those_that_can_be_accepted(tmp_path):
    status, screen = finish(start_check(tmp_path, "true", flags=["--accept=everything"]))
    assert status == 2 and "padding-learned" in screen and not list(tmp_path.iterdir())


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


def test_keys_on_the_command_line_or_from_a_wrapper_reach_no_file(checked, tmp_path):
    keys = ["7c1e" * 10, "Zq7xLm2Vb9Tr", "Wrapped4Key9"]
    (tmp_path / "run.sh").write_text(f'export STORE_SECRET={keys[2]}; exec {sys.executable} "$3" "$1" "$2"')
    script = """
        import os, sys, time
        time.sleep(3)
        raise ValueError(["a private row", os.environ["WANDB_API_KEY"], sys.argv[-1], os.environ["STORE_SECRET"]])
    """
    command = ["env", f"WANDB_API_KEY={keys[0]}", "MAX_TOKENS=5", "sh", "run.sh", "--service-key", keys[1]]
    result = checked(script, "--wandb=offline", head=False, command=command)
    assert result.config["task"]["command"].endswith("=REDACTED MAX_TOKENS=5 sh run.sh --service-key REDACTED train.py")
    files = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert not any(key.encode() in text for key in keys for text in [*files.values(), checked.screen.encode()])
    assert {path.name for path, text in files.items() if b"private row" in text} == {"result.json", "command.log"}
    assert any(path.suffix == ".wandb" for path in files)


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
    Result("pass", config={"task": {"name": "check"}}).save(tmp_path / "out")
    (tmp_path / "train.py").write_text(LEAVES_A_DAEMON + "open('started', 'w'); time.sleep(600)")
    process = start_check(tmp_path, "sh", "-c", f"{sys.executable} train.py; touch uploaded", cold=True)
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


@pytest.mark.slow
def test_a_fork_that_is_slow_to_report_is_not_taken_for_unwatched(checked):
    # libc's fork runs none of Python's handlers, so this child never reports.
    script = "import ctypes, os, time, torch; ctypes.PyDLL(None).fork(); time.sleep(2); os._exit(0)"
    result = checked(script, head=False)
    assert result.verdict == "error" and "before it trained" in result.reason
