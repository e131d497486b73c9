"""Turns one rank's error into an error on every rank, so that none is left waiting in a collective."""

import contextlib
from collections.abc import Iterator

from parallelx.errors import UserError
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
