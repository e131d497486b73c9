"""The software and hardware that a result was measured on."""

import contextlib
import datetime
import platform
import subprocess
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from parallelx.utils import gpu
from parallelx.utils.machine import processor_name, usable_cores


def describe_environment(device_type: str) -> dict[str, Any]:
    versions = versions_of(("parallelx", "torch", "transformers", "deepspeed"))
    count = torch.get_device_module(device_type).device_count()
    devices = [device_name(torch.device(device_type, index)) for index in range(count)] or [processor_name()]
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"versions": versions, "devices": devices, "cores": usable_cores(), "commit": _commit(), "date": date}


def versions_of(packages: Iterable[str]) -> dict[str, str]:
    """Python's, and those of the packages that are installed."""
    versions = {"python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def device_name(device: torch.device) -> str:
    """The model of a GPU, or of the processor."""
    return torch.get_device_module(device).get_device_name(device.index) if gpu.is_gpu(device) else processor_name()


def _commit() -> str | None:
    """The git commit of parallelx itself, where it runs from a checkout."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    with contextlib.suppress(OSError):
        git = subprocess.run(["git", "-C", root, "rev-parse", "HEAD"], capture_output=True, text=True)
        return git.stdout.strip() or None
    return None
