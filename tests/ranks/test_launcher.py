import os
import signal
import time

import psutil
import pytest

from parallelx.errors import ConfigError, Unsupported, UserError
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.launcher import Launcher
from parallelx.utils import progress
from tests.ranks.helpers import WORKERS, eventually


def call(launcher, logs, function, *args, timeout=30, **options):
    return launcher.call(f"{WORKERS}:{function}", *args, name="reference", logs=logs, timeout=timeout, **options)


def test_ranks_reduce_over_loopback(torch_launcher, tmp_path):
    values = torch_launcher.run_ranks(f"{WORKERS}:all_reduce", world_size=3, logs=tmp_path, timeout=30)
    assert [value["total"] for value in values] == [6, 6, 6]
    assert [value["local"] for value in values] == [[0, 3], [1, 3], [2, 3]]
    assert {address for value in values for address in value["listening"]} == {"127.0.0.1"}


def test_large_values_travel_both_ways(launcher, tmp_path):
    data = os.urandom(20_000_000)
    values = launcher.run_ranks(f"{WORKERS}:echo_rank", data, world_size=2, logs=tmp_path, timeout=30)
    assert [(rank.rank, echoed == data) for rank, echoed in values] == [(0, True), (1, True)]


def test_output_is_appended_to_each_ranks_log(launcher, tmp_path, capfd):
    for _ in range(2):
        launcher.run_ranks(f"{WORKERS}:speak", world_size=2, logs=tmp_path / "new", timeout=30)
    assert (tmp_path / "new" / "rank1.log").read_text() == 2 * "stdout of 1\nstderr of 1\nnative of 1"
    assert capfd.readouterr() == ("", "")


def test_an_unwritable_log_does_not_fail_the_job(launcher, tmp_path):
    (tmp_path / "file").touch()
    assert launcher.run_ranks(f"{WORKERS}:speak", world_size=1, logs=tmp_path / "file", timeout=30) == [None]


def test_workers_get_the_current_surroundings(launcher, tmp_path, monkeypatch):
    call(launcher, tmp_path, "echo", None)
    (tmp_path / "written_late.py").write_text("def answer(): return 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATE", "yes")
    monkeypatch.delenv("PATH")
    seen = call(launcher, tmp_path, "look_around")
    assert seen["folder"] == str(tmp_path.resolve())
    assert seen["environment"]["SET_LATE"] == "yes"
    assert "PATH" not in seen["environment"]
    assert launcher.call("written_late:answer", name="late", logs=tmp_path, timeout=30) == 42


def test_only_ranks_get_rank_variables(launcher, tmp_path, monkeypatch):
    outer = {"RANK": "7", "TORCHELASTIC_USE_AGENT_STORE": "True", "PARALLELX_CLUSTER_KEY": "secret"}
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    assert not outer.keys() & call(launcher, tmp_path, "look_around")["environment"].keys()
    seen = launcher.run_ranks(f"{WORKERS}:look_around", world_size=2, logs=tmp_path, timeout=30)[1]["environment"]
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"]
    assert [seen[name] for name in names] == ["1", "2", "1", "2", "2"]


def test_preload_reaches_later_workers_and_ignores_failures(launcher, tmp_path):
    assert "colorsys" not in call(launcher, tmp_path, "look_around")["modules"]
    launcher.preload(["no_such_module", "colorsys"])
    assert "colorsys" in call(launcher, tmp_path, "look_around")["modules"]


def test_slow_imports_do_not_count_against_the_timeout(tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text("import os, time; time.sleep(1.2); os.environ['SET_ON_IMPORT'] = '1'")
    monkeypatch.syspath_prepend(tmp_path)
    other = Launcher([WORKERS, "slow_import"])
    try:
        assert call(other, tmp_path, "look_around", timeout=0.8)["environment"]["SET_ON_IMPORT"] == "1"
    finally:
        other.close()


def test_progress_restarts_the_timeout_while_the_parent_sleeps(launcher, tmp_path):
    texts = []
    before = time.thread_time()
    call(launcher, tmp_path, "report_for", 1.5, timeout=1, on_progress=texts.append)
    assert time.thread_time() - before < 0.1
    assert texts == ["first", "last"]


def test_progress_outside_a_worker_does_nothing():
    progress.report()
    progress.report("text")


@pytest.mark.parametrize("error", [UserError("no such file"), ConfigError(["one.", "two."]), Unsupported("cannot")])
def test_explained_errors_arrive_as_they_are(launcher, tmp_path, error):
    with pytest.raises(type(error)) as caught:
        call(launcher, tmp_path, "throw", error)
    assert (type(caught.value), caught.value.args) == (type(error), error.args)


@pytest.mark.parametrize(
    ("function", "args", "reason"),
    [
        (f"{WORKERS}:throw", [SystemExit(0)], "plan raised SystemExit: 0"),
        (f"{WORKERS}:throw", [MemoryError()], "plan ran out of memory"),
        (f"{WORKERS}:absent", [], "plan raised AttributeError"),
        ("threading:Lock", [], "plan raised TypeError: cannot pickle"),
    ],
)
def test_a_failed_call_is_named(launcher, tmp_path, function, args, reason):
    with pytest.raises(WorkerFailed, match=f"^{reason}"):
        launcher.call(function, *args, name="plan", logs=tmp_path, timeout=30)


def test_a_server_that_died_between_jobs_is_replaced(launcher, tmp_path):
    server = call(launcher, tmp_path, "look_around")["server"]
    (launcher.scratch / "kept").touch()
    os.kill(server, signal.SIGKILL)
    assert eventually(lambda: launcher._local.channel.closed)
    assert call(launcher, tmp_path, "look_around")["server"] != server
    assert (launcher.scratch / "kept").exists()


def test_files_and_memory_stay_flat(launcher, tmp_path):
    launcher.preload([WORKERS])
    server = psutil.Process(call(launcher, tmp_path, "look_around")["server"])

    def launch(times):
        for _ in range(times):
            launcher.run_ranks(f"{WORKERS}:echo_rank", bytes(200_000), world_size=2, logs=tmp_path, timeout=30)
            with pytest.raises(WorkerFailed):
                call(launcher, tmp_path, "get_killed")
        files = (psutil.Process().num_fds(), server.num_fds(), len(list(launcher.scratch.iterdir())))
        return files, server.memory_info().rss

    files_before, memory_before = launch(5)
    files_after, memory_after = launch(40)
    assert all(after <= before for after, before in zip(files_after, files_before, strict=True))
    assert memory_after - memory_before < 2_000_000
    assert server.children() == []
