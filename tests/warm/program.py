"""Turns a fork into the Python program that was asked for, in the place of `exec`."""

import atexit
import contextlib
import functools
import gc
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from types import FunctionType, ModuleType

import numpy
import torch

from parallelx.check.folder import RECORD_PREFIX, RecordFolder
from tests.warm import ROOT

_plain_init = subprocess.Popen.__init__
# The checkout is the server's working folder and its PYTHONPATH, and a program has its own of each.
_LIBRARY_PATH = [entry for entry in sys.path if entry != str(ROOT)]
_loaded_sitecustomize = None


def fork_python_children():
    """Have `subprocess` fork this process wherever it would start this Python anew."""
    subprocess.Popen.__init__ = _forking_init


def _forking_init(self, args, *more, **options):
    if not more and _is_plain_python(args, options):
        # `Popen` calls this in the child, once that has its pipes, its folder and its session. It never returns.
        options["preexec_fn"] = functools.partial(_become, args[1:], options.get("env"), options.get("pass_fds", ()))
    _plain_init(self, args, *more, **options)


def _is_plain_python(args, options):
    if not isinstance(args, list | tuple) or args[0] != sys.executable or options.get("preexec_fn"):
        return False
    program = next((str(each) for each in args[1:] if each not in ("-u", "-P")), "-")
    if program.startswith("-") and program not in ("-c", "-m"):
        return False
    # The hooks of a `sitecustomize` cannot be taken out again.
    return _loaded_sitecustomize in (None, _find_sitecustomize(options.get("env") or os.environ))


def _python_path(environment):
    return [os.path.abspath(each) for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each]


def _find_sitecustomize(environment):
    files = (Path(folder, "sitecustomize.py") for folder in _python_path(environment))
    return next(filter(Path.exists, files), None)


def _become(arguments, environment, kept_descriptors):
    status = 1
    try:
        environment = dict(os.environ if environment is None else environment)
        _report_to_check(environment)
        _start_afresh(environment, kept_descriptors)
        _run([str(each) for each in arguments])
        status = 0
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            status = ending.code or 0
        else:
            print(ending.code, file=sys.stderr)
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        _exit(status)


def _report_to_check(environment):
    """A check stops any process that has loaded torch and does not report at once, and this one was born with torch."""
    path = _find_sitecustomize(environment)
    if path and path.parent.name.startswith(RECORD_PREFIX):
        RecordFolder(path.parent).mark_process()


def _start_afresh(environment, kept_descriptors):
    """Give up what a new process would not have inherited."""
    # The parent's objects must not close descriptors or remove files that are still the parent's.
    weakref.finalize._registry.clear()
    gc.freeze()
    gc.enable()
    # New threads take after this one, which may have been a daemon in the parent.
    threading.current_thread()._daemonic = False
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    numpy.random.seed()
    torch.default_generator.seed()
    if "OMP_NUM_THREADS" in environment:
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    # Their numbers stay taken, as the parent's objects still hold them. This also lets the parent's `Popen` return.
    nothing = os.open(os.devnull, os.O_RDONLY)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, nothing, *kept_descriptors}:
        os.dup2(nothing, descriptor, inheritable=False)


def _run(arguments):
    has_safe_path = False
    while arguments[0] in ("-u", "-P"):
        has_safe_path |= arguments.pop(0) == "-P"
    sys.path[:] = _python_path(os.environ) + _LIBRARY_PATH
    importlib.invalidate_caches()
    _load_sitecustomize()
    if not has_safe_path:
        sys.path.insert(0, os.getcwd() if arguments[0] in ("-c", "-m") else str(Path(arguments[0]).resolve().parent))
    if arguments[0] != "-m":
        # Launchers are modules. A script may compute before it starts a program, and no fork survives OpenMP's threads.
        subprocess.Popen.__init__ = _plain_init
    main = sys.modules["__main__"] = ModuleType("__main__")
    exec(_load_main(main, arguments), vars(main))


def _load_main(main, arguments):
    """Set `sys.argv` and the attributes of the module `main` as the interpreter does, and return its code."""
    match arguments:
        case ["-c", source, *rest]:
            sys.argv = ["-c", *rest]
            return compile(source, "<string>", "exec")
        case ["-m", name, *rest]:
            spec = importlib.util.find_spec(name)
            if spec.submodule_search_locations:
                spec = importlib.util.find_spec(f"{name}.__main__")
            main.__spec__, main.__package__, main.__file__ = spec, spec.parent, spec.origin
            sys.argv = [spec.origin, *rest]
            return spec.loader.get_code(spec.name)
    main.__file__ = os.path.abspath(arguments[0])
    sys.argv = arguments
    return compile(Path(main.__file__).read_bytes(), main.__file__, "exec")


def _load_sitecustomize():
    """That of `parallelx check` replaces functions before other modules import them. Here those already have."""
    global _loaded_sitecustomize
    if (path := _find_sitecustomize(os.environ)) == _loaded_sitecustomize:
        return
    _loaded_sitecustomize = path
    before = _module_functions()
    sys.modules.pop("sitecustomize", None)
    importlib.import_module("sitecustomize")
    replaced = {old: namespace[name] for namespace, name, old in before if namespace.get(name, old) is not old}
    for namespace, name, old in before:
        if old in replaced and namespace.get(name) is old:
            namespace[name] = replaced[old]


def _module_functions():
    namespaces = [vars(module) for module in sys.modules.values() if isinstance(module, ModuleType)]
    return [(each, name, value) for each in namespaces for name, value in each.items() if type(value) is FunctionType]


def _exit(status):
    """What the interpreter does at its end, except to finalise objects."""
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(status)
