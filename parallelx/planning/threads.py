"""Runs the ranks of a proof as threads of one process."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class ThreadRanks:
    """A group whose ranks take turns, and hand over only in collectives, so they can share one model."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._own = threading.local()

    @property
    def rank(self) -> int:
        return self._own.rank

    @property
    def host(self) -> "ThreadRanks":
        return self

    def run(self, work: Callable[[], T]) -> list[T]:
        """What `work` returns on each rank, without gradients and from the seed of `repeatably`."""
        self._turn = threading.Lock()
        self._barrier = threading.Barrier(self.size)
        self._slots: list[Any] = [None] * self.size

        def as_rank(rank: int) -> T:
            self._own.rank = rank
            with self._turn, torch.no_grad():
                try:
                    torch.default_generator.manual_seed(0)
                    result = work()
                    self._exchange("end", None)
                    return result
                except BaseException:
                    self._barrier.abort()
                    raise

        with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(as_rank, range(self.size)))

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.stack(self._exchange("all-reduce", tensor)).sum(0)

    def gather_uneven(self, tensor: torch.Tensor, dim: int, sizes: list[int]) -> list[torch.Tensor]:
        return self._exchange("all-gather", tensor.clone())

    def all_to_all(self, parts: list[torch.Tensor], shape: Callable[[int, int], Sequence[int]]) -> list[torch.Tensor]:
        sent = self._exchange("all-to-all", [part.clone() for part in parts])
        return [each[self.rank].reshape(shape(source, self.rank)) for source, each in enumerate(sent)]

    def _exchange(self, kind: str, value: Any) -> list[Any]:
        generator = torch.get_rng_state()
        self._slots[self.rank] = kind, value
        self._turn.release()
        try:
            self._barrier.wait()
            kinds, values = zip(*self._slots, strict=True)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        torch.set_rng_state(generator)
        if len(set(kinds)) > 1:
            raise RuntimeError("The ranks entered different collectives.")
        return list(values)
