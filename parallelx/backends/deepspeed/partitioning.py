"""Loads a model for ZeRO-3, one parameter at a time."""

from typing import Any

from torch import nn

from parallelx.backends.refusals import refusing
from parallelx.jobs.job import Job
from parallelx.models.weights import weights_of
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.placement import Placement
from parallelx.planning.plan import Plan


def partitioned_model(deepspeed: Any, job: Job, mesh: Mesh, config: dict[str, Any]) -> Any:
    """The model as `zero.Init` leaves it. Each parameter is partitioned before the next is read.

    `deepspeed.initialize` would move a plain model to the device whole, and only then partition it.
    """
    model = job.model.meta_model(job.weight_dtype)
    placement, weights = Placement(model, Plan(), mesh), weights_of(job.model, model, job.scratch)
    placement.load_buffers(weights)
    first: Any = None
    for name in placement.places:
        placement.load([name], weights)
        parameter = placement.parameter(name)
        with refusing(f"DeepSpeed's ZeRO-3 cannot partition {type(model).__name__}"):
            if first is None:
                first = parameter
                deepspeed.zero.Init(nn.ParameterList([first]), config_dict_or_path=config)
            else:
                first.convert_to_zero_parameters([parameter])
    return model
