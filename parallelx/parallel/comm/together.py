"""Turns one rank's error into an error on every rank, so that none is left waiting in a collective."""

import contextlib
import json
import time
from collections.abc import Iterator

from parallelx.errors import OutOfStep, UserError
from parallelx.parallel.comm.group import Group


def raise_together(group: Group, message: str | None) -> None:
    """If any rank has an error `message`, raise the first on all."""
    if first := next(filter(None, group.gather_objects(message)), None):
        raise UserError(first)


@contextlib.contextmanager
def reading_together(group: Group) -> Iterator[None]:
    """Around code that opens files and makes no collective. A UserError on any rank is raised on all."""
    own = None
    try:
        yield
    except UserError as error:
        own = error
    messages = group.gather_objects(own and str(own))
    failed = [rank for rank, message in enumerate(messages) if message]
    if own and len(failed) == group.size:
        raise own
    if failed:
        raise UserError(
            f"{len(failed)} of {group.size} ranks cannot read what the others can: every machine needs the files, on "
            f"a shared disk or as a copy. Rank {failed[0]} says: {messages[failed[0]]}"
        )


PATIENCE_SECONDS = 30.0
_KEY = "parallelx/attendance"


def wait_for_all(group: Group, otherwise: str) -> None:
    """Return once all of the group's ranks are here. If they are not in time, raise as if this rank had never come.

    It is for calls that a script may make on one rank alone, where a collective could not be taken back.
    """
    if group.host.process_group is None:
        return
    store = group.host.process_group.get_group_store()
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 1e-4
    # The store holds the number of meetings so far, and the ranks that wait for the next.
    seen = store.compare_set(_KEY, "", json.dumps([0, []])).decode()
    awaited = json.loads(seen)[0]
    while (state := json.loads(seen))[0] == awaited:
        others = [rank for rank in state[1] if rank != group.rank]
        is_late = time.monotonic() > deadline
        if is_late and others == state[1]:
            raise OutOfStep(otherwise)
        if len(others) == group.size - 1:
            wanted: list = [awaited + 1, []]
        else:
            wanted = [awaited, others if is_late else sorted([*others, group.rank])]
        if wanted == state:
            time.sleep(pause := min(2 * pause, 0.02))
            seen = store.get(_KEY).decode()
        else:
            seen = store.compare_set(_KEY, seen, json.dumps(wanted)).decode()
