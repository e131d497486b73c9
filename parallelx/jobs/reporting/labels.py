"""Reads what a job was, and what it measured, from a result whose config may be partial or invalid."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parallelx.config import keys
from parallelx.config.schema import Layout
from parallelx.jobs.reporting.text import one_line, scientific
from parallelx.result import DISTURBED, Check, Result

# The config sections that change neither the answer nor its cost.
BOOKKEEPING_SECTIONS = (
    "wandb",
    "sweep",
    "measure",
    "timeout",
    "save_tensors",
    "verify",
    "hydra",
    "profile",
    "hardware",
    "objective",
)
SAMPLE_COLUMNS = ["prompt", "before", "after"]


@dataclass(frozen=True)
class JobLabels:
    """The labels of one job. A default (`torch`, no compiler, `1f1b`) is left out of the longer names."""

    model: str
    task: str
    dtype: str
    layout: str
    schedule: str
    backend: str
    compile: str

    @classmethod
    def of(cls, result: Result) -> "JobLabels":
        def label(key: str, default: str) -> str:
            value = setting(result, key)
            return one_line(value) if isinstance(value, str) and value else default

        model = label("task.script", "") or label("model.name", "auto")
        if model == "auto":
            model = label("model.name_or_path", "") or label("model.dimensions.model_type", "unknown model")
        if setting(result, "model.size") == "tiny":
            model += " (tiny)"
        layout = _layout(result)
        layout_name = layout.name if layout else "invalid layout"
        # A check learns the layout from the script's first step.
        if label("task.name", "") == "check" and "parallel" not in result.config:
            layout_name = "unknown layout"
        return cls(
            model=model,
            task=label("task.name", "auto"),
            dtype=label("dtype", "float32"),
            layout=layout_name,
            schedule=layout.schedule if layout and layout.pipeline > 1 else "1f1b",
            backend=label("backend.name", "torch"),
            compile=label("compile.name", "none"),
        )

    @property
    def setup(self) -> str:
        """How the work was run, such as `pp2 gpipe deepspeed`."""
        extras = [(self.schedule, "1f1b"), (self.backend, "torch"), (self.compile, "none")]
        return " ".join([self.layout, *(value for value, default in extras if value != default)])

    @property
    def work(self) -> str:
        """What was run, such as `gpt2 train bfloat16`."""
        return f"{self.model} {self.task}" + ("" if self.dtype == "float32" else f" {self.dtype}")

    @property
    def name(self) -> str:
        return self.work if self.task == "diff" else f"{self.work} {self.setup}"


def setting(result: Result, key: str) -> Any:
    """The config value at a dotted key, or None."""
    return keys.setting(result.config, key)


def settings(result: Result) -> dict[str, Any]:
    """The config as `section.key` and value, without bookkeeping."""
    flat: dict[str, Any] = {}
    for name, section in result.config.items():
        if name in BOOKKEEPING_SECTIONS:
            continue
        if isinstance(section, dict):
            flat |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            flat[name] = section
    return flat


def has_run(result: Result) -> bool:
    """Whether the job got as far as its work. One that ended earlier may not have resolved its config."""
    return result.work is not None and (bool(result.ranks) or result.succeeded)


def finite(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value if is_number and abs(value) <= sys.float_info.max else None


def metric(result: Result, name: str) -> float | None:
    return finite(result.metrics.get(name))


def samples(result: Result) -> list[list[str]]:
    """A fine-tuning run's prompts, each with what the model wrote before and after."""
    found = (each for each in listed_output(result, "samples") if isinstance(each, dict))
    return [[str(each.get(name) or "") for name in SAMPLE_COLUMNS] for each in found]


def listed_output(result: Result, name: str) -> list[Any]:
    value = result.output.get(name)
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def timing_is_valid(result: Result) -> bool:
    return result.metrics.get("timing_valid") is True and not any(note.startswith(DISTURBED) for note in result.notes)


def speedup(result: Result, name: str = "speedup") -> float | None:
    """The speed-up, or None unless the job succeeded and its timing is valid."""
    return metric(result, name) if timing_is_valid(result) and result.succeeded else None


def throughput(result: Result) -> tuple[float, str] | None:
    """The rate and its unit. Image models count examples."""
    for name, unit in (("tokens_per_second", "tokens/s"), ("examples_per_second", "examples/s")):
        if (rate := metric(result, name)) is not None:
            return rate, unit
    return None


def peak_memory(result: Result) -> float | None:
    """The peak of the rank that used most, in bytes."""
    return metric(result, "peak_memory_bytes") or max((rank.peak_memory_bytes for rank in result.ranks), default=None)


def error_and_limit(check: Check) -> tuple[str, str]:
    """A check's error and limit as text. `sharding` is shown as the share of weights held, since it is no error."""
    if check.name.startswith("sharding") and check.error is not None and check.limit is not None:
        return (f"{check.error:.0%} held", "") if check.passed else (f"{check.error:.0%} held", f"{check.limit:.0%}")
    overflowed = check.error is None and check.limit is not None and not check.passed
    return "not finite" if overflowed else scientific(check.error), scientific(check.limit)


def location(result: Result, start: Path) -> str:
    """The job's folder as seen from `start`, so that a shared report does not show the user's own paths."""
    return os.path.relpath(result.folder, start) if result.folder else ""


def _layout(result: Result) -> Layout | None:
    section = result.config.get("parallel", {})
    try:
        return Layout.model_validate({key: section[key] for key in Layout.model_fields if key in section})
    except (TypeError, ValueError):
        return None
