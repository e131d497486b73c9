"""A job's W&B run. It starts with the job, gets each fine-tuning step as it happens, and ends with the result."""

import contextlib
import gc
import itertools
import os
import secrets
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import Any

from parallelx.config.schema import WandbConfig
from parallelx.jobs.reporting.labels import SAMPLE_COLUMNS, JobLabels, finite, listed_output, samples, speedup
from parallelx.jobs.reporting.terminal import short_path
from parallelx.jobs.reporting.text import one_line, printable
from parallelx.jobs.reporting.wandb_session import (
    LINK_FILE,
    RunLink,
    call_quietly,
    client_settings,
    explain,
    has_key,
    shareable,
)
from parallelx.result import TIMELINE_NAME, Check, RankProfile, Result, Stepped, TrainStep, Verification
from parallelx.utils.redaction import redact

CONNECT_SECONDS = 10.0
UPLOAD_SECONDS = 20.0
LOCAL_SECONDS = 20.0
# After a failure, the jobs that follow go straight to offline instead of each waiting for the server.
RETRY_AFTER_SECONDS = 600.0
MAX_TAG_LENGTH = 64
MAX_NAMED_VALUE = 40
# What a killed job loses of its run's local file. The client's default is 15 seconds.
FLUSH_SECONDS = 0.25
RUNS_BETWEEN_COLLECTIONS = 25

# The job runs in other processes, so nothing that the client could observe here describes it.
NO_PROBING: dict[str, Any] = {
    "console": "off",
    "silent": True,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "label_disable": True,
    "sagemaker_disable": True,
    "save_code": False,
    "symlink": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


@dataclass
class _Outage:
    reason: str = ""
    until: float = 0.0


_outage = _Outage()
_run_numbers = itertools.count(1)


class WandbRun:
    """Logs one job to W&B, offline if the server cannot be reached. With `resumes`, it continues the folder's run.

    A job of a sweep is named by `swept`, its values for the keys that differ.

    No method raises, so that W&B cannot cost a job its result. `finish` returns any error as a line for the screen.
    """

    def __init__(
        self,
        folder: Path,
        settings: WandbConfig,
        group: str | None = None,
        *,
        resumes: bool = False,
        run_id: str | None = None,
        swept: Mapping[str, str] | None = None,
    ) -> None:
        self._folder = Path(folder).absolute()
        self._settings, self._run_id = settings, run_id
        self._in_sweep, self._swept = group is not None, swept or {}
        self._group = settings.group or os.environ.get("WANDB_RUN_GROUP") or group
        self._home = Path(os.environ.get("WANDB_DIR") or folder).expanduser().absolute()
        self._earlier = RunLink.load(self._folder) if resumes else None
        self._run: Any = None
        self._is_online = self._has_steps = False
        self._why_offline = ""

    def update(self, update: object) -> None:
        """The `on_progress` of `run_job`: start the run at the first Result, and log each fine-tuning step."""
        with contextlib.suppress(Exception):
            if isinstance(update, Result) and self._run is None:
                self._start(shareable(update, with_data=self._settings.log_data))
            elif isinstance(update, Stepped) and self._run is not None:
                self._log_step(update.step, update.verification, commit=True)
                self._link.save(self._folder)

    def finish(self, result: Result) -> str:
        """Log the result and end the run. Returns a line for the screen."""
        try:
            result = shareable(result, with_data=self._settings.log_data)
            if self._run is None:
                self._start(result)
            if self._run is None:
                return "W&B is disabled."
            if self._is_online:
                try:
                    return call_quietly(lambda: self._end(result), seconds=UPLOAD_SECONDS + LOCAL_SECONDS)
                except Exception as error:
                    self._why_offline = _note_outage(error)
                    shutil.rmtree(self._directory, ignore_errors=True)
                call_quietly(lambda: self._open(result, online=False), seconds=LOCAL_SECONDS)
            return call_quietly(lambda: self._end(result), seconds=LOCAL_SECONDS)
        except Exception as error:
            return f"W&B logging failed ({explain(error)}). The result is saved."

    def _start(self, result: Result) -> None:
        """Open the run: online if that is wanted and works, and else offline."""
        wanted = self._settings.mode
        if not self._earlier:
            # A link left by an earlier job in this folder would lead a report to that job's run.
            (self._folder / LINK_FILE).unlink(missing_ok=True)
        mode = (os.environ.get("WANDB_MODE") or "auto") if wanted == "auto" else wanted
        if mode == "disabled":
            return
        # Given a folder that it cannot write to, the client would quietly use a temporary one.
        for home in (self._folder, self._home):
            (home / LINK_FILE).parent.mkdir(parents=True, exist_ok=True)
        if mode in ("offline", "dryrun"):
            self._why_offline = f"{'WANDB_MODE' if wanted == 'auto' else 'wandb.mode'}={mode}"
        else:
            try:
                client_mode, key = call_quietly(lambda: (client_settings().mode, has_key()), seconds=LOCAL_SECONDS)
                if mode == "auto" and client_mode == "disabled":
                    return
                if not key:
                    self._why_offline = "no key is set up: run wandb login"
                elif time.monotonic() < _outage.until:
                    self._why_offline = _outage.reason
                elif mode == "auto" and client_mode in ("offline", "dryrun"):
                    self._why_offline = "its settings say so: run wandb online"
                else:
                    limit = CONNECT_SECONDS + LOCAL_SECONDS
                    return call_quietly(lambda: self._open(result, online=True), seconds=limit)
            except Exception as error:
                self._why_offline = _note_outage(error)
        call_quietly(lambda: self._open(result, online=False), seconds=LOCAL_SECONDS)

    def _open(self, result: Result, *, online: bool) -> None:
        import wandb

        # Finished runs are reference cycles, which Python by itself would let pile up for hundreds of jobs.
        if next(_run_numbers) % RUNS_BETWEEN_COLLECTIONS == 0:
            gc.collect()
        run_id = self._earlier.id if self._earlier else self._run_id or secrets.token_hex(6)
        before = set(self._home.glob(f"wandb/*run-*-{run_id}"))
        settings = wandb.Settings(
            **NO_PROBING,
            init_timeout=CONNECT_SECONDS,
            finish_timeout=UPLOAD_SECONDS,
            finish_timeout_raises=True,
            x_transaction_log_flush_interval=FLUSH_SECONDS,
        )
        try:
            run = wandb.init(
                id=run_id,
                resume="allow" if self._earlier else None,
                dir=self._home,
                mode="online" if online else "offline",
                project=self._settings.project or WandbConfig().project,
                entity=self._settings.entity,
                group=self._group and one_line(redact(self._group), 128),
                **self._description(result),
                # Leaves alone a run that the calling script has open.
                reinit="create_new",
                settings=settings,
            )
        except Exception:
            for begun in set(self._home.glob(f"wandb/*run-*-{run_id}")) - before:
                shutil.rmtree(begun, ignore_errors=True)
            raise
        self._run, self._is_online, self._has_steps = run, online, False
        self._directory = Path(run.dir).parent
        directory = os.path.relpath(self._directory, self._folder)
        self._link = RunLink(id=run.id, project=run.project, entity=run.entity or None, directory=directory)
        if self._earlier:
            self._link.next_row = (RunLink.load(self._folder) or self._earlier).next_row
        self._link.save(self._folder)
        # The first table imports pandas. Now the job is waiting for torch anyway; at its end the user would be.
        wandb.Table(columns=[], data=[])

    def _log_step(self, step: TrainStep, verification: Verification | None, *, commit: bool) -> None:
        """Add a row to the history, after all that earlier starts have logged.

        W&B drops a row whose number it has passed, and a resumed run takes the steps since its checkpoint again. So
        rows may be numbered ahead of their steps, and the charts are drawn against `train/step`.
        """
        if not self._has_steps:
            for keys in ("train/*", "eval/*", "verify/*"):
                self._run.define_metric(keys, step_metric="train/step")
        row = max(step.step, self._link.next_row)
        self._has_steps, self._link.next_row = True, row + 1
        self._run.log(_step_row(step, verification), step=row, commit=commit)

    def _description(self, result: Result) -> dict[str, Any]:
        job = JobLabels.of(result)
        tags = [job.model, job.task, job.layout, job.backend, job.dtype, result.verdict, *self._settings.tags]
        if job.compile != "none":
            tags.append(job.compile)
        tags += os.environ.get("WANDB_TAGS", "").split(",")
        name = os.environ.get("WANDB_NAME")
        if not name or self._in_sweep:
            differences = " ".join(f"{key}={_tail(value)}" for key, value in self._swept.items())
            name = f"{name or ''} {differences or job.name}".strip()
        tags, name = redact(tags), redact(name)
        notes = redact([os.environ.get("WANDB_NOTES"), result.reason])
        return {
            "job_type": one_line(os.environ.get("WANDB_JOB_TYPE") or job.task, MAX_TAG_LENGTH),
            "name": one_line(name, 128),
            "notes": printable("\n".join(filter(None, notes))) or None,
            "tags": list(dict.fromkeys(one_line(tag, MAX_TAG_LENGTH) for tag in tags if tag)),
            "config": _encodable({**result.config, "layout": job.layout, "environment": result.environment}),
        }

    def _end(self, result: Result) -> str:
        run = self._run
        # Each start of a resumed run has a folder of its own.
        parts = sorted(self._home.glob(f"wandb/offline-run-*-{run.id}")) if not self._is_online else []
        to_sync = " ".join(shlex.quote(short_path(path)) for path in parts or [self._directory])
        why = f" ({self._why_offline})" if self._why_offline else ""
        line = f"W&B: {run.url}" if self._is_online else f"W&B is offline{why}. To upload: wandb sync {to_sync}"
        self._link.save(self._folder)
        try:
            self._fill(result)
        except Exception:
            with contextlib.suppress(TimeoutError):
                run.finish(exit_code=1)
            raise
        try:
            run.finish()
        except TimeoutError as error:
            if not self._is_online:
                raise
            # The local file is complete and the server has part of it, so a second run would show the job twice.
            _note_outage(error)
            return f"W&B upload timed out. To finish it: wandb sync --include-online {to_sync}"
        self._link.model_copy(update={"uploaded": self._is_online}).save(self._folder)
        return line

    def _fill(self, result: Result) -> None:
        run, description = self._run, self._description(result)
        # The job has since resolved `auto`. Its type has no setter, and goes out with the name.
        run._settings.run_job_type = description["job_type"]
        run.name, run.notes, run.tags = description["name"], description["notes"] or "", description["tags"]
        run.config.update(description["config"], allow_val_change=True)
        if not (self._has_steps or self._earlier):
            verified = {each.steps[-1]: each for each in result.verifications}
            for step in result.steps:
                self._log_step(step, verified.get(step.step), commit=False)
        summary = _summary(result)
        with _staging_in(self._folder):
            if JobLabels.of(result).task == "finetune":
                # A row of history would take the number of the step at which the run may resume.
                summary |= _tables(result)
            else:
                # The tables share a history row with the metrics: W&B's bar charts look for keys in the history.
                run.log({**summary, **_tables(result)})
            run.summary.update(summary)
        if result.profile and (timeline := self._folder / TIMELINE_NAME).exists():
            # What lies in the run's own folder is uploaded with it.
            run.save(shutil.copy(timeline, run.dir), base_path=run.dir, policy="end")


def log_result(result: Result, folder: Path, settings: WandbConfig) -> str:
    """Log a result as a whole run, with its files in `folder`. Returns a line for the screen."""
    return WandbRun(folder, settings).finish(result)


def _tail(value: str) -> str:
    """The end of a long value, which is where paths differ."""
    value = value.strip("'")
    return value if len(value) <= MAX_NAMED_VALUE else "..." + value[3 - MAX_NAMED_VALUE :]


def _note_outage(error: Exception) -> str:
    _outage.reason, _outage.until = explain(error), time.monotonic() + RETRY_AFTER_SECONDS
    return _outage.reason


def _step_row(step: TrainStep, verification: Verification | None) -> dict[str, Any]:
    """The step's numbers, and each of its checks' errors beside its limit."""
    row = {
        name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}": value
        for name, value in asdict(step).items()
    }
    if verification:
        for check in verification.checks:
            row |= check_row(check)
        row["verify/passed"] = int(verification.passed and verification.decided)
    return {name: value for name, value in row.items() if finite(value) is not None}


def check_row(check: Check) -> dict[str, float | None]:
    name = check.name.replace(" ", "_")
    return {f"verify/{name}_error": check.error, f"verify/{name}_limit": check.limit}


def _summary(result: Result) -> dict[str, Any]:
    summary = {**result.metrics, "verdict": result.verdict, "reason": result.reason, "work": result.work}
    for name in ("speedup", "compile_speedup"):
        summary[name] = speedup(result, name)
    summary["checks_failed"] = sum(not check.passed for check in result.checks)
    for usage in result.ranks:
        for name in ("parameter_bytes", "optimizer_bytes", "peak_memory_bytes"):
            summary[f"rank{usage.rank}/{name}"] = getattr(usage, name)
    if result.profile:
        summary["profile/largest_loss"] = result.profile.largest_loss
    return _encodable({key: value for key, value in summary.items() if value is not None})


def _tables(result: Result) -> dict[str, Any]:
    import wandb

    def table(columns: list[Any], rows: list[Any]) -> Any:
        return wandb.Table(columns=columns, data=_encodable(rows))

    tables = {"checks": table([item.name for item in fields(Check)], [astuple(check) for check in result.checks])}
    if texts := listed_output(result, "text"):
        prompts = listed_output(result, "prompts")
        rows = [(str(prompts[row]) if row < len(prompts) else "", str(text)) for row, text in enumerate(texts)]
        tables["generated"] = table(["prompt", "text"], rows)
    if written := samples(result):
        tables["samples"] = table(SAMPLE_COLUMNS, written)
    if profile := result.profile:
        tables["profile"] = table([item.name for item in fields(RankProfile)], list(map(astuple, profile.ranks)))
    return tables


@contextlib.contextmanager
def _staging_in(folder: Path) -> Iterator[None]:
    """Keeps tables that await upload with their run. By default they pile up in the user's home folder."""
    before = os.environ.get("WANDB_DATA_DIR")
    os.environ["WANDB_DATA_DIR"] = before or str(folder / "wandb")
    try:
        yield
    finally:
        if not before:
            del os.environ["WANDB_DATA_DIR"]


def _encodable(value: Any) -> Any:
    """A copy without lone surrogates, which undecodable command-line bytes leave in strings."""
    if isinstance(value, dict):
        return {_encodable(str(key)): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    return value.encode("utf-8", "backslashreplace").decode() if isinstance(value, str) else value
