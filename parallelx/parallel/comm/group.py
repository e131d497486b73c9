"""The ranks along one axis, and their collectives: over shared memory, NCCL, or gloo."""

import contextlib
import functools
import itertools
import math
import pickle
import time
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from parallelx.errors import OutOfStep
from parallelx.parallel.comm.alarm import FAILED, PeerFailed, alarm
from parallelx.parallel.comm.shared_memory import MOST_POSTED_BYTES, OUT_OF_STEP, SLOT_BYTES, SharedMemory
from parallelx.utils import gpu
from parallelx.utils.opaque import opaque

P = ParamSpec("P")
T = TypeVar("T")

_ALL_REDUCE, _ALL_GATHER, _REDUCE_SCATTER, _BROADCAST, _OBJECTS, _BARRIER, _ALL_TO_ALL, _MEETING = range(1, 9)


class Clock:
    """Adds up the time that a rank spends in collectives, waiting included, while it is running."""

    def __init__(self, device: torch.device) -> None:
        self.running = False
        self.seconds = 0.0
        self._device = device
        # While a step is profiled, the ranks of each group that has been marked in the trace.
        self.marked: dict[str, list[int]] | None = None

    def mark(self, name: str) -> contextlib.AbstractContextManager:
        """A named span in the profile, if one is being taken."""
        return contextlib.nullcontext() if self.marked is None else torch.profiler.record_function(name)

    def now(self) -> float:
        # Waiting for the device would break the capture of a CUDA graph.
        if self.running and not (self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            gpu.synchronize(self._device)
        return time.perf_counter()


def _collective(method: Callable[Concatenate["Group", P], T]) -> Callable[Concatenate["Group", P], T]:
    operation = method.__name__.lstrip("_").removeprefix("finish_")

    @functools.wraps(method)
    def timed(self: "Group", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self.clock.marked is not None and self.size > 1:
            self.clock.marked[self.name] = self.world_ranks
            with self.clock.mark(f"collective {operation} {self.name}"):
                return method(self, *args, **kwargs)
        if not self.clock.running:
            return method(self, *args, **kwargs)
        start = self.clock.now()
        result = method(self, *args, **kwargs)
        self.clock.seconds += self.clock.now() - start
        return result

    return timed


class Group:
    """A process group and its collectives.

    Peers are named by their rank in the group. Tensors are contiguous and are not part of an autograd graph.

    `host` has the same ranks and carries CPU tensors. Shapes, flags and counts go through it, because reading a value
    that went through NCCL would synchronise the host with the device.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        device: torch.device,
        clock: Clock,
        shared: SharedMemory | None = None,
        host: "Group | None" = None,
    ) -> None:
        self.process_group, self.clock, self._shared = process_group, clock, shared
        self.rank, self.size = (process_group.rank(), process_group.size()) if process_group else (0, 1)
        self.uses_nccl = process_group is not None and uses_nccl(process_group, device)
        self.host: Group = host or self
        # Its axis, which the mesh sets.
        self.name = "world"
        # gloo cannot send CUDA tensors, so ranks that share a GPU stage their transfers on the host.
        self.comm_device = device if self.uses_nccl or not process_group else torch.device("cpu")

    @functools.cached_property
    def world_ranks(self) -> list[int]:
        """Its members, by their ranks among all processes."""
        if self.process_group is None:
            return [dist.get_rank() if dist.is_initialized() else 0]
        return dist.get_process_group_ranks(self.process_group)

    @property
    def transport(self) -> str:
        if self.uses_nccl:
            return "nccl"
        return "shared memory" if self._shared else "gloo"

    @opaque
    @_collective
    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum in place. Every rank gets the same bits."""
        if self.size == 1:
            return tensor
        staged = tensor if tensor.device == self.comm_device else tensor.to(self.comm_device)
        tag = self._tag(_ALL_REDUCE, tensor)
        if self._shared is None:
            dist.all_reduce(staged, group=self.process_group)
        elif staged.nbytes <= SLOT_BYTES:
            _sum(self._shared.exchange(staged, tag), out=staged)
        else:
            for chunk in _chunks(staged):
                _sum(self._shared.exchange(chunk, tag), out=chunk)
        return tensor if staged is tensor else tensor.copy_(staged)

    def all_reduce_during(self, tensor: torch.Tensor, work: Callable[[], None]) -> None:
        """Sum in place, overlapped with `work`, which must not use this group."""
        shared = self._shared
        if shared is None or tensor.device != self.comm_device or tensor.nbytes > MOST_POSTED_BYTES:
            wait = self.start_all_reduce(tensor)
            work()
            wait()
            return
        tag = self._tag(_ALL_REDUCE, tensor)
        slots = self._post(shared, tensor, tag)
        try:
            work()
        finally:
            self._finish_all_reduce(lambda: _sum(shared.collect(slots, tag), out=tensor))

    def start_all_reduce(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Start a sum in place, and return the function that waits for it. Only under NCCL is it asynchronous."""
        if self.uses_nccl:
            work = dist.all_reduce(tensor, group=self.process_group, async_op=True)
            return functools.partial(self._finish_all_reduce, work.wait)
        self.all_reduce(tensor)
        return lambda: None

    @opaque
    @_collective
    def all_gather(self, tensor: torch.Tensor, out: torch.Tensor | None = None, label: int = 0) -> torch.Tensor:
        """Gather every rank's tensor, all of one shape, stacked along a new first dim."""
        out = tensor.new_empty(self.size, *tensor.shape) if out is None else out
        staged = out if out.device == self.comm_device else torch.empty_like(out, device=self.comm_device)
        rows = staged.view(self.size, tensor.numel())
        flat = tensor.to(self.comm_device).view(-1)
        tag = self._tag(_ALL_GATHER, tensor, label)
        if self.size == 1:
            rows.copy_(flat)
        elif self._shared is None:
            dist.all_gather(list(rows), flat, group=self.process_group)
        else:
            for chunk, *targets in zip(_chunks(flat), *map(_chunks, rows), strict=True):
                for target, slot in zip(targets, self._shared.exchange(chunk, tag), strict=True):
                    target.copy_(slot)
        return out if staged is out else out.copy_(staged)

    @_collective
    def reduce_scatter(self, tensor: torch.Tensor, out: torch.Tensor, label: int = 0) -> torch.Tensor:
        """Sum `tensor`, which is `size` equal parts, over the ranks, and write this rank's part into `out`."""
        parts = tensor.view(self.size, -1).to(self.comm_device)
        tag = self._tag(_REDUCE_SCATTER, tensor, label)
        staged = out if out.device == self.comm_device else torch.empty_like(out, device=self.comm_device)
        if self._shared is None:
            # gloo's own reduce-scatter is an all-reduce, which sends twice as much.
            terms = torch.empty_like(parts)
            dist.all_to_all_single(terms, parts, group=self.process_group)
            _sum(terms.unbind(), out=staged.view(-1))
        else:
            step = SLOT_BYTES // (self.size * tensor.itemsize)
            for chunk, target in zip(parts.split(step, dim=1), staged.view(-1).split(step), strict=True):
                _sum([slot[self.rank] for slot in self._shared.exchange(chunk, tag)], out=target)
        return out if staged is out else out.copy_(staged)

    @_collective
    def all_to_all(self, parts: list[torch.Tensor], shape: Callable[[int, int], Sequence[int]]) -> list[torch.Tensor]:
        """Send `parts[r]` to rank r, and return what each rank sent here. `shape(source, target)` is a part's."""
        ranks, own = range(self.size), parts[self.rank]
        # This rank's own part stays where it is.
        sent = [own.new_empty(0) if rank == self.rank else part.reshape(-1) for rank, part in enumerate(parts)]
        sizes = [0 if rank == self.rank else math.prod(shape(rank, self.rank)) for rank in ranks]
        received = own.new_empty(sum(sizes), device=self.comm_device)
        pairs = () if self.uses_nccl else itertools.permutations(ranks, 2)
        most = max((math.prod(shape(*pair)) for pair in pairs), default=0)
        tag = self._tag(_ALL_TO_ALL, received[:0], most)
        if self._shared is None:
            flat = torch.cat(sent).to(self.comm_device)
            dist.all_to_all_single(received, flat, sizes, list(map(len, sent)), group=self.process_group)
        else:
            step = SLOT_BYTES // (self.size * own.itemsize)
            targets = received.split(sizes)
            for start in range(0, most, step):
                chunk = received.new_empty(self.size, min(step, most - start))
                for row, part in zip(chunk, sent, strict=True):
                    row[: len(part[start : start + step])] = part[start : start + step]
                for target, slot in zip(targets, self._shared.exchange(chunk, tag), strict=True):
                    target[start : start + step] = slot[self.rank, : len(target[start : start + step])]
        arrived = received.to(own.device).split(sizes)
        return [own if rank == self.rank else arrived[rank].view(shape(rank, self.rank)) for rank in ranks]

    def gather_uneven(self, tensor: torch.Tensor, dim: int, sizes: list[int]) -> list[torch.Tensor]:
        """All-gather tensors of unequal size: rank r's has `sizes[r]` entries along `dim`."""
        if tensor.shape[dim] < max(sizes):
            shape = list(tensor.shape)
            shape[dim] = max(sizes) - shape[dim]
            tensor = torch.cat([tensor, tensor.new_zeros(shape)], dim)
        gathered = self.all_gather(tensor.contiguous())
        return [padded.narrow(dim, 0, size) for padded, size in zip(gathered, sizes, strict=True)]

    @_collective
    def broadcast(self, tensor: torch.Tensor, source: int) -> torch.Tensor:
        if self.size == 1:
            return tensor
        staged = tensor.to(self.comm_device)
        tag = self._tag(_BROADCAST, tensor, source)
        if self._shared is None:
            dist.broadcast(staged, group=self.process_group, group_src=source)
        else:
            for chunk in _chunks(staged):
                chunk.copy_(self._shared.exchange(chunk, tag)[source])
        return tensor if staged is tensor else tensor.copy_(staged)

    @_collective
    def send(self, tensor: torch.Tensor, peer: int, lane: int = 0) -> None:
        """Messages in different lanes pass each other. NCCL has only one."""
        dist.send(tensor.to(self.comm_device), group=self.process_group, group_dst=peer, tag=lane)

    @_collective
    def receive(self, tensor: torch.Tensor, peer: int, lane: int = 0) -> torch.Tensor:
        staged = tensor.to(self.comm_device)
        dist.recv(staged, group=self.process_group, group_src=peer, tag=lane)
        return tensor if staged is tensor else tensor.copy_(staged)

    def gather_objects(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        # Pickling may fail, and must do so before the others count on this rank.
        pickled = [pickle.dumps(value)] * self.size
        # Objects bypass shared memory, so compare tags first: a rank that is sending a tensor would wait for ever.
        self.meet(_OBJECTS)
        dist.all_gather_object(pickled, pickled[self.rank], group=self.host.process_group)
        return [pickle.loads(each) for each in pickled]

    def gather_to_first(self, value: Any) -> list[Any]:
        """`gather_objects` for values that are too large for every rank to hold. The other ranks get none."""
        if self.size == 1:
            return [value]
        own, pickled = pickle.dumps(value), [b""] * self.size
        self.meet(_OBJECTS)
        dist.gather_object(own, None if self.rank else pickled, group=self.host.process_group, group_dst=0)
        return [] if self.rank else [pickle.loads(each) for each in pickled]

    def broadcast_object(self, value: Any) -> Any:
        if self.size == 1:
            return value
        pickled = bytearray(pickle.dumps(value) if self.rank == 0 else b"")
        size = int(self.host.broadcast(torch.tensor([len(pickled)]), 0))
        buffer = pickled or bytearray(size)
        self.host.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return value if self.rank == 0 else pickle.loads(buffer)

    def barrier(self) -> None:
        self.all_gather(torch.zeros(1, device=self.comm_device), label=_BARRIER)[0].item()

    def meet(self, label: int = 0) -> None:
        """Exchange nothing but tags, on the host. Raises if a rank is in another collective, or has failed."""
        if self.size > 1:
            alarm.check()
            self.host._compare_tags(hash((_MEETING, label)))

    def announce_failure(self) -> None:
        """Answer the host group's next exchange, whatever the other ranks take it for."""
        with contextlib.suppress(PeerFailed):
            self._compare_tags(FAILED)

    @property
    def channel(self) -> Hashable:
        """What carries a host group's tags. Groups of several meshes may have the same."""
        return self._shared or self.process_group

    @_collective
    def _post(self, shared: SharedMemory, tensor: torch.Tensor, tag: int) -> tuple[torch.Tensor, ...]:
        return shared.post(tensor, tag)

    @_collective
    def _finish_all_reduce(self, finish: Callable[[], object]) -> None:
        finish()

    def _tag(self, operation: int, tensor: torch.Tensor, label: int = 0) -> int:
        """A hash of the collective, to catch ranks that enter different ones.

        Shared memory compares it during the exchange; under gloo it is compared here. Under NCCL that would stall the
        host at every collective, so only the calls of the model are compared.
        """
        tag = hash((operation, tensor.numel(), _dtype_code(tensor.dtype), label))
        if self.size > 1:
            alarm.check()
            if self._shared is None and not self.uses_nccl:
                self._compare_tags(tag)
        return tag

    def _compare_tags(self, tag: int) -> None:
        if self._shared:
            self._shared.exchange(torch.zeros(1, dtype=torch.uint8, device="cpu"), tag)
            return
        tags = torch.empty(self.size, 1, dtype=torch.int64)
        dist.all_gather(list(tags), torch.tensor([tag]), group=self.process_group)
        if (tags == FAILED).any():
            alarm.raise_from(self.channel)
        if (tags != tag).any():
            raise OutOfStep(OUT_OF_STEP)


def uses_nccl(process_group: dist.ProcessGroup, device: torch.device) -> bool:
    return gpu.is_gpu(device) and "nccl" in dist.get_backend_config(process_group)


@functools.cache
def _dtype_code(dtype: torch.dtype) -> int:
    return zlib.crc32(str(dtype).encode())


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return iter(tensor.view(-1).split(SLOT_BYTES // tensor.itemsize) if tensor.numel() else ())


def _sum(parts: Any, *, out: torch.Tensor) -> None:
    if len(parts) == 2:
        torch.add(parts[0], parts[1], out=out)
    else:
        # torch.sum accumulates 16-bit values in float32, which repeated addition would not.
        torch.sum(torch.stack(parts), 0, out=out)
