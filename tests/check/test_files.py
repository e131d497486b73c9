"""What a checked command does to files is undone. These commands load no torch: writing lead.json starts "training"."""

import os
import resource
import signal
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from parallelx.check import run
from parallelx.check.cli import main
from parallelx.result import Result
from tests.check.conftest import processes_in, start_check, wait_until
from tests.helpers import finish

START_TRAINING = """
import os, pathlib
from parallelx.check.folder import RecordFolder
record = RecordFolder(pathlib.Path(os.environ["PYTHONPATH"].split(os.pathsep)[0]))
start_training = lambda: record.write("lead", record.path.name)
"""


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(f"a week of work on {name}\n"))
        os.utime(folder / name, (10**9, 10**9))


def state_of(folder):
    """All that a user could notice of each path."""
    state = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        contents = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        identity = None if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_nlink, status.st_mtime_ns)
        state[str(path.relative_to(folder))] = (status.st_mode, contents, identity)
    return state


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def shell(script):
    return "sh", "-ec", f"cd work\n{textwrap.dedent(script)}"


def python(script):
    return sys.executable, "-c", f"{START_TRAINING}\nos.chdir('work')\n{textwrap.dedent(script)}"


def check(tmp_path, command, *flags):
    """Runs a command that must get to its end, which is no training's."""
    screen = finish(start_check(tmp_path, *command, flags=flags))[1]
    result = Result.load(tmp_path / "out")
    assert result.reason.startswith("The command ended"), screen
    assert sorted(os.listdir(tmp_path / "out")) == ["logs", "result.json"]
    return result


@pytest.mark.slow
def test_whatever_a_shell_does_is_undone(tmp_path, work):
    make(work, *"abcdefgh\udcff", "log", "run/deep/weights", "best/weights", "other/weights")
    (work / "latest").symlink_to("best")
    (work / "through").symlink_to("d")
    os.link(work / "e", work / "twin of e")
    (work / "run/deep").chmod(0o750)
    before = state_of(work)
    script = """
        rm -r run; mkdir run; echo new > run/config; ln -s ../other run/deep
        mv best best.old; echo new > best.old/weights; mkdir best; echo new > best/weights
        ln -sfn run latest
        mv a swap; mv b a; mv swap b
        echo more >> log; echo new > log
        truncate -s 1 c; chmod 400 c
        echo new > through
        echo new > e
        ln f also-f; sleep 1; echo new > also-f
        sed -i s/week/day/ g
        rm h; mkdir h; touch h/inside
        exec 3< other/weights; echo new > /dev/fd/3
        find . -maxdepth 1 -name '?' -type f -delete
        test "$(cat log best.old/weights)" = "$(printf 'new\\nnew')"
    """
    assert not check(tmp_path, shell(script)).notes
    assert state_of(work) == before


def test_native_writes_are_undone(tmp_path, work):
    make(work, "mapped", "tensors")
    subprocess.run(
        [sys.executable, "-c", "import sqlite3; sqlite3.connect('db').execute('create table t(a)')"], cwd=work
    )
    before = state_of(work)
    script = """
        import numpy, safetensors.numpy, sqlite3
        mapped, database = numpy.memmap("mapped"), sqlite3.connect("db")
        start_training()
        mapped[:] = 0
        database.executescript("pragma journal_mode=wal; insert into t values (1)")
        safetensors.numpy.save_file({"weight": numpy.ones(3)}, "tensors")
    """
    check(tmp_path, python(script))
    assert state_of(work) == before


def test_what_the_setup_has_finished_stays_and_what_training_wrote_goes(tmp_path, work):
    make(work, "data/rows", "moved/best")
    script = """
        os.makedirs("cache/blobs"); os.makedirs("run/step-1"); os.mkdir("backup")
        for name in ("cache/blobs/download", "data/rows", "data/index", "run/state"):
            pathlib.Path(name).write_text("new")
        os.rename("moved/best", "backup/best")
        log = open("run/losses", "w")
        start_training()
        print(1.5, file=log, flush=True)
        for name in ("run/step-1/weights", "run/state"):
            pathlib.Path(name).write_text("trained")
    """
    check(tmp_path, python(script))
    left = {name for name, (_, contents, _) in state_of(work).items() if contents}
    assert left == {"cache/blobs/download", "data/rows", "moved/best"} and not (work / "run").exists()


def test_a_script_may_clear_the_folder_that_holds_the_checks_own(tmp_path, work):
    make(work, "earlier/result.json", "checked/notes")
    before = state_of(work)
    clear = "import os, shutil; shutil.rmtree('work'); os.mkdir('work'); os.system('rm -r work && echo done')"
    finish(start_check(tmp_path, sys.executable, "-c", clear, flags=["--out=work/checked"]))
    assert Result.load(work / "checked").reason.endswith("output:\n    done")
    assert before.items() <= state_of(work).items()
    finish(start_check(tmp_path, "mv", "work", "work.old", flags=["--out=work/checked"]))
    assert "Give --out a folder that the script leaves alone" in Result.load(work / "checked").reason


def test_a_removed_file_is_not_copied_on_another_file_system_either(tmp_path):
    elsewhere = Path("/dev/shm", f"parallelx-test-{os.getpid()}")
    make(elsewhere, "old.pt")
    try:
        before = state_of(elsewhere)
        check(tmp_path, ("rm", "-r", elsewhere))
        assert state_of(elsewhere) == before
    finally:
        (elsewhere / "old.pt").unlink(missing_ok=True)
        elsewhere.rmdir()


def test_what_other_programs_write_meanwhile_stays(tmp_path, work):
    make(work, "run/old", "run/last", "untouched", "live.log", "rewritten")
    script = """
        rm -r run rewritten; mkdir run; echo script >> live.log
        touch ../cleared; until test -e ../go; do sleep 0.05; done
        echo script > rewritten
    """
    with (work / "live.log").open("a") as live:
        process = start_check(tmp_path, *shell(script))
        wait_until((tmp_path / "cleared").exists)
        for name in ("run/last", "run/fresh", "untouched", "rewritten"):
            (work / name).write_text("other")
        print("other", file=live, flush=True)
        (tmp_path / "go").touch()
        finish(process)
    files = {name: contents.decode() for name, (_, contents, _) in state_of(work).items() if contents}
    assert files == dict.fromkeys(("run/last", "run/fresh", "untouched", "rewritten"), "other") | {
        "run/old": "a week of work on run/old\n",
        "run/last.before-check": "a week of work on run/last\n",
        "rewritten.before-check": "a week of work on rewritten\n",
        "live.log": "a week of work on live.log\nscript\nother\n",
    }
    assert len(Result.load(tmp_path / "out").notes) == 3


def test_a_file_that_another_program_has_open_is_restored_and_its_later_version_kept(tmp_path, work):
    make(work, "database")
    with (work / "database").open("r+"):
        (note,) = check(tmp_path, shell("echo new > database")).notes
    assert (work / "database").read_text().startswith("a week") and "database.during-check" in note
    assert (work / "database.during-check").read_text() == "new\n"


@pytest.mark.slow
@pytest.mark.parametrize("victims", ["interrupted", "check", "keeper", "both"])
def test_files_come_back_however_the_check_ends(victims, tmp_path, work):
    make(work, "run/weights", "metrics")
    before = state_of(work)
    process = start_check(tmp_path, *shell("rm -r run; exec > metrics; echo new; touch ../ready; exec sleep 600"))
    wait_until((tmp_path / "ready").exists)
    keeper, *command = psutil.Process(process.pid).children(recursive=True)
    if victims == "both":
        keeper.suspend()
    if victims != "keeper":
        process.send_signal(signal.SIGINT if victims == "interrupted" else signal.SIGKILL)
    if victims in ("keeper", "both"):
        for each in [keeper, *command]:
            each.kill()
    finish(process)
    wait_until(lambda: not processes_in(tmp_path))
    if victims == "both":
        finish(start_check(tmp_path, "true"))
    after = state_of(work)
    if victims in ("keeper", "both"):
        # Nobody saw who wrote last, so both versions are kept.
        assert after.pop("metrics.before-check")[1] == before.pop("metrics")[1] and after.pop("metrics")
    assert after == before


@pytest.mark.slow
def test_checks_on_two_machines_agree_on_what_was_there_first(tmp_path, work):
    make(work, "metrics")
    before = state_of(work)
    wait = "until test -e ../{}; do sleep 0.05; done"
    first = start_check(tmp_path, *shell(f"exec > metrics; echo first; touch ../one; {wait.format('two')}"))
    wait_until((tmp_path / "one").exists)
    second = start_check(tmp_path, *shell(f"echo second > metrics; touch ../two; {wait.format('three')}"))
    finish(first)
    (tmp_path / "three").touch()
    finish(second)
    assert state_of(work) == before


def test_a_file_that_cannot_be_set_aside_is_not_changed(tmp_path, work):
    (work / "large").write_bytes(b"x" * 2**21)

    def leave_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    finish(start_check(tmp_path, *shell("echo new > large"), preexec_fn=leave_no_room))
    assert (work / "large").read_bytes() == b"x" * 2**21
    # A file system that shares blocks between copies needs no room.
    assert "large, which cannot be backed up" in (reason := Result.load(tmp_path / "out").reason) or "ended" in reason


def test_a_python_that_the_guard_cannot_follow_is_stopped_before_its_script(tmp_path, work):
    make(work, "weights")
    process = start_check(tmp_path, *shell('echo "$PYTHONPATH" > ../partial; mv ../partial ../path; exec sleep 600'))
    wait_until((tmp_path / "path").exists)
    # As ssh would, this starts it with the command's PYTHONPATH but not below the command.
    environment = os.environ | {"PYTHONPATH": (tmp_path / "path").read_text().strip()}
    subprocess.run([sys.executable, "-c", "import os; os.remove('weights')"], cwd=work, env=environment, timeout=60)
    assert "UNSUPPORTED" in finish(process)[1] and (work / "weights").exists()


def test_a_system_without_the_guard_is_refused_before_the_command_starts(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "why_unavailable", lambda: "Invalid argument")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    arguments = [f"--out={tmp_path / 'out'}", "--wandb=disabled", "--", "touch", str(tmp_path / "ran")]
    assert main(arguments) == 2 and "--unguarded-files" in capsys.readouterr().err and not os.listdir(tmp_path)
    assert main(["--unguarded-files", *arguments]) == 1 and (tmp_path / "ran").exists()


def test_only_a_checks_own_files_in_out_are_replaced(tmp_path):
    make(tmp_path, "out/logs/command.log")
    for _ in range(2):
        check(tmp_path, ("echo", "hello"))
    logs = {path.name: path.read_text() for path in (tmp_path / "out/logs").iterdir()}
    assert logs == {
        "command.log": "a week of work on out/logs/command.log\n",
        "command-2.log": "# parallelx check\nhello\n",
    }
    Result("pass", config={"task": {"name": "finetune"}}).save(tmp_path / "out")
    before = state_of(tmp_path)
    status, screen = finish(start_check(tmp_path, "touch", "ran"))
    assert status == 2 and "is not a check's result" in screen and state_of(tmp_path) == before
