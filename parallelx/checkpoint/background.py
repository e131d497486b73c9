"""Finishes a save in a thread on each rank, while training continues.

The threads talk through torch's store, and never through a process group: NCCL's belongs to the main thread, and a
script may destroy its groups while a save is still being written.
"""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from parallelx.checkpoint import files
from parallelx.checkpoint.replacing import Draft
from parallelx.errors import UserError
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.together import raise_together

_LOG = logging.getLogger("parallelx")
# The save whose outcome the next checkpoint call, or the exit, has to look at. There is at most one.
_pending: list["PendingSave"] = []
os.register_at_fork(after_in_child=_pending.clear)


class PendingSave:
    """A save that is being written in the background. Its methods need no other rank, so any may call them alone."""

    def __init__(self, folder: Path, finish: Callable[[], str | None], total_bytes: int = 0) -> None:
        """`finish` returns what went wrong, if anything did."""
        self.folder = folder
        self._total_bytes, self._was_raised = total_bytes, False
        self._failure: str | None = f"The save to {folder} ended with an error."
        # Not a daemon, so that the interpreter waits for it.
        self._thread = threading.Thread(target=self._run, args=(finish,), name="parallelx-save", daemon=False)
        self._thread.start()
        _pending[:] = [self]

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once all ranks' files are on disk and in their place, or raise a UserError that says why not."""
        if not self.done():
            with files.writing(self._total_bytes):
                self._thread.join()
        if self._failure:
            self._was_raised = True
            raise UserError(self._failure)

    def _run(self, finish: Callable[[], str | None]) -> None:
        self._failure = finish()
        if self._failure:
            _LOG.error(self._failure)


def finish_in_background(draft: Draft, write: Callable[[], object], total_bytes: int) -> PendingSave:
    """Call `write` on every rank, and commit the draft unless that or an earlier attempt fails on any of them."""
    group = draft.world.process_group
    # The thread has a connection of its own, as it blocks on it. The first rank's store may be everyone's server.
    server: Any = dist.distributed_c10d._get_process_group_store(group) if group else dist.HashStore()

    def finish() -> str | None:
        try:
            draft.attempt(write, catching=Exception)
            return _conclude(dist.PrefixStore(f"parallelx/{draft.path.name}", server.clone()), draft)
        except dist.DistError as error:
            return f"A rank was lost while saving to {draft.folder} ({error}). Any checkpoint in that folder is intact."
        finally:
            draft.discard()

    return PendingSave(draft.folder, finish, total_bytes)


def finish_pending(world: Group) -> None:
    """Wait for the save that is being written. If it failed, raise on all ranks, unless all have had it raised."""
    failure = None
    if _pending and not _pending[0]._was_raised:
        try:
            _pending[0].wait()
        except UserError as error:
            failure = str(error)
    _pending.clear()
    raise_together(world, failure)


def _conclude(store: dist.Store, draft: Draft) -> str | None:
    """The first rank hears how every rank fared, commits, and tells them. Each wait lasts the store's timeout."""
    rank, others = draft.world.rank, range(1, draft.world.size)
    if rank:
        store.set(f"written/{rank}", draft.failure or "")
        outcome = store.get("outcome").decode()
        store.set(f"told/{rank}", "")
        return outcome or None
    failures = [draft.failure, *(store.get(f"written/{other}").decode() for other in others)]
    draft.failure = next(filter(None, failures), None)
    draft.on_first_rank(draft.commit)
    store.set("outcome", draft.failure or "")
    for other in others:
        store.get(f"told/{other}")
    return draft.failure


@atexit.register
def _fail_at_exit() -> None:
    """An exception here would only be printed, and the script would seem to have succeeded."""
    if _pending and _pending[0]._failure and not _pending[0]._was_raised:
        sys.stdout.flush()
        print(f"parallelx: {_pending[0]._failure}", file=sys.stderr, flush=True)
        os._exit(1)
