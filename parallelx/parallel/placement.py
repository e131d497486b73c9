"""Which ranks hold each parameter, and what depends on that: loading, gathering, tied gradients and the norm."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from parallelx.models.cut import Cut, Shard
from parallelx.models.deferred import values_of
from parallelx.models.structure import aliases, ancestors, assign, lookup, output_dim, owner, stored_buffers
from parallelx.models.weights import WeightSource, buffer_aliases, packed_in
from parallelx.parallel import data
from parallelx.parallel.comm.serialize import aligned
from parallelx.parallel.matmul.kernels import SMALLEST_MATRIX
from parallelx.parallel.mesh import Copies, Mesh
from parallelx.planning.plan import Plan
from parallelx.utils import progress
from parallelx.utils.machine import map_huge_pages
from parallelx.utils.memory import return_freed_memory

# The key under which a saved shard, or the state of an optimizer of shards, says which part of the whole it is.
STAMP = "parallelx_shard"


@dataclass(frozen=True)
class Place:
    """One parameter's whole shape and dtype, its tensor-parallel cut, and the pipeline ranks that hold it."""

    # Tied weights have several names; the first is the one in use everywhere else.
    names: list[str]
    shape: torch.Size
    dtype: torch.dtype
    cut: Cut | None
    # The pipeline ranks that hold it.
    owners: list[int]
    # For a stack of experts, those that each expert rank holds.
    experts: Cut | None = None

    @property
    def is_cut(self) -> bool:
        return bool(self.cut or self.experts)

    def shard_shape(self, tensor_rank: int, expert_rank: int = 0) -> torch.Size:
        shape = list(self.shape)
        for cut, rank in ((self.cut, tensor_rank), (self.experts, expert_rank)):
            if cut:
                shape[cut.dim] = cut.width(rank)
        return torch.Size(shape)

    def shard(self, value: torch.Tensor, tensor_rank: int, expert_rank: int) -> Shard:
        """Where in the whole lies `value`, which those ranks store as they do this parameter."""
        shard = Shard.of(value, self.cut, tensor_rank)
        return shard.from_row(self.experts.ranges[expert_rank][0][0], self.shape[0]) if self.experts else shard


def places_of(model: nn.Module, plan: Plan) -> dict[str, Place]:
    """Each parameter's `Place` under `plan`. `model` must not be split yet."""
    cuts = plan.tensor.cuts() if plan.tensor else {}
    owners = plan.pipeline.owners() if plan.pipeline else {}
    places = {}
    for name, names in aliases(model).items():
        parameter = model.get_parameter(name)
        cut = next((cuts[alias] for alias in names if alias in cuts), None)
        experts = plan.expert.cut(name) if plan.expert else None
        places[name] = Place(names, parameter.shape, parameter.dtype, cut, owners.get(name, [0]), experts)
    return places


class _DecodingMemory:
    """Allocates a CPU rank's weights from one mapping in huge pages, since decoding reads them all for each token.

    With 4 KiB pages, looking up addresses takes up to a tenth of a token's time.
    """

    def __init__(self, sizes: list[int]) -> None:
        self._memory = map_huge_pages(sum(map(aligned, sizes)))
        self._used = 0

    def empty(self, shape: torch.Size, dtype: torch.dtype, *, by_columns: bool) -> torch.Tensor:
        if not shape.numel():
            return torch.empty(shape, dtype=dtype)
        flat = torch.frombuffer(self._memory, dtype=dtype, count=shape.numel(), offset=self._used)
        self._used += aligned(flat.nbytes)
        return flat.view(shape[::-1]).T if by_columns else flat.view(shape)


class Placement:
    """Loads, gathers and reduces a split model's parameters on one rank.

    Methods that return whole tensors or sums are collective: all ranks call them together.
    """

    def __init__(self, model: nn.Module, plan: Plan, mesh: Mesh) -> None:
        self._model, self._plan, self._mesh = model, plan, mesh
        self.places = places_of(model, plan)
        self.held = {name: place for name, place in self.places.items() if mesh.pipeline.rank in place.owners}
        self._buffers = list(stored_buffers(model))

    def load(self, names: list[str], weights: WeightSource, *, for_decoding: bool = False) -> None:
        self.allocate(names, for_decoding=for_decoding)
        self.fill(names, weights)

    def allocate(self, names: list[str], *, for_decoding: bool = False) -> None:
        """Make room for this rank's shard of the named parameters. Those of other stages become NaN, in no memory."""
        for name in names:
            place, parameter = self.places[name], self.parameter(name)
            stored = self._empty(place, for_decoding=for_decoding) if name in self.held else self._absent(place)
            if not parameter.is_meta:
                # In place, so that an optimizer or a hook that already has the parameter stays attached to it.
                parameter.grad, parameter.data = None, stored
            if name not in self.held:
                for module, attribute in (owner(self._model, alias) for alias in place.names):
                    delattr(module, attribute)
                    setattr(module, attribute, stored)
            elif parameter.is_meta:
                assign(self._model, place.names, stored)

    def _empty(self, place: Place, *, for_decoding: bool) -> torch.Tensor:
        shape, device = self._shard_shape(place), self._mesh.device
        if for_decoding and device.type == "cpu":
            return self._decoding_memory.empty(shape, place.dtype, by_columns=self._is_by_columns(place))
        return torch.empty(shape, dtype=place.dtype, device=device)

    def _absent(self, place: Place) -> torch.Tensor:
        """NaN in the shape of another stage's parameter, whose dtype or shape the code between layers may read.

        RWKV also rescales it in place, which torch allows of overlapping strides but not of `expand`.
        """
        shape = self._shard_shape(place)
        values = torch.full([sum(shape) + 1], torch.nan, dtype=place.dtype, device=self._mesh.device)
        return values.as_strided(shape, [1] * len(shape))

    def fill(self, names: list[str], weights: WeightSource) -> None:
        """Read what this rank stores of the named parameters: under FSDP, only its own rows."""
        for name in filter(self.held.__contains__, names):
            weights.fill(name, self.shard(name, self.parameter(name)))
            progress.report()

    def pack(self, names: list[str], weights: WeightSource) -> list[str]:
        """Load those of the named parameters that `weights` has in 4 bits. Returns the names of the others."""
        others = []
        for name in names:
            place = self.places[name]
            if name in self.held and (packed := packed_in(weights, name)):
                assign(self._model, place.names, packed.as_tensor(place.dtype, self._mesh.device))
                # Without an adapter, nothing has frozen it.
                self.parameter(name).requires_grad_(False)
                progress.report()
            else:
                others.append(name)
        if len(others) < len(names):
            # From here on. The codes would pin the quantiser's freed buffers between them in the heap.
            return_freed_memory()
        return others

    def load_buffers(self, weights: WeightSource) -> None:
        for name, *_ in buffer_aliases(self._model):
            buffer = lookup(self._model, name)
            values = weights.read(name).to(buffer.dtype, copy=True) if name in weights else buffer
            setattr(*owner(self._model, name), values.to(self._mesh.device))

    def follow_dtypes(self) -> None:
        """Update the recorded dtypes after the model was cast.

        All ranks must hold every parameter, or a shard of it.
        """
        for name, parameter in self._model.named_parameters():
            if parameter.dtype != self.places[name].dtype:
                self.places[name] = self.held[name] = replace(self.places[name], dtype=parameter.dtype)

    def parameter(self, name: str) -> torch.Tensor:
        return lookup(self._model, name)

    def unsplit_parameters(self) -> list[torch.Tensor]:
        """Those held here of which every tensor rank has a copy."""
        return [self.parameter(name) for name, place in self.held.items() if place.cut is None]

    def whole(self, select: Callable[[str, torch.Tensor], torch.Tensor | None]) -> Iterator[tuple[str, torch.Tensor]]:
        """Gather what `select` gives for each parameter (itself, its gradient), whole and in the model's own order.

        A rank uses its own copy wherever it has one, so that replicas which have drifted apart show.
        """
        mesh = self._mesh
        selected = {name: select(name, self.parameter(name)) for name in self.held}
        present = mesh.pipeline.gather_objects({name for name, value in selected.items() if value is not None})
        for name in self.places:
            if holders := [rank for rank, names in enumerate(present) if name in names]:
                yield name, self._from_holders(name, selected.get(name), holders)

    def whole_of(self, name: str, value: torch.Tensor | None) -> torch.Tensor | None:
        """Gather one tensor that is stored as the parameter `name` is. Other stages' `value` is not read."""
        value = value if name in self.held else None
        holders = [rank for rank, has in enumerate(self._mesh.pipeline.gather_objects(value is not None)) if has]
        return self._from_holders(name, value, holders) if holders else None

    def whole_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Broadcast each stored buffer from the stage that runs its module, where running statistics are kept up."""
        stages = self._plan.pipeline.stages if self._plan.pipeline else []
        ranks = {module: stage.rank for stage in stages for _, module, _ in stage.calls}
        for name in self._buffers:
            source = next((ranks[module] for module in ancestors(name) if module in ranks), 0)
            yield name, self._mesh.pipeline.broadcast(lookup(self._model, name).contiguous().clone(), source)

    def shard(self, name: str, value: torch.Tensor) -> Shard:
        """Where in the whole lies `value`, which this rank stores as it does the parameter `name`."""
        return self.places[name].shard(value, self._mesh.tensor.rank, self._mesh.expert.rank)

    def copies(self, name: str) -> Copies:
        """The ranks that hold the same shard of the parameter as this one."""
        return self._mesh.expert_copies if self.places[name].experts else self._mesh.copies

    def sum_tied_gradients(self) -> None:
        """Sum the gradients of tied parameters across the pipeline stages that each hold a copy."""
        group = self._mesh.pipeline
        for name, place in self.held.items():
            parameter = self.parameter(name)
            if len(place.owners) == 1 or not parameter.requires_grad:
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradient = data.local(parameter.grad)
            first, *others = place.owners
            if len(place.owners) == group.size:
                group.all_reduce(gradient)
            elif group.rank == first:
                for peer in others:
                    gradient += group.receive(torch.empty_like(gradient), peer)
                for peer in others:
                    group.send(gradient, peer)
            else:
                group.send(gradient, first)
                group.receive(gradient, first)

    def gradient_norm(self) -> torch.Tensor:
        """The norm of the whole model's gradient, with each element counted once however many ranks hold it."""
        mesh = self._mesh
        counted = []
        for name, place in self.held.items():
            gradient, copies = self.parameter(name).grad, self.copies(name)
            is_first_copy = place.owners[0] == mesh.pipeline.rank and (place.cut or mesh.tensor.rank == 0)
            if gradient is None or not is_first_copy:
                continue
            if place.cut and place.cut.overlaps:
                holders = place.cut.holders()[place.cut.index(mesh.tensor.rank)].to(mesh.device, gradient.dtype)
                gradient = data.unshard(gradient, copies.shards).movedim(place.cut.dim, -1) * holders.rsqrt()
            if (copies.replica if isinstance(gradient, DTensor) else copies.group.rank) == 0:
                counted.append(data.local(gradient))
        squares = [_sum_of_squares(gradient) for gradient in counted]
        total = torch.stack(squares).sum() if squares else torch.zeros((), dtype=torch.float64, device=mesh.device)
        return mesh.world.all_reduce(total.view(1)).sqrt().view(())

    def _is_by_columns(self, place: Place) -> bool:
        """Whether a linear layer's weight is read faster in decoding when it is stored transposed."""
        shape, matmul = self._shard_shape(place), self._mesh.matmul
        layers = (owner(self._model, name)[0] for name in place.names)
        along = next((dim for dim in map(output_dim, layers) if dim is not None), None)
        if along is None or len(shape) != 2:
            return False
        if place.dtype == torch.float32 and not matmul.is_traced:
            # BLAS multiplies one vector a third faster along a matrix's longer side.
            return shape[0] >= 2 * shape[1]
        if not matmul.chooses or shape.numel() < SMALLEST_MATRIX or place.dtype == torch.float64:
            return False
        by_outputs = matmul.decodes_faster_by_outputs(shape[1 - along], shape[along], place.dtype)
        return by_outputs if along == 0 else not by_outputs

    @functools.cached_property
    def _decoding_memory(self) -> _DecodingMemory:
        return _DecodingMemory(
            [self._shard_shape(place).numel() * place.dtype.itemsize for place in self.held.values()]
        )

    def _shard_shape(self, place: Place) -> torch.Size:
        return place.shard_shape(self._mesh.tensor.rank, self._mesh.expert.rank)

    def _from_holders(self, name: str, value: torch.Tensor | None, holders: list[int]) -> torch.Tensor:
        mesh, place = self._mesh, self.places[name]
        # A model may cast a layer as it runs, as NLLB's router does, and other stages cannot know.
        whole = None if value is None else self.joined(name, value).to(place.dtype)
        if len(holders) < mesh.pipeline.size:
            empty = torch.empty(place.shape, dtype=place.dtype, device=mesh.device)
            sent = whole.contiguous() if whole is not None and mesh.pipeline.rank == holders[0] else empty
            received = mesh.pipeline.broadcast(sent, holders[0])
            whole = received if whole is None else whole
        progress.report()
        assert whole is not None
        return whole

    def joined(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """Gather a tensor that is stored as the parameter `name` is, among the ranks of this stage."""
        place = self.places[name]
        shard = data.unshard(values_of(value), self.copies(name).shards)
        tensor = self._mesh.tensor
        if place.experts:
            shard = torch.cat(self._mesh.expert.gather_uneven(shard, 0, place.experts.widths))
        if place.cut is None:
            return shard
        return place.cut.join(tensor.gather_uneven(shard, place.cut.dim, place.cut.widths), prefer=tensor.rank)


def is_absent(parameter: torch.Tensor) -> bool:
    """Whether this is what is left of a parameter that another pipeline stage holds."""
    return not isinstance(parameter, DTensor) and set(parameter.stride()) <= {1} and bool(parameter.isnan().all())


def _sum_of_squares(tensor: torch.Tensor) -> torch.Tensor:
    """Sum the squares row by row, then in float64: on CPU, one long float32 sum loses its small terms."""
    rows = tensor.flatten(1) if tensor.ndim > 1 else tensor.view(1, -1)
    norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.promote_types(tensor.dtype, torch.float32))
    return norms.double().square().sum()
