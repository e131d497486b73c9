"""DeepSpeed's pipeline engine. Our plan cuts the stages; the schedule, the sends, the ties and the step are its own."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from parallelx.backends.deepspeed.settings import DeepSpeedSettings, zero_stage
from parallelx.backends.deepspeed.training import Select, TrainingEngine
from parallelx.backends.engine import part_count
from parallelx.data.splitting import MicroBatch
from parallelx.jobs.job import Job
from parallelx.models.weights import weights_of
from parallelx.parallel.comm import serialize
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.pipeline import send_buffer
from parallelx.parallel.pipeline.inference import PipelineInference
from parallelx.parallel.pipeline.stage import Stages
from parallelx.parallel.placement import Placement
from parallelx.parallel.training.step import OnOutput

# A micro-batch's number and the description of its transcript, pickled; then the transcript as one vector.
Message = tuple[torch.Tensor, ...]


class PipelineEngine(TrainingEngine):
    """One rank of DeepSpeed's pipeline engine, which runs one stage of our pipeline plan."""

    title = "DeepSpeed's pipeline engine"

    def __init__(self, deepspeed: Any, job: Job, mesh: Mesh, settings: DeepSpeedSettings) -> None:
        assert job.plan.pipeline is not None
        model = job.model.meta_model(job.weight_dtype)
        self._placement = Placement(model, job.plan, mesh)
        stages = Stages(model, job.plan.pipeline, mesh.pipeline.rank, mesh.device)
        self._pipeline = PipelineInference(model, stages, mesh.pipeline, mesh.device)
        weights = weights_of(job.model, model, job.scratch)
        self._placement.load_buffers(weights)
        self._placement.load(list(self._placement.places), weights)
        self._microbatches: list[MicroBatch] = []
        # What the last stage does with a micro-batch's output. It returns the loss.
        self._on_output: OnOutput = lambda index, output: None
        # Without clipping or ZeRO, the norm that DeepSpeed computes has no effect, so it is not held against it.
        self._unclipped_norm: float | None = None
        super().__init__(deepspeed, job, mesh, settings, model)
        self.forward_microbatches = part_count(job)
        self._pause_before_steps()
        if zero_stage(job) > mesh.layout.zero:
            self.notes.append(
                f"{self.title} ran with ZeRO stage 1, which shards nothing on one data rank: "
                "at stage 0 it clips gradients by the norm of the first pipeline stage alone."
            )

    def module(self) -> nn.Module:
        """Build the `PipelineModule`.

        Every stage has the same number of layers, so that a uniform partition gives each rank its own.
        """
        pipe, places = self.deepspeed.pipe, self._placement.places
        held = {name: self._placement.parameter(name) for name in self._placement.held}
        tied = [name for name, place in places.items() if len(place.owners) > 1]
        layers: list[Any] = []
        for stage in range(self.mesh.pipeline.size):
            for number, name in enumerate(tied):
                is_held = stage in places[name].owners
                layers.append(pipe.TiedLayerSpec(f"tie{number}", _Tie, held.get(name)) if is_held else nn.Identity())
            layers.append(pipe.LayerSpec(_Stage, [held[name] for name in held if name not in tied], self._run_stage))
        return pipe.PipelineModule(layers, self.mesh.pipeline.size, partition_method="uniform", dynamic_shape=True)

    def run_forward(self, microbatches: list[MicroBatch], keep: OnOutput) -> list[Any]:
        kept = []

        def on_output(index: int, output: Any) -> torch.Tensor:
            kept.append(keep(index, output))
            return torch.zeros((), device=self.mesh.device)

        self._microbatches, self._on_output = microbatches, on_output
        self.wrapper.eval_batch(self._numbers(), compute_loss=False, reduce_output=None)
        return kept

    def run_backward(self, microbatches: list[MicroBatch], loss: OnOutput) -> None:
        """Run forward, backward and the optimizer step.

        The loss is multiplied by the number of micro-batches, because DeepSpeed takes their mean.
        """
        self._microbatches = microbatches
        self._on_output = lambda index, output: loss(index, output) * len(microbatches)
        self.wrapper.train_batch(self._numbers())

    def finish_step(self) -> float:
        return self.gradient_norm() if self._unclipped_norm is None else self._unclipped_norm

    def gather(self, results: list[Any]) -> list[Any]:
        return super().gather(self._pipeline.share(results))

    def sum_losses(self, values: torch.Tensor) -> torch.Tensor:
        return super().sum_losses(self.mesh.pipeline.all_reduce(values))

    def computes(self, module: str) -> bool:
        return self._pipeline.stages.computes(module)

    def _whole(self, select: Select) -> Iterator[tuple[str, torch.Tensor]]:
        return self._placement.whole(lambda _, parameter: select(parameter))

    def _numbers(self) -> Iterator[tuple[Message, torch.Tensor]]:
        """A data iterator of micro-batch indices.

        Every stage has the micro-batches, so DeepSpeed's loader only says which comes next.
        """
        return (((_header(number, None),), torch.zeros(1)) for number in range(len(self._microbatches)))

    def _run_stage(self, message: Message) -> Message | torch.Tensor:
        stage = self.mesh.pipeline.rank
        number, description = pickle.loads(message[0].cpu().numpy().tobytes())
        received = send_buffer.unpack(description, message[1]) if stage else {}
        output = self._pipeline.run_stage(stage, received, self._microbatches[number].batch)
        if stage < self._pipeline.last_rank:
            description, sent = serialize.describe(output)
            packed = send_buffer.pack(sent, *send_buffer.buffer_for([description]), self.mesh.device)
            return _header(number, description).to(self.mesh.device), packed
        return self._on_output(number, output)

    def _pause_before_steps(self) -> None:
        """Wrap DeepSpeed's optimizer step so that the gradients can be read just before it.

        `train_batch` runs the optimizer too, and has no hook for that.
        """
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
