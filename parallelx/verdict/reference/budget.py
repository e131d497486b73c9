"""How much of the model and of the batch the reference holds at once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReferenceBudget:
    """How the plain model fits in memory: on which kind of device, and in which dtype at the widest."""

    device: str
    widest: str
    # It holds one block's weights at a time.
    is_streamed: bool = False
    # None if it takes the batch whole.
    rows_at_once: int | None = None

    def describe(self) -> str:
        ways = ["on the CPU" if self.device == "cpu" else "on the GPU"]
        if self.is_streamed:
            ways.append("one block at a time")
        if self.rows_at_once:
            ways.append(f"with the batch in parts of {self.rows_at_once}")
        return ", ".join(ways)
