"""The state of one watched process, and how it stops. Every Python of the command loads it, so it needs no torch."""

import contextlib
import os
import sys
import time
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from parallelx.check.folder import End, RankStatus, RecordFolder, library_stamps
from parallelx.check.watch.construction import Construction
from parallelx.check.watch.imports import lacks
from parallelx.check.watch.skipping import Skipping
from parallelx.errors import Unsupported, UserError, cause_of

if TYPE_CHECKING:
    from parallelx.check.watch.watcher import Watcher

_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "deepspeed")


class Process:
    """A Python process of the command, which becomes a rank when it first trains.

    Until then, and in a data-loader worker, all hooks do nothing.
    """

    def __init__(self, own: RecordFolder) -> None:
        self.own = self.folder = own
        self.rank, self.world_size, self.steps = 0, 1, 0
        # The engines' objects that wrap a model, in the order they were made.
        self.wrappers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # By their ids, the modules that have run without gradients in this step, or before the first.
        self.untrained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.construction = Construction()
        self.skipping = Skipping(0)
        # By its id, each model that `parallelize` has split, as it was before.
        self.unsplit: dict[int, Any] = {}
        # What a communication hook does, as fields of a `Setup`.
        self.communication: dict[str, Any] = {}
        self.accelerator = "cpu"
        self.has_run_backward = self.has_model_averager = False
        self.watcher: Watcher | None = None
        self.when_training: Callable[[], object] = lambda: None
        # How many unwatched calls the script is inside. The hooks do nothing unless it is 0.
        self.depth = 0
        self._is_left_alone = False

    def forked(self) -> None:
        self.own.mark_process()
        self._is_left_alone |= self.watcher is not None
        self.watcher = None

    def note_untrained(self, module: Any) -> None:
        self.untrained[id(module)] = module

    def note_skipped_update(self) -> None:
        """Count a step. A further optimizer's update, with no backward before it, is a part of the same."""
        if self.has_run_backward:
            self.has_run_backward = False
            self.skipping.done += 1
            self.own.tell("skipped steps", self.skipping.done)

    def report_exceptions(self) -> None:
        """Have an exception that ends this process written down whole. In the log, all ranks' lines are mixed."""
        own_hook = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, frames: Any) -> None:
            with contextlib.suppress(OSError):
                self.own.note_exception(_without_our_frames(error))
            own_hook(kind, error, frames)

        sys.excepthook = hook

    @property
    def is_loader(self) -> bool:
        find_worker = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
        return bool(find_worker and find_worker())

    @property
    def is_paused(self) -> bool:
        return bool(self.depth or self._is_left_alone or self.is_loader)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    @contextlib.contextmanager
    def recording(self) -> Iterator["Watcher"]:
        """Yield the watcher, inside `reporting`."""
        with self.reporting():
            self.watcher = self.watcher or self._become_rank()
            yield self.watcher

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Pause the hooks. An exception in the block ends the check, unseen by the script."""
        # `parallelize` refuses a script's own reading of its shards.
        shard_guard = sys.modules.get("parallelx.api.guards.shard_guard")
        try:
            with self.paused(), shard_guard.guards_lifted() if shard_guard else contextlib.nullcontext():
                yield
        except Unsupported as error:
            self.halt(End(str(error), "unsupported"))
        except UserError as error:
            self.halt(End(str(error), "error"))
        except OSError as error:
            self.halt(End(f"The record cannot be written ({error}). Give --out a folder with more room.", "error"))
        except Exception as error:
            if isinstance(error, AttributeError) and (reason := _missing_from_library(error)):
                self.halt(End(reason, "unsupported", traceback.format_exc()))
            reason = f"Rank {self.rank} could not be watched ({cause_of(error)})."
            self.halt(End(reason, "error", traceback.format_exc()))

    def publish(self, end: End | None = None) -> None:
        path = [os.path.abspath(entry) for entry in sys.path]
        status = RankStatus(self.world_size, sys.executable, path, library_stamps(), self.steps, end)
        self.folder.set_status(self.rank, status)

    def halt(self, end: End) -> NoReturn:
        """Report `end`, and wait to be killed. Exiting would take down ranks that have yet to finish their step."""
        self.depth += 1
        try:
            if end.verdict and self.watcher is None:
                self.own.write("failure", {"verdict": end.verdict, "reason": end.reason, "traceback": end.traceback})
            elif self.watcher is None:
                self.own.write("stopped", end.reason)
            else:
                self.publish(end)
        except OSError as error:
            print(f"parallelx cannot write to {self.folder.path}: {error}", end.reason, file=sys.stderr, flush=True)
            os._exit(1)
        # The check cannot kill a rank that a launcher has started on another machine.
        while self.own.path.exists():
            time.sleep(0.5)
        os._exit(1)

    def _become_rank(self) -> "Watcher":
        import torch
        import torch.distributed as dist

        from parallelx.check.watch.watcher import Watcher

        self.construction.end()
        # torch 2.6 raises where there is none.
        with contextlib.suppress(RuntimeError):
            self.accelerator = getattr(torch.accelerator.current_accelerator(), "type", "cpu")
        self.rank, self.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if dist.is_initialized():
            self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
            # With a check on each machine, all ranks record into the folder of the first that gets here.
            lead = dist.distributed_c10d._get_default_store().compare_set("parallelx/check", "", self.own.path.name)
            self.folder = RecordFolder(self.own.path.with_name(lead.decode()))
        if not self.folder.path.exists():
            raise UserError("The machines do not see each other's record. Give all the same --out, on a shared disk.")
        self.own.write("lead", self.folder.path.name)
        try:
            self.folder.of_rank(self.rank).mkdir()
        except FileExistsError:
            twice = f"Two processes of the command train as rank {self.rank}"
            raise UserError(f"{twice}. Check one run at a time, and without restarts.") from None
        self.publish()
        self.when_training()
        return Watcher(self)


def _without_our_frames(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    hooks = os.path.dirname(__file__)
    described.stack[:] = [frame for frame in described.stack if not frame.filename.startswith(hooks)]
    return "".join(described.format())


def _missing_from_library(error: AttributeError) -> str | None:
    """A sentence with the library's version, if the object that lacks an attribute is a library's."""
    if isinstance(error.obj, types.ModuleType):
        owner = error.obj.__name__
    else:
        kind = error.obj if isinstance(error.obj, type) else type(error.obj)
        owner = f"{kind.__module__}.{kind.__name__}"
    library = owner.partition(".")[0]
    return lacks(library, f"{owner}.{error.name}") if library in _LIBRARIES else None
