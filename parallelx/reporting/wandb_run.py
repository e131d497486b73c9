"""Logs one finished W&B run for one result."""

import contextlib
import gc
import itertools
import os
import secrets
import shlex
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import Any

from parallelx.config.schema import WandbConfig
from parallelx.reporting.labels import JobLabels, finite, listed_output, speedup
from parallelx.reporting.terminal import short_path
from parallelx.reporting.text import one_line, printable
from parallelx.reporting.wandb_session import LINK_FILE, RunLink, call_quietly, client_settings, explain, has_key
from parallelx.result import Check, Result

CONNECT_SECONDS = 10.0
UPLOAD_SECONDS = 20.0
LOCAL_SECONDS = 20.0
# After a failure, the jobs that follow go straight to offline instead of each waiting for the server.
RETRY_AFTER_SECONDS = 600.0
MAX_TAG_LENGTH = 64
RUNS_BETWEEN_COLLECTIONS = 25

# The job is over and ran in other processes, so nothing that the client could observe here describes it.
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


def log_result(result: Result, folder: Path, settings: WandbConfig, *, group: str | None = None) -> str:
    """Log `result` as a finished run with its files in `folder`, and return a line for the screen. Never raises."""
    try:
        return _log_with_fallback(result, Path(folder).absolute(), settings, settings.group or group)
    except Exception as error:
        return f"W&B logging failed ({explain(error)}). The result is saved."


def _log_with_fallback(result: Result, folder: Path, settings: WandbConfig, group: str | None) -> str:
    # A link left by an earlier job in this folder would lead a report to that job's run.
    (folder / LINK_FILE).unlink(missing_ok=True)
    mode = os.environ.get("WANDB_MODE") or "auto" if settings.mode == "auto" else settings.mode
    if mode == "disabled":
        return "W&B is disabled."
    # Given a folder that it cannot write to, the client would quietly use a temporary one.
    (folder / LINK_FILE).parent.mkdir(parents=True, exist_ok=True)

    why_offline = ""
    if mode not in ("offline", "dryrun"):
        try:
            client_mode, key = call_quietly(lambda: (client_settings().mode, has_key()), seconds=LOCAL_SECONDS)
            if mode == "auto" and client_mode == "disabled":
                return "W&B is disabled."
            if not key:
                why_offline = "" if mode == "auto" else "no key is set up: run wandb login"
            elif time.monotonic() < _outage.until:
                why_offline = _outage.reason
            elif mode != "auto" or client_mode not in ("offline", "dryrun"):
                limit = CONNECT_SECONDS + UPLOAD_SECONDS + LOCAL_SECONDS
                return call_quietly(lambda: _log(result, folder, settings, group, online=True), seconds=limit)
        except Exception as error:
            why_offline = _note_outage(error)

    directory = call_quietly(lambda: _log(result, folder, settings, group, online=False), seconds=LOCAL_SECONDS)
    return f"W&B is offline{f' ({why_offline})' if why_offline else ''}. To upload: wandb sync {directory}"


def _note_outage(error: Exception) -> str:
    _outage.reason, _outage.until = explain(error), time.monotonic() + RETRY_AFTER_SECONDS
    return _outage.reason


def _log(result: Result, folder: Path, settings: WandbConfig, group: str | None, *, online: bool) -> str:
    """Returns the line for the screen when online, and the run's directory when offline."""
    import wandb

    # Finished runs are reference cycles, which Python by itself would let pile up for hundreds of jobs.
    if next(_run_numbers) % RUNS_BETWEEN_COLLECTIONS == 0:
        gc.collect()
    job, run_id = JobLabels.of(result), secrets.token_hex(6)
    tags = [job.model, job.task, job.layout, job.backend, job.dtype, result.verdict, *settings.tags]
    if job.compile != "none":
        tags.append(job.compile)
    try:
        run = wandb.init(
            id=run_id,
            dir=folder,
            mode="online" if online else "offline",
            project=settings.project,
            entity=settings.entity,
            group=group and one_line(group, 128),
            job_type=one_line(job.task, MAX_TAG_LENGTH),
            name=one_line(job.name, 128),
            notes=result.reason and printable(result.reason),
            tags=list(dict.fromkeys(one_line(tag, MAX_TAG_LENGTH) for tag in tags if tag)),
            config=_encodable({**result.config, "layout": job.layout, "environment": result.environment}),
            # Leaves alone a run that the calling script has open.
            reinit="create_new",
            settings=wandb.Settings(
                **NO_PROBING, init_timeout=CONNECT_SECONDS, finish_timeout=UPLOAD_SECONDS, finish_timeout_raises=True
            ),
        )
    except Exception:
        _discard(folder, run_id)
        raise

    directory = Path(run.dir).parent
    project, entity = run.project, run.entity or None
    to_sync = shlex.quote(short_path(directory))
    uploaded, line = online, f"W&B: {run.url}" if online else to_sync
    try:
        _fill(run, result, folder)
    except Exception:
        with contextlib.suppress(TimeoutError):
            run.finish(exit_code=1)
        _discard(folder, run_id)
        raise
    try:
        run.finish()
    except TimeoutError as error:
        if not online:
            raise
        # The local file is complete and the server has part of it, so a second run would show the job twice.
        _note_outage(error)
        uploaded, line = False, f"W&B upload timed out. To finish it: wandb sync --include-online {to_sync}"
    RunLink(run_id, project, entity, uploaded, str(directory.relative_to(folder))).save(folder)
    return line


def _discard(folder: Path, run_id: str) -> None:
    for abandoned in folder.glob(f"wandb/*run-*-{run_id}"):
        shutil.rmtree(abandoned, ignore_errors=True)


def _fill(run: Any, result: Result, folder: Path) -> None:
    for step in result.steps:
        values = {f"train/{name}": value for name, value in asdict(step).items() if finite(value) is not None}
        run.log(values, step=step.step)
    # The tables share a history row with the metrics: W&B's bar charts look for keys in the history.
    summary = _summary(result)
    with _staging_in(folder):
        run.log({**summary, **_tables(result)})
    run.summary.update(summary)


def _summary(result: Result) -> dict[str, Any]:
    summary = {**result.metrics, "verdict": result.verdict, "reason": result.reason, "work": result.work}
    for name in ("speedup", "compile_speedup"):
        summary[name] = speedup(result, name)
    summary["checks_failed"] = sum(not check.passed for check in result.checks)
    for usage in result.ranks:
        for name in ("parameter_bytes", "optimizer_bytes", "peak_memory_bytes"):
            summary[f"rank{usage.rank}/{name}"] = getattr(usage, name)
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
    return tables


@contextlib.contextmanager
def _staging_in(folder: Path) -> Iterator[None]:
    """Keeps tables that await upload with their run. By default they pile up in the user's home folder."""
    before = os.environ.get("WANDB_DATA_DIR")
    os.environ["WANDB_DATA_DIR"] = before or str(folder / "wandb")
    try:
        yield
    finally:
        if before is None:
            del os.environ["WANDB_DATA_DIR"]


def _encodable(value: Any) -> Any:
    """A copy without lone surrogates, which undecodable command-line bytes leave in strings."""
    if isinstance(value, dict):
        return {_encodable(str(key)): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    return value.encode("utf-8", "backslashreplace").decode() if isinstance(value, str) else value
