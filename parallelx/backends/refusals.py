"""Turns what another engine cannot do into the verdict `unsupported`, with the engine's own reason."""

import contextlib
import re
import traceback
from collections.abc import Iterator

import torch
from hydra.utils import get_object

from parallelx.config.schema import Config
from parallelx.errors import Unsupported, UserError
from parallelx.parallel.mesh import Mesh
from parallelx.utils.gpu import is_gpu

_LONGEST_CAUSE = 200
# An error of the machine or of another rank says nothing about the engine.
_NOT_THE_ENGINE = re.compile(r"out of memory|allocate memory|by (remote )?peer|gloo.transport", re.IGNORECASE)


@contextlib.contextmanager
def refusing(what: str, advice: str = "try backend=torch") -> Iterator[None]:
    """Turn an exception in the block into Unsupported, unless the user, the machine or another rank is at fault.

    Keep the block to the engine's own call, so that a bug of ours stays an `error`.
    """
    try:
        yield
    except (Unsupported, UserError, ImportError, MemoryError, OSError, torch.distributed.DistError):
        raise
    except Exception as error:
        if _NOT_THE_ENGINE.search(str(error)):
            raise
        # For the rank's log.
        traceback.print_exc()
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE].rstrip(".")
        raise Unsupported(f"{what} ({type(error).__name__}: {cause}); {advice}.") from error


def task_does(config: Config, ability: str) -> bool:
    """Whether the job's task `trains`, `generates` or is `exact`."""
    return getattr(get_object(str(config.task.target).replace(":", ".")), ability)


def refuse_our_tensor_plan(config: Config, engine: str) -> None:
    if config.parallel.plan:
        raise Unsupported(f"{engine} splits tensors by its own plan, so parallel.plan needs backend=torch.")


def refuse_shared_gpu(mesh: Mesh, engine: str) -> None:
    if is_gpu(mesh.device) and mesh.world.size > 1 and not mesh.world.uses_nccl:
        raise Unsupported(f"{engine} needs a GPU for each rank; set device=cpu, or use backend=torch.")
