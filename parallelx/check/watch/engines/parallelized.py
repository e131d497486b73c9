"""A model that `parallelx.parallelize` has split."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from parallelx.check.record import Position, Setup
from parallelx.check.watch.engines.base import EngineAdapter, Held, around
from parallelx.errors import Unsupported
from parallelx.models.structure import owner
from parallelx.utils.watching import Watched


class Parallelized(EngineAdapter):
    runs_backward = True

    def __init__(self, model: Any) -> None:
        self._model, mesh = model, model.mesh
        if mesh.context.size > 1 or mesh.expert.size > 1 or mesh.layout.sequence:
            raise Unsupported(f"{mesh.layout.name} cannot be watched. Call model.verify(batch) in the script.")
        layout = mesh.layout.model_dump(include={"tensor", "pipeline", "zero", "replicas"})
        self.setup = Setup("parallelize", Position(mesh.data.rank, mesh.tensor.rank, mesh.pipeline.rank), layout)

    @classmethod
    def find(cls, model: nn.Module, wrappers: list[Any]) -> EngineAdapter | None:
        return next(map(cls, around(model, wrappers, "ParallelModel")), None)

    def computes(self, module: str) -> bool:
        return self._model.computes(module)

    def watch(self, module: str, output: torch.Tensor) -> Watched:
        return self._model.watch(module, output)

    def parameters(self) -> list[Held]:
        self._model.data_axis.reshard()
        placement = self._model.placement
        trained = {name for name in placement.held if placement.parameter(name).requires_grad}
        trained = set().union(*self._model.mesh.pipeline.gather_objects(trained))
        return [self._held(name, name in trained) for name in placement.places]

    def buffers(self, model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        return iter((dict(super().buffers(model)) | dict(self._model.placement.whole_buffers())).items())

    def _held(self, name: str, trains: bool) -> Held:
        placement = self._model.placement
        place, own = placement.places[name], placement.parameter(name)
        gather: Any = functools.partial(placement.whole_of, name)

        def state_tensor(value: torch.Tensor | None) -> Any:
            """In its own dtype, where `gather` gives the parameter's."""
            return gather(value).to(agreed(getattr(value, "dtype", None)))

        def agreed(own: Any) -> Any:
            return self._model.mesh.pipeline.gather_objects(own)[place.owners[0]]

        return Held(
            [owner(self._model.module, alias) for alias in place.names],
            [own, self._model],
            trains,
            place.dtype,
            lambda: gather(own.detach()),
            lambda: gather(own.grad),
            state_tensor,
            agreed,
        )
