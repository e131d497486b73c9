"""Exchanges tensors between CPU ranks on one Linux host, an order of magnitude sooner than gloo."""

import ctypes
import errno
import mmap
import os
import secrets
import sys
import time

import torch
import torch.distributed as dist

from parallelx.errors import OutOfStep
from parallelx.parallel.comm.alarm import FAILED, alarm

OUT_OF_STEP = (
    "The ranks entered different collectives. Every rank must make the same calls in the same order, and the model "
    "must run the same layers on all: look for code that only some ranks reach."
)
# Tensors travel in chunks that stay in the processor's cache. One that is posted to be collected later may be larger.
SLOT_BYTES, MOST_POSTED_BYTES = 2**20, 2**24
_SEMAPHORE_BYTES = 128
_TOKEN_BYTES = 64
_SPIN_SECONDS = 0.005


class SharedMemory:
    """A buffer that all ranks of a group map, to exchange tensors through.

    Each rank has two slots, used in turn, and a semaphore for each that counts its peers' arrivals.

    Two are enough: a rank returns to a slot only after every peer has arrived at the other, and so has finished
    reading this one. Semaphores order the writes on any processor, which plain flags do not.
    """

    def __init__(self, memory: mmap.mmap, rank: int, size: int, timeout: float, *, spin: bool) -> None:
        self._size = size
        self._rank = rank
        self._turn = 0
        self._timeout = int(timeout)
        self._spin_seconds = _SPIN_SECONDS if spin else 0
        self._libc = ctypes.CDLL(None, use_errno=True)
        data = torch.frombuffer(memory, dtype=torch.uint8)
        header = _header_bytes(size)
        self._slots = data[header:].view(2, size, MOST_POSTED_BYTES)
        self._views: dict[tuple[torch.Size, torch.dtype], list[tuple[torch.Tensor, ...]]] = {}
        # Each rank's tag lies in the unused end of its semaphore's line.
        words = _SEMAPHORE_BYTES // 8
        lines = memoryview(memory)[_SEMAPHORE_BYTES:header].cast("q")[words - 1 :: words]
        self._tags = lines[:size], lines[size:]
        base = data.data_ptr() + _SEMAPHORE_BYTES
        self._semaphores = [
            [ctypes.c_void_p(base + (turn * size + peer) * _SEMAPHORE_BYTES) for peer in range(size)] for turn in (0, 1)
        ]
        for semaphores in self._semaphores:
            self._libc.sem_init(semaphores[rank], 1, 0)

    @classmethod
    def connect(cls, group: dist.ProcessGroup, timeout: float, *, spin: bool) -> "SharedMemory | None":
        """Map one buffer on all of a group's ranks, which call this together. Returns None on all if any cannot."""
        rank, size = group.rank(), group.size()
        length = _header_bytes(size) + 2 * size * MOST_POSTED_BYTES
        offer: list[tuple[str, bytes] | None] = [None]
        descriptor = shared = None
        if rank == 0 and sys.platform == "linux":
            # A memfd has no name in /dev/shm, so nothing is left behind however the ranks end.
            descriptor = os.memfd_create("parallelx")
            token = secrets.token_bytes(_TOKEN_BYTES)
            os.write(descriptor, token)
            os.ftruncate(descriptor, length)
            offer = [(f"/proc/{os.getpid()}/fd/{descriptor}", token)]
        dist.broadcast_object_list(offer, group=group, group_src=0)
        if offer[0] and (memory := _attach(*offer[0], length)):
            shared = cls(memory, rank, size, timeout, spin=spin)
        attached = torch.tensor(int(shared is not None))
        dist.all_reduce(attached, group=group)
        if descriptor is not None:
            os.close(descriptor)
        return shared if attached == size else None

    def exchange(self, tensor: torch.Tensor, tag: int) -> tuple[torch.Tensor, ...]:
        """Every rank's `tensor`, of at most SLOT_BYTES, as views that last until the next exchange.

        Raises OutOfStep, on all ranks, unless all give the same `tag`.
        """
        return self.collect(self.post(tensor, tag), tag)

    def post(self, tensor: torch.Tensor, tag: int) -> tuple[torch.Tensor, ...]:
        """The first half of `exchange`, which waits for nobody. `collect` must come before the next."""
        views = self._views.get((tensor.shape, tensor.dtype)) or self._make_views(tensor)
        self._turn ^= 1
        slots, semaphores = views[self._turn], self._semaphores[self._turn]
        slots[self._rank].copy_(tensor)
        self._tags[self._turn][self._rank] = tag
        for peer, semaphore in enumerate(semaphores):
            if peer != self._rank:
                self._libc.sem_post(semaphore)
        return slots

    def collect(self, slots: tuple[torch.Tensor, ...], tag: int) -> tuple[torch.Tensor, ...]:
        semaphores, tags = self._semaphores[self._turn], self._tags[self._turn]
        for _ in range(self._size - 1):
            if self._libc.sem_trywait(semaphores[self._rank]):
                self._wait(semaphores[self._rank])
        if tags.tolist().count(tag) != self._size:
            if FAILED in tags.tolist():
                alarm.raise_from(self)
            raise OutOfStep(OUT_OF_STEP)
        return slots

    def _make_views(self, tensor: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
        if len(self._views) > 256:
            self._views.clear()
        # Views made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            slots = self._slots[:, :, : tensor.nbytes].view(tensor.dtype).view(2, self._size, *tensor.shape)
            self._views[tensor.shape, tensor.dtype] = views = [turn.unbind() for turn in slots]
        return views

    def _wait(self, semaphore: ctypes.c_void_p) -> None:
        """Spin briefly, since waking from sleep takes longer than most waits; then leave the core to others."""
        until = time.perf_counter() + self._spin_seconds
        while time.perf_counter() < until:
            if not self._libc.sem_trywait(semaphore):
                return
            os.sched_yield()
        deadline = (ctypes.c_long * 2)(int(time.time()) + self._timeout, 0)
        while self._libc.sem_timedwait(semaphore, deadline):
            if ctypes.get_errno() != errno.EINTR:
                raise TimeoutError(f"a peer did not reach a collective within {self._timeout} s")


def _header_bytes(size: int) -> int:
    return (1 + 2 * size) * _SEMAPHORE_BYTES


def _attach(path: str, token: bytes, length: int) -> mmap.mmap | None:
    """Map rank 0's buffer, or return None if this process cannot reach it.

    On another host the same path is another file or none, which the token tells.
    """
    try:
        if not os.readlink(path).startswith("/memfd:parallelx"):
            return None
        with open(path, "r+b") as file:
            return mmap.mmap(file.fileno(), length) if file.read(_TOKEN_BYTES) == token else None
    except OSError:
        return None
