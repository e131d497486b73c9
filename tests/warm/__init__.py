"""Starts Python programs as forks of one that has already imported torch, transformers and parallelx.

Those imports take several seconds, and a `parallelx check` of two ranks does them four times. A warm program is still a
real child process, with its own arguments, folder, environment, signals and exit status. What it cannot show is an
import's order, time or memory, or the interpreter's own shutdown, so each entry point keeps a test that starts cold.
"""

import ctypes
import functools
import os
import subprocess
import sys
import threading
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path

import torch

from tests.simulated import SITE

ROOT = Path(__file__).parents[2]
# The PYTHONPATH of a program that has the simulated device.
SIMULATED_PATH = f"{ROOT}{os.pathsep}{SITE}"
# Libraries read these when they are imported, so each choice of them has its own server.
_READ_ON_IMPORT = ("CUDA_", "HF_", "MALLOC_", "PYTHONPATH", "TORCH", "TRANSFORMERS_")
# As it is before any test has changed it.
_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(_READ_ON_IMPORT)}
_PR_SET_CHILD_SUBREAPER = 36
_lock = threading.Lock()


def start_python(arguments, folder, environment, *, cold=False, **options):
    """A `Popen` of this Python, with stdout and stderr in one text pipe. With any further `options` it starts cold."""
    kind = subprocess.Popen if cold or options or not _can_fork(environment) else _WarmPopen
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return kind([sys.executable, *map(str, arguments)], cwd=folder, env=environment, **pipes, **options)


def _can_fork(environment):
    if sys.platform != "linux" or torch.cuda.is_available():
        return False
    # The server has its own parallelx, and not one that PYTHONPATH may name instead.
    return environment.get("PYTHONPATH") in (str(ROOT), SIMULATED_PATH)


def _import_settings(environment):
    # torch sets this one itself, on importing its compiler.
    names = environment.keys() - {"TORCHINDUCTOR_CACHE_DIR"}
    return frozenset((name, environment[name]) for name in names if name.startswith(_READ_ON_IMPORT))


@functools.cache
def _server(import_settings):
    """The connection to a server of this process, which ends when that closes."""
    connection, remote = Pipe()
    with remote:
        subprocess.Popen(
            [sys.executable, "-u", "-m", "tests.warm.server", str(remote.fileno())],
            cwd=ROOT,
            env=_ENVIRONMENT | dict(import_settings),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[remote.fileno()],
            start_new_session=True,
        )
    return connection


class _WarmPopen(subprocess.Popen):
    """The server orphans the program and this process adopts it, so that all of `Popen` works as for any child."""

    def _execute_child(self, args, _executable, _preexec_fn, _close_fds, _pass_fds, cwd, env, *rest):
        pipe_ends = rest[3:9]
        stdout = pipe_ends[3]
        with _lock:
            server = _server(_import_settings(env))
            _adopt_orphans(True)
            try:
                server.send((args, os.path.abspath(cwd), env))
                send_handle(server, stdout, None)
                self.pid = server.recv()
            except BaseException:
                # A late answer would be taken for that to the next request.
                server.close()
                _server.cache_clear()
                raise
            finally:
                _adopt_orphans(False)
        self._child_created = True
        self._close_pipe_fds(*pipe_ends)


def _adopt_orphans(adopts):
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(adopts), 0, 0, 0)
