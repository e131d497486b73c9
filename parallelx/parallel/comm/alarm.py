"""Whether a call has failed on this rank or another. From then until the ranks have recovered, no collective starts.

A rank that has failed gives `FAILED` as its tag in one more exchange of each group. See `recovery.py`.
"""

from collections.abc import Hashable
from typing import NoReturn

# `hash` never returns -1, so no collective has this tag.
FAILED = -1


class PeerFailed(Exception):
    """Another rank has raised. Recovery puts that rank's exception in the place of this one."""

    def __str__(self) -> str:
        return "Another rank has failed in a call of the model."


class _Alarm:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.is_raised = False
        # The groups and senders that have reported the failure. Their one exchange of `FAILED` is done.
        self.reported_by: set[Hashable] = set()

    def check(self) -> None:
        if self.is_raised:
            raise PeerFailed

    def raise_from(self, channel: Hashable) -> NoReturn:
        self.is_raised = True
        self.reported_by.add(channel)
        raise PeerFailed


alarm = _Alarm()
