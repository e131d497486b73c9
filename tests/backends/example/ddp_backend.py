from torch.nn.parallel import DistributedDataParallel

from parallelx.backends.base import Backend
from parallelx.backends.engine import BaseEngine
from parallelx.errors import Unsupported
from parallelx.models.whole import whole_model
from parallelx.planning.plan import Plan


class DDPBackend(Backend):
    def __init__(self, bucket_mb):
        self.bucket_mb = bucket_mb

    def plan(self, config, meta_model, example):
        layout = config.parallel
        if layout.tensor > 1 or layout.pipeline > 1 or layout.zero:
            raise Unsupported("DDP only copies the model; choose parallel=dp2.")
        return Plan()

    def build(self, job, mesh):
        model = whole_model(job.model, job.weight_dtype).to(mesh.device)
        ddp = DistributedDataParallel(
            model,
            process_group=mesh.data.process_group,
            bucket_cap_mb=self.bucket_mb,
            find_unused_parameters=True,
        )
        return BaseEngine(job, mesh, model, wrapper=ddp)
