"""One step as all ranks recorded it."""

import dataclasses
import functools
import pickle
import sys
from dataclasses import dataclass

import torch

from parallelx.check.folder import RecordFolder
from parallelx.check.record import Parameter, Step, WatchedCall
from parallelx.verdict.record.micro_batches import MicroBatchTrace, join_recordings


@dataclass(eq=False)
class RecordedMicroBatch:
    """One call of a model by one data rank, which may be several tensor and pipeline ranks."""

    call: WatchedCall
    data_rank: int
    # Its place among that data rank's calls of the model.
    number: int
    # The modules' outputs and the routing, as far as they were recorded.
    trace: MicroBatchTrace | None


@dataclass
class RecordedStep:
    number: int
    ranks: list[Step]

    @classmethod
    def load(cls, folder: RecordFolder, number: int, world_size: int) -> "RecordedStep":
        loaded = [pickle.loads(folder.step_file(rank, number).read_bytes()) for rank in range(world_size)]
        # The script's own classes are found where it found them.
        sys.path += [entry for entry in loaded[0][0] if entry not in sys.path]
        return cls(number, [step for _, step in loaded])

    @property
    def first(self) -> Step:
        """Rank 0's record, the only one that stores the weights and gradients."""
        return self.ranks[0]

    def parameters_of(self, model: int) -> dict[str, Parameter]:
        """One model's parameters, under the names that it has for them."""
        return {each.aliases[model][0]: each for each in self.first.parameters.values() if model in each.aliases}

    def updated_names(self, model: int) -> dict[str, str]:
        """From the model's name for each of its parameters that an optimizer updated, to the step's name for it."""
        parameters = self.first.parameters.items()
        return {each.aliases[model][0]: name for name, each in parameters if model in each.aliases and each.update}

    def groups(self, model: int) -> list[list[int]]:
        """For each data rank, the ranks that it consists of."""
        members: dict[int, list[int]] = {}
        for rank, step in enumerate(self.ranks):
            members.setdefault(step.models[model].setup.position.group, []).append(rank)
        return list(members.values())

    def calls_of(self, rank: int, model: int) -> list[WatchedCall]:
        return [call for call in self.ranks[rank].calls if call.model == model]

    def micro_batches(self, model: int) -> list[RecordedMicroBatch]:
        found = []
        for data_rank, group in enumerate(self.groups(model)):
            traces = join_recordings([self.ranks[rank].models[model].recording for rank in group])
            # Of a pipeline's stages, only the last has the model's outputs.
            ended = ([call for call in self.calls_of(rank, model) if call.outputs or call.scalars] for rank in group)
            for number, call in enumerate(next(filter(None, ended), [])):
                trace = next(iter(traces.get(call.section, [])), None)
                found.append(RecordedMicroBatch(call, data_rank, number, trace))
                if trace:
                    # A later call on the same inputs chooses the same experts, but has a backward of its own.
                    traces[call.section] = [dataclasses.replace(trace, modules={})]
        return found

    @functools.cached_property
    def rounding(self) -> torch.dtype:
        """The dtype whose rounding the limits allow for. TF32 has the digits of float16."""
        return torch.float16 if self.first.uses_tf32 and self.dtype == torch.float32 else self.dtype

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The narrowest dtype that the script asks for, in the forward or in summing gradients."""
        calls = (call for step in self.ranks for call in step.calls if call.model in step.models)
        dtypes = [
            *(each.dtype for each in self.first.parameters.values() if each.aliases),
            *(call.autocast for call in calls),
            *(model.setup.reduce_dtype for model in self.first.models.values()),
        ]
        return max((each for each in dtypes if each and each.is_floating_point), key=lambda each: torch.finfo(each).eps)
