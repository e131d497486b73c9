"""DeepSpeed's AutoEP on the expert axis. It replaces each layer of experts with one of its own."""

from collections.abc import Iterator
from typing import Any

import torch

from parallelx.backends.deepspeed.settings import DeepSpeedSettings
from parallelx.backends.deepspeed.training import Select, TrainingEngine
from parallelx.errors import Unsupported
from parallelx.jobs.job import Job
from parallelx.models.structure import ancestors
from parallelx.parallel.mesh import Mesh


def check_autoep(job: Job) -> None:
    layout = job.config.parallel
    if layout.zero or layout.world_size != layout.data:
        raise Unsupported("DeepSpeed's AutoEP runs here on the data axis alone, without ZeRO; use backend=torch.")


class AutoEPEngine(TrainingEngine):
    title = "DeepSpeed's AutoEP"
    shards_weights = True

    def __init__(self, deepspeed: Any, job: Job, mesh: Mesh, settings: DeepSpeedSettings, model: Any) -> None:
        self._before = dict(model.named_parameters())
        super().__init__(deepspeed, job, mesh, settings, model)
        self._layers = {name: each for name, each in model.named_modules() if hasattr(each, "_is_autoep_layer")}
        # Only those that it has kept, so that the whole experts are freed.
        kept = set(model.parameters())
        self._before = {name: parameter for name, parameter in self._before.items() if parameter in kept}
        if not self._layers:
            raise Unsupported(f"{self.title} finds no experts in {type(model).__name__}; use backend=torch.")

    def computes(self, module: str) -> bool:
        return self._layers.keys().isdisjoint(list(ancestors(module))[1:])

    def _whole(self, select: Select) -> Iterator[tuple[str, torch.Tensor]]:
        for name in self._shapes:
            parts = [select(each) for each in self._parts(name)]
            if values := [part for part in parts if part is not None]:
                is_spread = name not in self._before and ".experts." in name
                yield name, self.mesh.expert.all_gather(torch.cat(values, 1)).flatten(0, 1) if is_spread else values[0]

    def _parts(self, name: str) -> list[torch.Tensor]:
        """What stands for the plain model's parameter `name` on this rank."""
        if name in self._before:
            return [self._before[name]]
        layer = next(self._layers[outer] for outer in ancestors(name) if outer in self._layers)
        experts, gate = layer.experts, layer.router.gate
        known = {"gate_up_proj": [experts.w1, experts.w3], "down_proj": [experts.w2]}
        known |= {"weight": [gate.weight], "bias": [gate.bias]}
        if (key := name.rpartition(".")[2]) not in known:
            raise Unsupported(f"parallelx cannot tell what {self.title} has made of {name}; use backend=torch.")
        return known[key]
