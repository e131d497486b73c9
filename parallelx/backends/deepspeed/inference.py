"""`deepspeed.init_inference`, with AutoTP on the tensor axis."""

from types import SimpleNamespace
from typing import Any

from parallelx.backends.deepspeed.settings import output_limit, save_config
from parallelx.backends.engine import BaseEngine
from parallelx.backends.refusals import refusing
from parallelx.jobs.job import Job
from parallelx.parallel.mesh import Mesh


class InferenceEngine(BaseEngine):
    """One rank of a model that `deepspeed.init_inference` has wrapped."""

    def __init__(self, deepspeed: Any, job: Job, mesh: Mesh, model: Any) -> None:
        super().__init__(job, mesh, model)
        tensor: dict[str, Any] = {"tp_size": mesh.tensor.size}
        config = {"dtype": job.config.dtype, "max_out_tokens": output_limit(job), "tensor_parallel": tensor}
        save_config(job, config)
        if mesh.tensor.size > 1 and mesh.data.size > 1:
            # Left to itself, it takes the first ranks for the only tensor group.
            group = mesh.tensor.process_group
            tensor |= {"tp_group": group, "mpu": SimpleNamespace(get_model_parallel_group=lambda: group)}
        with refusing(f"DeepSpeed's inference engine cannot start on {type(model).__name__}"):
            self.wrapper = deepspeed.init_inference(model, config | {"dtype": job.dtype})
