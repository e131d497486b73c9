import contextlib
import json
import os
import pickle
import signal
import socket
import sys
import time
from multiprocessing.connection import Client

import pytest

from parallelx.errors import UserError
from parallelx.jobs.ranks.cluster import network
from parallelx.jobs.ranks.cluster.membership import first_host, read_membership
from parallelx.jobs.ranks.cluster.network import free_port
from parallelx.jobs.ranks.failures import came_from_outside
from tests.ranks.helpers import eventually, listed_pids, listening_addresses, running

PROGRAM = ["-m", "tests.ranks.cluster_program"]
SBATCH_SHELL = {"SLURM_JOB_ID": "812", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_NODEID": "0"}


def srun_task(rank, tasks, nodes=1):
    return SBATCH_SHELL | {
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_NUM_NODES": str(nodes),
        "SLURM_STEP_NODELIST": "gpu[07-09]",
        "SLURM_PROCID": str(rank),
        "SLURM_NODEID": str(rank * nodes // tasks),
    }


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def start_task(tmp_path, port):
    """Starts one task of a step on one machine, as srun would."""
    with contextlib.ExitStack() as stack:

        def start(rank, tasks, jobs, **environment):
            environment |= srun_task(rank, tasks) | {"PARALLELX_CLUSTER_PORT": str(port)}
            return stack.enter_context(running([sys.executable, *PROGRAM, json.dumps(jobs)], tmp_path, **environment))

        yield start


def finish(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return json.loads(output) if output else None


@pytest.mark.slow
def test_two_torchrun_nodes_share_no_folder_and_survive_faults(tmp_path, port):
    jobs = [
        ["all_reduce", 2],
        ["misbehave", 2, "raise_after_hanging_up", 1],
        ["misbehave", 2, "get_killed", 1],
        ["misbehave", 2, "kill_server", 1],
        ["all_reduce", 1],
        ["all_reduce", 3],
        ["all_reduce", 2],
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}"]

    def start_node(node):
        command = [*torchrun, f"--node-rank={node}", *PROGRAM, json.dumps(jobs), "torch"]
        return running(command, tmp_path / f"node{node}", PARALLELX_CLUSTER_PORT=str(port))

    with start_node(0) as lead, start_node(1) as follower:
        first, raised, killed, lost, smaller, larger, last = finish(lead)
        assert finish(follower) is None
    assert [(value["total"], value["local"]) for value in first + last] == 4 * [(3, [0, 1])]
    assert raised == "rank 1 raised ValueError: planted fault"
    assert killed.startswith("rank 1 was killed by SIGKILL")
    assert lost.startswith("rank 1 was lost because the server that forks it died")
    assert [value["total"] for value in smaller] == [1]
    assert larger.startswith("The layout needs 3 ranks, but only 2 were started")
    assert "rank 1 has 3" in (tmp_path / "node0" / "logs" / "rank1.log").read_text()
    assert not (tmp_path / "node1" / "logs").exists()
    assert not list(tmp_path.glob("*/temp/parallelx-*"))


def test_slurm_tasks_on_one_machine_use_a_private_key_file_and_a_file_store(start_task, tmp_path):
    tasks = [start_task(rank, 3, [["echo_rank", 3], ["echo_rank", 2]]) for rank in range(3)]
    whole, smaller = ([rank for rank, _ in values] for values in finish(tasks[0]))
    assert [finish(task) for task in tasks[1:]] == [None, None]
    assert [(rank["local_rank"], rank["local_world_size"]) for rank in whole] == [(0, 3), (1, 3), (2, 3)]
    assert [(rank["local_rank"], rank["local_world_size"]) for rank in smaller] == [(0, 2), (1, 2)]
    assert whole[2]["init_method"].startswith("file://")
    assert (tmp_path / "config" / "parallelx" / "cluster-key").stat().st_mode & 0o777 == 0o600


def test_a_lost_follower_fails_its_jobs_but_not_smaller_ones(start_task, tmp_path):
    jobs = [["meet_fault", 2, "kill_follower", 1], ["echo_rank", 2], ["echo_rank", 1]]
    lead, _ = (start_task(rank, 2, jobs) for rank in range(2))
    during, after, smaller = finish(lead)
    assert during.startswith("rank 1 was lost: its process on") and after == during
    assert came_from_outside(during)
    assert len(smaller) == 1
    assert eventually(lambda: not list((tmp_path / "temp").iterdir()))


def test_followers_leave_with_a_lead_that_ran_no_job(start_task):
    lead, follower = (start_task(rank, 2, []) for rank in range(2))
    assert (finish(lead), finish(follower)) == ([], None)


def test_followers_leave_with_a_killed_lead(start_task, tmp_path):
    lead, follower = (start_task(rank, 2, [["meet_fault", 2, "hang", 1]]) for rank in range(2))
    log = tmp_path / "logs" / "rank1.log"
    assert eventually(lambda: log.exists() and log.read_text())
    lead.kill()
    assert finish(follower) is None
    assert eventually(lambda: not list((tmp_path / "temp").iterdir()))


def test_the_lead_listens_on_loopback_and_admits_only_its_key(start_task, port):
    lead = start_task(0, 2, [["echo_rank", 2]], PARALLELX_CLUSTER_KEY="right")
    assert eventually(lambda: listening_addresses(lead.pid) == [("127.0.0.1", port)])
    with socket.create_connection(("127.0.0.1", port)):  # says nothing, and must hold nobody up
        mistaken = start_task(1, 2, [], PARALLELX_CLUSTER_KEY="wrong")
        assert "have different keys" in mistaken.communicate(timeout=15)[1]
        assert mistaken.returncode == 1
        start_task(1, 2, [], PARALLELX_CLUSTER_KEY="right")
        assert len(finish(lead)[0]) == 2


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.slow
def test_a_message_without_the_key_is_not_unpickled(start_task, port, tmp_path):
    lead = start_task(0, 2, [["echo_rank", 2]])
    assert eventually(lambda: listening_addresses(lead.pid))
    with Client(("127.0.0.1", port)) as stray, pytest.raises((EOFError, ConnectionError)):
        stray.send_bytes(pickle.dumps(MakesFolder()))
        while True:
            stray.recv_bytes()
    start_task(1, 2, [])
    assert len(finish(lead)[0]) == 2
    assert not (tmp_path / "unpickled").exists()


def test_a_follower_gives_up_on_a_listener_that_says_nothing(monkeypatch):
    monkeypatch.setattr(network, "PATIENCE_SECONDS", 1)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        socket.create_connection(silent.getsockname()) as link,
        pytest.raises(OSError),
    ):
        network.authenticate(link, b"key", is_lead=False)


@pytest.mark.slow
def test_the_port_closes_once_all_have_joined_and_a_suspended_lead_sees_no_hang(start_task, tmp_path):
    lead, _ = (start_task(rank, 2, [["report_until", 2, "done"]], JOB_TIMEOUT="1") for rank in range(2))
    assert eventually(lambda: len(listed_pids(tmp_path)) == 2)
    assert eventually(lambda: not listening_addresses(lead.pid))
    lead.send_signal(signal.SIGSTOP)
    time.sleep(1.2)
    lead.send_signal(signal.SIGCONT)
    time.sleep(0.3)
    (tmp_path / "done").touch()
    assert finish(lead) == [[None, None]]


@pytest.mark.slow
def test_a_frozen_server_behind_a_follower_is_replaced(start_task):
    jobs = [["meet_fault", 2, "freeze_server", 1], ["echo_rank", 2]]
    lead, _ = (start_task(rank, 2, jobs, JOB_TIMEOUT="1") for rank in range(2))
    frozen, after = finish(lead)
    assert frozen.startswith("rank 1 made no progress")
    assert len(after) == 2


def test_a_taken_port_is_explained(start_task, port):
    with socket.create_server(("127.0.0.1", port)):
        assert "Set PARALLELX_CLUSTER_PORT to a free port" in finish(start_task(0, 2, [["echo_rank", 2]]))[0]


@pytest.mark.parametrize("environment", [{}, SBATCH_SHELL, srun_task(0, 1), {"RANK": "1", "WORLD_SIZE": "2"}])
def test_a_single_process_is_a_local_run(environment):
    assert read_membership(environment) is None


def test_slurm_tasks_find_the_lead_on_the_first_node():
    lead, follower = (read_membership(srun_task(rank, 6, nodes=3)) for rank in (0, 5))
    assert (follower.rank, follower.world_size, follower.node, follower.lead_address) == (5, 6, 2, "gpu07")
    assert follower.lead_port == lead.lead_port


def test_torchrun_inside_srun_takes_its_ranks_from_torchrun():
    torchrun = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "gpu07", "MASTER_PORT": "29500"}
    membership = read_membership(srun_task(1, 2, nodes=2) | torchrun)
    assert (membership.rank, membership.world_size) == (5, 8)


@pytest.mark.parametrize("port", ["many", "70000"])
def test_a_malformed_port_is_explained(port):
    with pytest.raises(UserError, match=port):
        read_membership(srun_task(0, 2) | {"PARALLELX_CLUSTER_PORT": port})


@pytest.mark.parametrize(
    ("hosts", "first"), [("a", "a"), ("a1,b2", "a1"), ("n[008,010-012],m1", "n008"), ("r[1-2]n[03-04]-ib", "r1n03-ib")]
)
def test_first_host(hosts, first):
    assert first_host(hosts) == first
