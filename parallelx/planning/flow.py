"""Runs a sketch once and records what each call of some chosen modules reads."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from parallelx.data.batch import ModelInputs
from parallelx.models.calls import recorded_counts
from parallelx.models.structure import recorded_outputs
from parallelx.planning.plan import Call
from parallelx.planning.sketch import Sketch
from parallelx.utils.trees import map_tensors, tensors


@dataclass(frozen=True)
class Origin:
    """Where a value comes from.

    That is a parameter (no `call`), one of the tensors that a call returned, or any other that it made (no `output`).
    """

    name: str
    call: Call | None = None
    output: int | None = None


class Flow(TorchDispatchMode):
    """The data flow of one forward between the modules `nodes`.

    Every tensor is marked with the sources it was computed from; a call's outputs start afresh.

    Marks follow operators rather than the autograd graph, so they also see integers and detached values.
    They sit on storages, so a write through a view marks the base. A mark is a bit set over `_sources`.
    """

    def __init__(
        self,
        sketch: Sketch,
        nodes: list[str],
        *,
        encoder: str | None = None,
        entry: str = "",
        inputs: ModelInputs | None = None,
    ) -> None:
        super().__init__()
        self._sources: list[Origin] = []
        self._reads: dict[Call, int] = {}
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._entry = entry
        self._recorded_before: dict[str, int] = {}
        self._open: list[tuple[Call, int]] = []
        self.output_counts: dict[Call, int] = {}
        # Outputs, as (call, which of its tensors), that are not floating-point: positions, indices and masks.
        self.discrete_outputs: set[tuple[Call, int]] = set()
        for name, parameter in sketch.model.named_parameters():
            self._mark(parameter, self._add(Origin(name)))
        encoders = [encoder] if encoder else []
        with (
            sketch.hooks(nodes, before=self._enter, after=self._leave),
            sketch.hooks(encoders, before=lambda *_: setattr(self, "_entry", encoder)),
            sketch.hooks(encoders, after=lambda *_: setattr(self, "_entry", entry)),
            self,
        ):
            self.output = sketch.run(inputs)
        self._final = self._marks(tensors(self.output))

    @property
    def calls(self) -> list[Call]:
        """In the order in which they ran."""
        return list(self._reads)

    def reads(self, call: Call | None) -> list[Origin]:
        """What a call read from outside itself; for None, what the model's output was computed from."""
        if call is None:
            return list(self._unpack(self._final))
        return [source for source in self._unpack(self._reads[call]) if source.call != call]

    def sources_of(self, tensor: torch.Tensor) -> list[Origin]:
        return list(self._unpack(self._marks([tensor])))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        takes_only_shape = name.endswith("_like") or name.startswith("new_")
        marks = 0 if takes_only_shape else self._marks(tensors((args, kwargs)))
        if self._open:
            call, inside = self._open[-1]
            self._reads[call] |= marks
            marks = inside
        if not func.is_view:
            for tensor in tensors(result):
                self._mark(tensor, marks | self._marks([tensor]))
        return result

    def _enter(self, name: str, *_: Any) -> None:
        call = (self._entry, name, self._counts[self._entry, name])
        self._counts[self._entry, name] += 1
        self._reads[call] = 0
        self._recorded_before = recorded_counts()
        self._open.append((call, self._add(Origin(name, call))))

    def _leave(self, name: str, _module: Any, _args: Any, _kwargs: Any, output: Any) -> Any:
        # Copies, because a module may hand back its own input, whose mark must stay.
        output = map_tensors(torch.clone, output)
        # What transformers' hooks collected travels with the call's outputs, and is always sent.
        recorded = []
        for kind, start in self._recorded_before.items():
            recorded_outputs()[kind][start:] = copies = map_tensors(torch.clone, recorded_outputs()[kind][start:])
            recorded += tensors(copies)
        call, _ = self._open.pop()
        for tensor in recorded:
            self._mark(tensor, self._add(Origin(name, call, -1)))
        self.output_counts[call] = len(tensors(output))
        for index, tensor in enumerate(tensors(output)):
            self._mark(tensor, self._add(Origin(name, call, index)))
            if not tensor.is_floating_point():
                self.discrete_outputs.add((call, index))
        return output

    def _add(self, source: Origin) -> int:
        self._sources.append(source)
        return 1 << (len(self._sources) - 1)

    def _mark(self, tensor: torch.Tensor, marks: int) -> None:
        tensor.untyped_storage().marks = (self._sources, marks)  # type: ignore[attr-defined]

    def _marks(self, values: list[torch.Tensor]) -> int:
        combined = 0
        for tensor in values:
            table, marks = getattr(tensor.untyped_storage(), "marks", (None, 0))
            if table is self._sources:
                combined |= marks
        return combined

    def _unpack(self, marks: int) -> Iterator[Origin]:
        while marks:
            lowest = marks & -marks
            yield self._sources[lowest.bit_length() - 1]
            marks ^= lowest
