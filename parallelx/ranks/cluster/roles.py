"""Gives each process that torchrun or Slurm started its role. Rank 0 leads; the others only host workers."""

import atexit
import os
import sys

from parallelx.errors import INTERRUPTED, UserError
from parallelx.ranks.cluster.follower import follow_lead
from parallelx.ranks.cluster.lead import Lead
from parallelx.ranks.cluster.membership import read_membership
from parallelx.ranks.hosts import STARTUP_MODULES

_lead: Lead | None = None
_has_followed = False


def is_follower() -> bool:
    """Whether to call `follow` and do nothing else. On rank 0 this also starts admitting the followers."""
    try:
        return get_lead() is None and read_membership(os.environ) is not None
    except UserError as error:
        sys.exit(str(error))


def follow() -> None:
    """Host this rank's workers, and return when the lead has left."""
    global _has_followed
    membership = read_membership(os.environ)
    assert membership and membership.rank > 0, "only a follower can follow"
    if _has_followed:
        return
    _has_followed = True
    try:
        follow_lead(membership, STARTUP_MODULES)
    except UserError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def get_lead() -> Lead | None:
    """The link to the followers, if this process is rank 0 of several."""
    global _lead
    if _lead is None and (membership := read_membership(os.environ)) and membership.rank == 0:
        _lead = Lead(membership)
        atexit.register(_close_lead, _lead, os.getpid())
        os.register_at_fork(after_in_child=_lead.disown)
    return _lead


def _close_lead(lead: Lead, owner: int) -> None:
    if os.getpid() == owner:
        lead.wait_for_all()
