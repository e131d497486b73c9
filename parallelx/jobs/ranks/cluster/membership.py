"""Reads this process's place in a cluster from what torchrun, Slurm or submitit put in the environment."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from parallelx.errors import UserError

PORT_VARIABLE = "PARALLELX_CLUSTER_PORT"
LOOPBACK_ADDRESS = "127.0.0.1"

# Below torchrun's default ports and the kernel's ephemeral range.
_PORTS = range(20000, 29000)


@dataclass(frozen=True, kw_only=True)
class Membership:
    """This process's rank in a launch, and where to find the lead, which is rank 0."""

    rank: int
    world_size: int
    node: int
    """Equal for the ranks of one machine, and 0 on the lead's."""
    lead_address: str
    lead_port: int
    launch_id: str
    """Equal for all ranks of this launch, and different for launches that could meet."""
    torchrun_store: tuple[str, int] | None = None

    @property
    def lead_place(self) -> str:
        return f"{self.lead_address}:{self.lead_port}"


def read_membership(environment: Mapping[str, str]) -> Membership | None:
    """Read the launcher's variables. None for a local run, which includes any launch of a single process."""
    # torchrun comes first: under `srun torchrun`, Slurm's tasks are the agents, not the ranks.
    try:
        if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
            membership = _from_torchrun(environment)
        elif "SUBMITIT_LOCAL_NTASKS" in environment:
            membership = _from_local_submitit(environment)
        elif "SLURM_STEP_NUM_TASKS" in environment:  # set by srun; an sbatch or salloc shell has only SLURM_NTASKS
            membership = _from_slurm(environment)
        else:
            return None
    except (KeyError, ValueError) as error:
        raise UserError(f"A launcher's environment variable is missing or malformed: {error}.") from error
    return membership if membership.world_size > 1 else None


def _from_torchrun(environment: Mapping[str, str]) -> Membership:
    rank, world_size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    address, port = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
    one_machine = int(environment.get("LOCAL_WORLD_SIZE", 1)) == world_size or address == "localhost"
    launch_id = f"torchrun-{port}-{environment.get('TORCHELASTIC_RUN_ID', '')}"
    return Membership(
        rank=rank,
        world_size=world_size,
        node=rank - int(environment.get("LOCAL_RANK", 0)),
        lead_address=LOOPBACK_ADDRESS if one_machine else address,
        lead_port=_choose_port(environment, zlib.crc32(launch_id.encode())),
        launch_id=launch_id,
        torchrun_store=(address, port) if environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else None,
    )


def _from_slurm(environment: Mapping[str, str]) -> Membership:
    job, step = int(environment["SLURM_JOB_ID"]), int(environment["SLURM_STEP_ID"])
    one_machine = int(environment["SLURM_STEP_NUM_NODES"]) == 1
    return Membership(
        rank=int(environment["SLURM_PROCID"]),
        world_size=int(environment["SLURM_STEP_NUM_TASKS"]),
        node=int(environment["SLURM_NODEID"]),
        lead_address=LOOPBACK_ADDRESS if one_machine else first_host(environment["SLURM_STEP_NODELIST"]),
        # Jobs that share a node have nearby numbers, which a hash would sometimes send to one port.
        lead_port=_choose_port(environment, 37 * job + step),
        launch_id=f"slurm-{job}-{step}",
    )


def _from_local_submitit(environment: Mapping[str, str]) -> Membership:
    launch_id = f"submitit-{environment['SUBMITIT_LOCAL_JOB_ID']}"
    return Membership(
        rank=int(environment["SUBMITIT_LOCAL_GLOBALID"]),
        world_size=int(environment["SUBMITIT_LOCAL_NTASKS"]),
        node=0,
        lead_address=LOOPBACK_ADDRESS,
        lead_port=_choose_port(environment, zlib.crc32(launch_id.encode())),
        launch_id=launch_id,
    )


def _choose_port(environment: Mapping[str, str], number: int) -> int:
    port = int(environment.get(PORT_VARIABLE) or _PORTS[number % len(_PORTS)])
    if not 0 < port < 65536:
        raise ValueError(f"{PORT_VARIABLE}={port} is not a port")
    return port


def first_host(host_list: str) -> str:
    """The first name of a Slurm list such as "gpu[07-09,12],login1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", host_list).split(",")[0]
