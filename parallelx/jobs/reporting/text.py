"""Turns numbers and untrusted text into short strings that are safe to show, and reads numbers from options."""

import argparse
import contextlib
import re
import sys
from collections.abc import Callable
from typing import Any

# Control characters drive terminals, direction marks reorder what follows, and surrogates cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
MISSING = "-"


def one_line(value: object, limit: int | None = None) -> str:
    """`value` with line breaks and other control characters spelled out, cut to `limit` characters."""
    text = _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], str(value))
    return text if limit is None or len(text) <= limit else text[: limit - 3] + "..."


def printable(value: object) -> str:
    """Like `one_line`, but keeps line breaks."""
    return "\n".join(one_line(line) for line in str(value).split("\n"))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def rate(throughput: tuple[float, str] | None) -> str:
    return f"{number(throughput[0])} {throughput[1]}" if throughput else MISSING


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}x"


def seconds(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{number(value)} s" if value >= 0.9995 else f"{number(value * 1000)} ms"


def size(byte_count: float | None) -> str:
    if byte_count is None:
        return MISSING
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if byte_count >= 1024**power:
            return f"{number(byte_count / 1024**power)} {unit}"
    return f"{byte_count:.0f} B"


def scientific(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:.0f}" if abs(value) < 1000 and value == int(value) else f"{value:.1e}"


def number_option(kind: Callable[[str], Any], least: float, what: str) -> Callable[[str], Any]:
    """An argparse `type` for a finite number from `least` on."""

    def parse(argument: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(argument) <= sys.maxsize:
                return kind(argument)
        raise argparse.ArgumentTypeError(f"{argument!r} is not {what}")

    return parse
