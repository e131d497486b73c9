"""Keeps tokens and keys out of results and logs, where a library's error message might put them."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)($|_)", re.IGNORECASE)
# Hugging Face and W&B credentials, which may come from a file, and a password in a URL.
_SECRET_SHAPES = [r"hf_[A-Za-z0-9]{30,}", r"\bwandb_v1_\w{20,}", r"(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"]
_SHORTEST_SECRET = 12


def redact(value: Any) -> Any:
    """`value` with secrets replaced, in text at any depth of lists and dicts."""
    known = [
        re.escape(secret)
        for name, secret in os.environ.items()
        if _SECRET_NAME.search(name) and len(secret) >= _SHORTEST_SECRET and not secret.startswith("/")
    ]
    return _replace(re.compile("|".join(known + _SECRET_SHAPES)), value)


def redact_files(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            text = path.read_text(errors="surrogateescape")
            if (clean := redact(text)) != text:
                path.write_text(clean, errors="surrogateescape")


def _replace(secrets: re.Pattern[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace(secrets, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace(secrets, item) for item in value]
    return secrets.sub("REDACTED", value) if isinstance(value, str) else value
