"""The process above the fork server, which cleans up however the parent ends.

The server cannot do this itself: it may be dead, or seconds deep in an import.
"""

import os
import shutil
import signal
import traceback
from multiprocessing.connection import Connection

from parallelx.ranks.local.processes import SCHEDULER_SIGNALS, adopt_orphans, kill_session, reap_children
from parallelx.ranks.local.server import serve


def keep(*, lifeline: int, control: int, scratch: str) -> None:
    """Run a server on the socket `control` until the pipe `lifeline`, which only the parent holds, closes."""
    adopt_orphans()
    # A server exits when a fork of it takes over. This leaves no zombie.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if os.fork() == 0:
        try:
            os.close(lifeline)
            os.set_inheritable(control, False)
            serve(Connection(control))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(control)
    for number in SCHEDULER_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.read(lifeline, 1)
    kill_session(os.getpid())
    reap_children()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)
