"""What a job shows on stderr while it works."""

import collections
import datetime
import math
import time
from typing import Self

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from parallelx.jobs.reporting import text
from parallelx.jobs.reporting.terminal import PIPE_WIDTH, Screen
from parallelx.result import Stepped, Verification, worst_of

_SECONDS_BETWEEN_LINES = 10.0
# The speed and the time left are those of this many recent steps.
_RECENT_STEPS = 50


class ProgressDisplay:
    """On a terminal, one line with a spinner, and a bar during fine-tuning. Elsewhere, plain lines."""

    def __init__(self, *, shows_stages: bool = True) -> None:
        self._screen = Screen(stderr=True)
        self._shows_stages = shows_stages
        self._spinner = Spinner("dots" if self._screen.encoding.startswith("utf") else "line")
        self._live: Live | None = None
        self._shown: set[str] = set()
        self._recent: collections.deque[Stepped] = collections.deque(maxlen=_RECENT_STEPS)
        self._last: Stepped | None = None
        self._printed_at = -math.inf

    def __enter__(self) -> Self:
        if self._screen.is_interactive:
            # Redrawing takes time from the cores that are being measured, so it is rare.
            self._live = Live(
                self._spinner, console=self._screen, transient=True, refresh_per_second=4, redirect_stdout=False
            )
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def update(self, update: object) -> None:
        if isinstance(update, Stepped):
            self._show_step(update)
        elif isinstance(update, str) and self._live:
            self._spinner.update(text=self._with_bar(update))
        elif isinstance(update, str) and self._shows_stages and update not in self._shown:
            self._shown.add(update)
            self._screen.show(text.one_line(update, PIPE_WIDTH))

    def _show_step(self, update: Stepped) -> None:
        step, now = update.step, time.monotonic()
        self._last = update if step.step else None
        if update.seconds:
            self._recent.append(update)
        events = [_verified(update.verification)] if update.verification else []
        if step.eval_loss is not None:
            events.append(f"evaluation loss {step.eval_loss:.4f}")
        if self._live:
            self._spinner.update(text=self._with_bar(""))
            for event in events:
                self._live.console.print(f"step {step.step}: {event}")
        elif events or step.step in (1, update.total_steps) or now - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._printed_at = now
            self._screen.show("  ".join([*self._facts(update), *events]))

    def _with_bar(self, stage: str) -> RenderableType:
        if self._last is None:
            return Text(text.one_line(stage, max(self._screen.width - 3, 10)))
        line = Table.grid(padding=(0, 1))
        facts = Text("  ".join([*self._facts(self._last), text.one_line(stage)]), no_wrap=True, overflow="ellipsis")
        line.add_row(ProgressBar(self._last.total_steps, self._last.step.step, width=20), facts)
        return line

    def _facts(self, update: Stepped) -> list[str]:
        step, recent = update.step, self._recent
        facts = [f"step {step.step}/{update.total_steps}"]
        if step.loss is not None:
            facts.append(f"loss {step.loss:.4f}")
        if seconds := sum(each.seconds for each in recent):
            tokens, rows = sum(each.tokens for each in recent), sum(each.rows for each in recent)
            left = datetime.timedelta(seconds=round(seconds / len(recent) * (update.total_steps - step.step)))
            facts += [f"{text.number((tokens or rows) / seconds)} {'tokens' if tokens else 'rows'}/s", f"{left} left"]
        return facts


def _verified(verification: Verification) -> str:
    if not verification.passed:
        return "the verification failed"
    if not verification.decided:
        return "the verification was inconclusive"
    # The `sharding` check is always at its limit.
    worst = worst_of([check for check in verification.checks if check.limit and check.name != "sharding"])
    return f"verified ({worst.name} {text.scientific(worst.error)}, tolerance {text.scientific(worst.limit)})"
