"""DeepSpeed's pipeline engine. Our plan cuts the stages; the schedule, the sends, the ties and the step are its own."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from parallelx.backends.deepspeed.settings import Settings, zero_stage
from parallelx.backends.deepspeed.training import TrainingEngine
from parallelx.backends.engine import part_count
from parallelx.data import outputs
from parallelx.data.batch import ModelInputs
from parallelx.jobs.job import Job, NamedTensors
from parallelx.models.structure import ancestors
from parallelx.models.weights import weights_of
from parallelx.parallel.comm import serialize
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.pipeline import wire
from parallelx.parallel.pipeline.inference import PipelineInference
from parallelx.parallel.pipeline.stage import Stages
from parallelx.parallel.placement import Placement

# A micro-batch's number and the description of its transcript, pickled; then the transcript as one vector.
Message = tuple[torch.Tensor, ...]


class PipelineEngine(TrainingEngine):
    title = "DeepSpeed's pipeline engine"

    def __init__(self, deepspeed: Any, job: Job, mesh: Mesh, settings: Settings) -> None:
        assert job.plan.pipeline is not None
        model = job.model.meta_model(job.weight_dtype)
        self._placement = Placement(model, job.plan, mesh)
        stages = Stages(model, job.plan.pipeline, mesh.pipeline.rank, mesh.device)
        self._pipeline = PipelineInference(model, stages, mesh.pipeline, mesh.device)
        self._own_modules = {name for _, name, _ in job.plan.pipeline.stages[mesh.pipeline.rank].calls}
        weights = weights_of(job.model, model, job.scratch)
        self._placement.load_buffers(weights)
        self._placement.load(list(self._placement.places), weights)
        # Each with the weight of its loss, or None where its output is wanted.
        self._microbatches: list[tuple[ModelInputs, float | None]] = []
        self._outputs: list[Any] = []
        self._inspect: Callable[[NamedTensors], None] | None = None
        # Without clipping or ZeRO, the norm that DeepSpeed computes has no effect, so it is not held against it.
        self._unclipped_norm: float | None = None
        super().__init__(deepspeed, job, mesh, settings, model)
        self._pause_before_steps()
        if zero_stage(job) > mesh.layout.zero:
            self.notes.append(
                f"{self.title} ran with ZeRO stage 1, which shards nothing on one data rank: "
                "at stage 0 it clips gradients by the norm of the first pipeline stage alone."
            )

    def module(self) -> nn.Module:
        """Every stage has as many layers, so that a uniform partition gives each rank its own."""
        pipe, places = self.deepspeed.pipe, self._placement.places
        held = {name: self._placement.parameter(name) for name in self._placement.held}
        tied = [name for name, place in places.items() if len(place.owners) > 1]
        layers: list[Any] = []
        for stage in range(self.mesh.pipeline.size):
            layers += [
                pipe.TiedLayerSpec(f"tie{number}", _Tie, held.get(name))
                if stage in places[name].owners
                else nn.Identity()
                for number, name in enumerate(tied)
            ]
            layers.append(pipe.LayerSpec(_Stage, [held[name] for name in held if name not in tied], self._run_stage))
        return pipe.PipelineModule(layers, self.mesh.pipeline.size, partition_method="uniform", dynamic_shape=True)

    def forward(self, batch: ModelInputs, *, gather: bool) -> Any:
        pieces = self.deal(self.place(batch), part_count(self.job))
        self._microbatches, self._outputs = [(piece.batch, None) for piece in pieces], []
        self.wrapper.eval_batch(self._numbers(), compute_loss=False, reduce_output=None)
        counted = [self.counted(*pair) for pair in zip(pieces, self._outputs, strict=False)]
        own, self._outputs = outputs.join([each for each in counted if each]), []
        if not gather:
            return own and own["output"]
        return self.join_data_ranks(
            serialize.broadcast(self.mesh.pipeline, own, self._pipeline.last_rank, self.mesh.device)
        )

    def train_step(
        self, batch: ModelInputs, inspect: Callable[[NamedTensors], None] | None = None
    ) -> tuple[float, float]:
        parts = self.weigh(batch, part_count(self.job))
        # DeepSpeed takes the mean over micro-batches.
        self._microbatches, self._inspect = [(part, weight * len(parts)) for part, weight in parts], inspect
        loss = self.wrapper.train_batch(self._numbers()).item()
        return loss, self.gradient_norm() if self._unclipped_norm is None else self._unclipped_norm

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._placement.whole(lambda _, parameter: parameter)

    def gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._placement.whole(lambda _, parameter: self.gradient(parameter))

    def computes(self, module: str) -> bool:
        return not self._own_modules.isdisjoint(ancestors(module))

    def _numbers(self) -> Iterator[tuple[Message, torch.Tensor]]:
        """Every stage has the micro-batches, so DeepSpeed's loader only says which comes next."""
        return (((_header(number, None),), torch.zeros(1)) for number in range(len(self._microbatches)))

    def _run_stage(self, message: Message) -> Message | torch.Tensor:
        stage = self.mesh.pipeline.rank
        number, description = pickle.loads(message[0].cpu().numpy().tobytes())
        batch, weight = self._microbatches[number]
        received = wire.unpack(description, message[1]) if stage else {}
        output = self._pipeline.run_stage(stage, received, batch | self.options)
        if stage < self._pipeline.last_rank:
            description, sent = serialize.describe(output)
            return _header(number, description).to(self.mesh.device), wire.pack(sent, *wire.fitting([description]))
        if weight is None:
            self._outputs.append(output)
            return torch.zeros((), device=self.mesh.device)
        return output["loss"].float() * weight

    def _pause_before_steps(self) -> None:
        """`train_batch` runs the optimizer too, and has no hook at which the gradients could be read."""
        step = self.wrapper._take_model_step

        def inspected(*args: Any, **kwargs: Any) -> None:
            if not (self.job.config.task.clip or zero_stage(self.job)):
                self._unclipped_norm = self._placement.gradient_norm().item()
            if self._inspect:
                self._inspect(self.gradients())
            step(*args, **kwargs)

        self.wrapper._take_model_step = inspected


class _Tie(nn.Identity):
    """Declares a parameter that several stages use."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight


class _Stage(nn.Module):
    def __init__(self, parameters: list[nn.Parameter], run: Callable[[Message], Any]) -> None:
        super().__init__()
        self.held, self._run = nn.ParameterList(parameters), run

    def forward(self, message: Message) -> Any:
        return self._run(message)


def _header(number: int, description: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(pickle.dumps((number, description))), dtype=torch.uint8)
