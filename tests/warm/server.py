"""Imports the slow libraries once, and then forks a program for each request."""

import contextlib
import gc
import importlib
import os
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from tests.warm.program import fork_python_children

# Not DeepSpeed, which changes what other libraries do, nor wandb, whose temporary folders the forks would share.
MODULES = [
    "parallelx.jobs.ranks.local.preload",
    "parallelx.api.cli.run",
    "parallelx.check.cli",
    "parallelx.check.replay.judge",
    "parallelx.check.watch.patches",
    "parallelx.check.watch.watcher",
    "parallelx.api.parallelize",
    "peft",
    "torch.distributed.run",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
]


def serve(connection):
    before = dict(os.environ)
    gc.disable()
    for name in MODULES:
        importlib.import_module(name)
    # peft imports bitsandbytes for its first adapter.
    with contextlib.suppress(ImportError):
        importlib.import_module("peft.tuners.lora.bnb")
    gc.freeze()
    gc.enable()
    set_by_imports = dict(os.environ.items() - before.items())
    fork_python_children()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            arguments, folder, environment = connection.recv()
            output = recv_handle(connection)
            pid = start_orphan(arguments, cwd=folder, env=set_by_imports | environment, stdout=output, stderr=output)
            os.close(output)
            connection.send(pid)


def start_orphan(arguments, **options):
    """Start the program from a fork that then exits, and return its process id."""
    reader, writer = Pipe(duplex=False)
    if (parent := os.fork()) == 0:
        try:
            writer.send(subprocess.Popen(arguments, **options).pid)
        finally:
            os._exit(0)
    writer.close()
    os.waitpid(parent, 0)
    with reader:
        return reader.recv()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
