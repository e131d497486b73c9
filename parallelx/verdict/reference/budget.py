"""How much of the model and of the batch the reference holds at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# What a replay needs is an estimate, and so is left this much more before anything else is kept beside it.
_MARGIN = 1.25
# The rest of the host's memory is left to the ranks' records, and to files that are being read.
_SHARE_OF_HOST = 0.7
_LITTLE_DISK = 2**30


@dataclass(frozen=True)
class ReferenceBudget:
    """How the plain model fits in memory: on which kind of device, and in which dtype at the widest."""

    device: str
    widest: str
    # It holds one block's weights at a time.
    is_streamed: bool = False
    # None if it takes the batch whole.
    rows_at_once: int | None = None
    # What it needs on the device, and what a streamed backward keeps wherever there is room.
    needed_bytes: float = field(default=0.0, compare=False)
    spooled_bytes: float = field(default=0.0, compare=False)
    # What the replays of all rows keep of their modules, likewise. Judges that share the rows share this.
    kept_bytes: float = field(default=0.0, compare=False)
    # The user's limit on either memory.
    limit_bytes: float | None = field(default=None, compare=False)
    # How many judges use the device at once, and how many the host.
    on_device: int = field(default=1, compare=False)
    on_host: int = field(default=1, compare=False)

    @property
    def name(self) -> str:
        return f"{self.device}-{self.widest}-{self.is_streamed}-{self.rows_at_once}"

    def fits(self, free: Mapping[str, float]) -> bool:
        return self.needed_bytes <= self._available(free, self.device)

    def spare(self, free: Mapping[str, float]) -> dict[str, float]:
        """The room for a spool on the device and on the host, given the bytes that are free on each."""
        room = {"cpu": _SHARE_OF_HOST * self._available(free, "cpu")}
        room[self.device] = room.get(self.device, self._available(free, self.device)) - _MARGIN * self.needed_bytes
        return {device: max(0.0, nbytes) for device, nbytes in room.items()}

    def places(self, free: Mapping[str, float]) -> tuple[float, float, float]:
        """One judge's bytes on its device, on the host beside that, and on disk."""
        spare, spooled = self.spare(free), self.spooled_bytes + self.kept_bytes / self.on_host
        on_device = min(spooled, spare.pop(self.device))
        on_host = min(spooled - on_device, sum(spare.values()))
        return self.needed_bytes + on_device, on_host, spooled - on_device - on_host

    def disk_bytes(self, free: Mapping[str, float]) -> float:
        return self.places(free)[2]

    def describe(self) -> str:
        ways = ["on the CPU" if self.device == "cpu" else "on the GPU"]
        if self.is_streamed:
            ways.append("one block at a time")
        if self.rows_at_once:
            ways.append(f"with a micro-batch size of {self.rows_at_once}")
        return ", ".join(ways)

    def _available(self, free: Mapping[str, float], device: str) -> float:
        return (self.limit_bytes or free[device]) / (self.on_host if device == "cpu" else self.on_device)


def best_of(budgets: list[ReferenceBudget], free: Mapping[str, float]) -> ReferenceBudget | None:
    """On the first device where any fits: the first that needs little disk, or else the one that needs least."""
    fitting = [budget for budget in budgets if budget.fits(free)]
    alike = [each for each in fitting if (each.device, each.widest) == (fitting[0].device, fitting[0].widest)]
    return min(alike, key=lambda budget: max(budget.disk_bytes(free), _LITTLE_DISK), default=None)
