"""One check from top to bottom: run the command until its ranks have recorded their steps, then replay those.

In --out it replaces only what an earlier check wrote there.
"""

import contextlib
import dataclasses
import itertools
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from parallelx.check.command import Command
from parallelx.check.files.guard import FileGuard
from parallelx.check.files.seccomp import why_unavailable
from parallelx.check.folder import (
    KEPT_FOLDER,
    KEPT_INDEX,
    KEPT_TENSORS,
    RECORD_PREFIX,
    CheckSettings,
    RankStatus,
    RecordFolder,
)
from parallelx.errors import UserError
from parallelx.jobs.reporting.commands import refuse_other_result
from parallelx.jobs.reporting.text import count
from parallelx.result import FILE_NAME, Result
from parallelx.utils.ownership import mentions
from parallelx.utils.redaction import redact, redact_bytes

_POLL_SECONDS = 0.1
# Ranks on other machines may end a little later than the local command.
_GRACE_SECONDS = 5.0
_MOST_NOTES = 10
_LOG_HEADER = b"# parallelx check\n"
_BYTES_AT_ONCE = 2**20
_EARLIER_RECORD = "earlier-record"
_START_OF_A_RECORD = b'"checksums": {"run": '


@dataclass
class CheckRun:
    """One check on one machine. `timeout` is in seconds, and starts again with every step."""

    command: list[str]
    out: Path
    settings: CheckSettings
    timeout: float
    say: Callable[[str], None]
    # Whether a check on another machine replays the steps, and writes the result.
    follows: bool = False
    # By its Python, each replay that has been started.
    _replays: dict[str, Command] = field(default_factory=dict)
    _replays_end: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @contextlib.contextmanager
    def result(self) -> Iterator[Result]:
        """Run the check and yield its result.

        Save that inside the context: checks on other machines read it as soon as the context ends.
        A KeyboardInterrupt carries the notes on files that could not simply be restored.
        """
        if self.settings.guards_files and (cause := why_unavailable()):
            raise UserError(_NO_GUARD.format(cause))
        with self._record_folder() as folder:
            try:
                result = self._watch_and_replay(folder)
            except KeyboardInterrupt as interruption:
                raise KeyboardInterrupt(*self._notes_on_files(folder)) from interruption
            result.notes += self._notes_on_files(folder)
            if (folder.path / KEPT_FOLDER / KEPT_INDEX).exists():
                (folder.path / KEPT_FOLDER).rename(self.out / KEPT_FOLDER)
                shutil.rmtree(self.out / _EARLIER_RECORD, ignore_errors=True)
            elif self.settings.keeps_record and (self.out / _EARLIER_RECORD).exists():
                result.notes.append(f"No record was kept. That of an earlier check is in {_EARLIER_RECORD}/.")
            yield result

    @contextlib.contextmanager
    def _record_folder(self) -> Iterator[RecordFolder]:
        if os.pathsep in str(self.out):
            raise UserError(f"--out {self.out} contains {os.pathsep!r}, which breaks PYTHONPATH. Choose another.")
        try:
            remove_earlier_result(self.out, keeps_record=self.settings.keeps_record)
            (self.out / "logs").mkdir(parents=True, exist_ok=True)
            folder = RecordFolder(Path(tempfile.mkdtemp(prefix=RECORD_PREFIX, dir=self.out)))
        except OSError as error:
            raise UserError(f"--out {self.out} cannot be written ({error.strerror}). Choose another.") from error
        try:
            folder.write("settings", dataclasses.asdict(self.settings))
            shutil.copy(Path(__file__).with_name("startup.py"), folder.path / "sitecustomize.py")
            yield folder
        finally:
            with contextlib.suppress(OSError):
                keep_logs(folder, f"-{socket.gethostname()}" if self.follows else "")
            shutil.rmtree(folder.path, ignore_errors=True)

    def _watch_and_replay(self, folder: RecordFolder) -> Result:
        self.say("Starting the command")
        log = folder.path / "command.log"
        with Command(self.command, folder, log, guards_files=self.settings.guards_files) as command, self._replays_end:
            outcome = self._watch(folder, command)
            folder.write("over", True)
            command.stop()
            self.follows = folder.lead != folder
            if not self.follows and not isinstance(outcome, Result):
                outcome = self._replay(folder, outcome)
            self.say("Restoring files")
        if isinstance(outcome, Result) and not self.follows:
            return outcome
        return self._result_of(folder.lead, outcome)

    def _notes_on_files(self, folder: RecordFolder) -> list[str]:
        if not self.settings.guards_files:
            return ["With --unguarded-files, what the script did to files was not undone."]
        notes = folder.read("notes on files")
        if notes is None:
            # The keeper was killed. A new guard restores what an earlier one has left.
            notes = FileGuard(folder).restore()
        if (more := len(notes) - _MOST_NOTES) > 0:
            notes[_MOST_NOTES:] = [f"The same applies to {count(more, 'more file')}."]
        return notes

    def _watch(self, own: RecordFolder, command: Command) -> Result | int:
        """Wait until all ranks have recorded their steps, and return how many; or else what went wrong."""
        taken, skipped, ended_at = 0, 0, None
        deadline = time.monotonic() + self.timeout
        while True:
            status = command.poll(_POLL_SECONDS)
            if not self._replays and (python := own.read("python")):
                self._start_replay(own, python)
            folder = own.lead
            now = time.monotonic()
            ranks = folder.statuses()
            if folder != own and folder.is_over:
                return taken
            if stopped := next((each.end for each in ranks.values() if each.end and each.end.verdict), None):
                return Result(stopped.verdict, stopped.reason, traceback=stopped.traceback)  # type: ignore[arg-type]
            if failure := own.read("failure"):
                return Result(**failure)
            if not taken and (done := own.read("skipped steps") or 0) > skipped:
                skipped, deadline = done, now + self.timeout
                self.say(f"Running {count(self.settings.skip, 'step')} unwatched")
            if (steps := _common_steps(ranks)) > taken:
                taken, deadline = steps, now + self.timeout
                self.say(f"Watched step {steps} of {self.settings.steps}")
            ends = [(each.steps, each.end.reason) for each in ranks.values() if each.end]
            if ends and min(ends)[0] == 0:
                return _error(f"The script was stopped before its first optimizer step: {min(ends)[1]}.", command)
            if ends and min(ends)[0] <= steps and folder == own:
                return steps
            if skipped and not ranks and (status == 0 or own.read("stopped")):
                ended = f"was stopped because {why}" if (why := own.read("stopped")) else "ended"
                return _error(f"The script {ended}, after {count(skipped, 'unwatched step')}. Lower --skip.", command)
            if status and steps and (missed := _missed_save(own, command)):
                own.write("stopped", f"it needed {missed}, which the check had kept it from saving")
                return steps
            if status:
                cause = f" ({exception})" if (exception := command.exception()) else ""
                reason = f"The command exited with status {status} {_position(ranks)}{cause}."
                if own.file("skipped saves").exists():
                    reason += " Its saves had been skipped, which it may depend on."
                return _error(reason, command)
            # A process that is no rank, such as the parent of all, may have been stopped too.
            if status == 0 or own.read("stopped"):
                ended_at = ended_at or now
                if all(each.steps == steps for each in ranks.values()) or now > ended_at + _GRACE_SECONDS:
                    return steps or _error(f"The command ended {_position(ranks)}.", command)
            elif unwatched := command.unwatched_process():
                return Result("unsupported", _UNWATCHED.format(unwatched))
            elif now > deadline:
                waited = f"took no optimizer step for {self.timeout:g} s and was stopped {_position(ranks)}"
                return _error(f"The command {waited}. If it is only slow, raise --timeout.", command)

    def _replay(self, folder: RecordFolder, steps: int) -> Result:
        self.say(f"Replaying {count(steps, 'step')} on the unsplit model")
        # The script's own Python has the versions of the libraries that the ranks ran.
        python = folder.statuses()[0].python
        if self._replays.keys() != {python}:
            self._replays_end.close()
            self._start_replay(folder, python)
        replay = self._replays[python]
        folder.write("steps to replay", steps)
        while (status := replay.poll(1.0)) is None:
            folder.path.touch()
        if (folder.path / FILE_NAME).exists():
            return Result.load(folder.path)
        cause = "was killed, most likely for lack of memory" if status < 0 else f"exited with status {status}"
        return _error(f"The replay {cause}.", replay)

    def _start_replay(self, folder: RecordFolder, python: str) -> None:
        arguments = [shutil.which(python) or sys.executable, "-m", "parallelx.check.replay", str(folder.path)]
        replay = Command(arguments, folder, folder.path / "replay.log", guards_files=False, is_replay=True)
        self._replays[python] = self._replays_end.enter_context(replay)

    def _result_of(self, lead: RecordFolder, outcome: Result | int) -> Result:
        """Tell the leading check of any failure here, and wait for its result."""
        self.say("Waiting for the replay on another machine")
        touched, deadline = None, 0.0
        with contextlib.suppress(OSError):
            if isinstance(outcome, Result):
                reason = redact(f"On {socket.gethostname()}: {outcome.reason}")
                lead.write("failure", {"verdict": outcome.verdict, "reason": reason})
            while (time_now := lead.path.stat().st_mtime) != touched or time.monotonic() < deadline:
                if time_now != touched:
                    touched, deadline = time_now, time.monotonic() + self.timeout
                time.sleep(_POLL_SECONDS)
        if (self.out / FILE_NAME).exists():
            return Result.load(self.out)
        self.follows = False
        lost = Result("error", "The check on the leading machine ended without a result.")
        return outcome if isinstance(outcome, Result) else lost


_NO_GUARD = (
    "This system does not let the check guard your files ({}), so the command was not started. That needs Linux 5.5 or "
    "later with seccomp. Check on such a machine, or send the script's output to an empty folder and pass "
    "--unguarded-files."
)
_UNWATCHED = (
    "`{}` runs where it cannot be watched, and was stopped. It needs Python 3.11 or later without -I, -E or -S, and "
    "the PYTHONPATH that it is given: write PYTHONPATH=mine:$PYTHONPATH, or set yours before the check."
)


def _missed_save(folder: RecordFolder, command: Command) -> str | None:
    """The skipped save whose absence crashed the command, if its error or last line names one."""
    last_words = command.exception() or "".join(command.last_output()[-1:])
    names = (os.path.basename(path) for path in folder.read("skipped saves") or [])
    return next((name for name in names if re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", last_words)), None)


def _common_steps(ranks: dict[int, RankStatus]) -> int:
    """The steps that every rank has recorded."""
    has_all = all(len(ranks) == each.world_size for each in ranks.values())
    return min((each.steps for each in ranks.values()), default=0) if has_all else 0


def _position(ranks: dict[int, RankStatus]) -> str:
    if not ranks:
        return "before it trained a model"
    world_size = max(each.world_size for each in ranks.values())
    steps = [ranks[rank].steps if rank in ranks else 0 for rank in range(world_size)]
    if min(steps) < max(steps):
        ahead, behind = steps.index(max(steps)), steps.index(min(steps))
        return f"when rank {ahead} had taken {count(max(steps), 'step')} and rank {behind} {min(steps)}"
    return f"after {count(steps[0], 'step')}" if steps[0] else "before its first optimizer step"


def _error(reason: str, command: Command) -> Result:
    title, lines = (
        ("Its traceback:", own) if (own := command.traceback()) else ("Its last output:", command.last_output())
    )
    return Result("error", "\n    ".join([f"{reason} {title}", *lines]) if lines else reason)


def remove_earlier_result(out: Path, *, keeps_record: bool = False) -> None:
    """Remove an earlier check's result, and set its record aside, lest they pass for this one's. Refuse any other."""
    refuse_other_result(out, "check")
    kept, earlier = out / KEPT_FOLDER, out / _EARLIER_RECORD
    if (kept / KEPT_INDEX).exists() and not keeps_record:
        raise UserError(f"{kept} is an earlier check's record. Pass --keep-record to replace it, or another --out.")
    for folder in (each for each in (kept, earlier) if keeps_record and os.path.lexists(each)):
        is_alone = folder.is_dir() and {each.name for each in folder.iterdir()} == {KEPT_INDEX, KEPT_TENSORS}
        if folder.is_symlink() or not (is_alone and mentions(folder / KEPT_INDEX, _START_OF_A_RECORD)):
            raise UserError(f"{folder} holds other files than a record, which would be lost. Choose another --out.")
    if keeps_record and kept.exists():
        # With a check on each machine, another may have moved it just now.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(earlier, ignore_errors=True)
            kept.rename(earlier)
    (out / FILE_NAME).unlink(missing_ok=True)


def keep_logs(record: RecordFolder, suffix: str) -> None:
    """Copy the record's logs into logs/ beside it, without secrets. A name that is another file's gets a number."""
    logs = record.path.with_name("logs")
    logs.mkdir(exist_ok=True)
    for log in record.path.glob("*.log"):
        numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        target = next(filter(_is_free, (logs / f"{log.stem}{suffix}{number}.log" for number in numbers)))
        with log.open("rb") as source, target.open("wb") as file:
            file.write(_LOG_HEADER)
            while lines := source.readlines(_BYTES_AT_ONCE):
                file.write(redact_bytes(b"".join(lines)))


def _is_free(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return not (path.is_symlink() or path.exists())
    with path.open("rb") as file:
        return file.read(len(_LOG_HEADER)) == _LOG_HEADER
