"""A job's result on the screen."""

import collections
import os
from pathlib import Path

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from parallelx.jobs.reporting import labels, text
from parallelx.jobs.reporting.overrides import described, swept_keys
from parallelx.jobs.reporting.tables import candidate_rows, memory_rows, predicted_run, predicted_speed, profile_rows
from parallelx.jobs.reporting.text import one_line
from parallelx.result import FILE_NAME, TIMELINE_NAME, Check, Result
from parallelx.utils.redaction import redact

VERDICT_STYLES = {
    "pass": "bold green",
    "partial": "bold yellow",
    "fail": "bold red",
    "error": "bold magenta",
    "unsupported": "bold yellow",
    "unverified": "bold cyan",
}
_FILES = (
    *(FILE_NAME, TIMELINE_NAME, "plan.yaml", "tensors.safetensors"),
    *("model/", "adapter/", "checkpoints/", "record/", "logs/"),
)
MAX_TEXT_ROWS = 4
_PROMPT_END = 100
MAX_RANKS = 8
MAX_LOSSES = 8
# Wide enough that a log file or a pipe gets each fact on one line.
PIPE_WIDTH = 200


class Screen(Console):
    """A console that reads no markup, shows no secret, and spells out what the stream's encoding cannot hold."""

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)
        if not self.is_terminal:
            self.width = PIPE_WIDTH

    def show(self, item: RenderableType = "") -> None:
        """Print `item`. Text is left for the terminal to wrap, so that paths and commands can be copied."""
        with self.capture() as capture:
            self.print(item, soft_wrap=isinstance(item, str | Text))
        lines = "".join(line.rstrip() + "\n" for line in redact(capture.get()).splitlines())
        try:
            self.file.write(lines.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self.file.flush()
        except BrokenPipeError:
            # A reader such as `head` has left. The job continues, and later output goes nowhere.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.file.fileno())


def show_result(result: Result) -> None:
    screen = Screen()
    screen.show(Text.assemble(verdict_label(result), "  ", (labels.JobLabels.of(result).name, "bold")))
    if result.reason:
        screen.show(text.printable(result.reason))
    if result.checks:
        screen.show()
        screen.show(_checks(result.checks))
    _show_tables(screen, result)
    screen.show()
    sections = {
        "Plan": [one_line(line) for line in labels.listed_output(result, "plan")],
        "Note": [one_line(note) for note in result.notes],
        "Output": _generated(result),
        "Sample": _samples(result),
        "Loss": _losses(result),
        "Device": _devices(result),
        "Speed": _speed(result),
        "Run": predicted_run(result),
        "Profile": [one_line(result.profile.largest_loss)] if result.profile else [],
        "Memory": _memory(result),
        "Use": [one_line(line) for line in labels.listed_output(result, "overrides")],
        "Files": _files(result),
    }
    for title, lines in sections.items():
        for index, line in enumerate(lines):
            screen.show(Text.assemble((f"{'' if index else title:<8}", "bold"), line))


def show_line(result: Result) -> None:
    facts = []
    if result.succeeded:
        if (loss := labels.metric(result, "eval_loss")) is not None:
            facts.append(f"evaluation loss {loss:.4f}")
        if rate := labels.throughput(result):
            facts.append(text.rate(rate))
        if (gain := labels.speedup(result)) is not None:
            facts.append(f"speed-up {text.ratio(gain)}")
        if memory := labels.peak_memory(result):
            facts.append(f"peak {text.size(memory)}")
        if rate and result.metrics.get("timing_valid") is False:
            facts.append("timing not valid")
    elif result.reason:
        facts.append(one_line(result.reason, 300))
    line = Text.assemble(verdict_label(result))
    line.align("left", len("UNSUPPORTED "))
    # The job's name already has its groups.
    swept = [key for key in swept_keys([result]) if key not in ("model", "task", "parallel", "backend", "compile")]
    name = f"{labels.JobLabels.of(result).name} {described(result, swept)}".strip()
    Screen().show(Text.assemble(line, name, "  ", (", ".join(facts), "dim")))


def show_problems(problems: list[str]) -> None:
    screen = Screen(stderr=True)
    screen.show(Text(f"The config has {text.count(len(problems), 'problem')}:", "bold red"))
    for problem in problems:
        screen.show("  - " + text.printable(problem).replace("\n", "\n    "))


def verdict_label(result: Result) -> Text:
    return Text(result.verdict.upper(), VERDICT_STYLES[result.verdict])


def plain_table(*headers: str, numeric: tuple[str, ...] = ()) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in headers:
        table.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    return table


def short_path(path: Path) -> str:
    """Relative to the working folder where it lies inside it."""
    whole, here = path.absolute(), Path.cwd()
    return one_line(whole.relative_to(here) if whole.is_relative_to(here) else whole)


def _show_tables(screen: Screen, result: Result) -> None:
    def show(header: list[str], *rows: list[str]) -> None:
        table = plain_table(*header, numeric=tuple(name for name in header[1:] if name != "status"))
        for row in rows:
            table.add_row(*row)
        screen.show()
        screen.show(table)

    if result.candidates:
        header, *rows = candidate_rows(result)
        show(header, *rows)
        if len(rows) < len(result.candidates):
            screen.show(f"These are the best of each kind. All {len(result.candidates)} layouts are in {FILE_NAME}.")
    if result.prediction and result.config.get("dry_run"):
        show(*memory_rows(result.prediction))
    if result.profile:
        show(*profile_rows(result.profile))


def _checks(checks: list[Check]) -> Table:
    table = plain_table("", "check", "error", "tolerance", "", numeric=("error", "tolerance"))
    for check in checks:
        remarks = [f"at {check.where}" if check.where else None, check.detail]
        table.add_row(
            Text("ok" if check.decided else "?", "green") if check.passed else Text("FAIL", "bold red"),
            one_line(check.name),
            *labels.error_and_limit(check),
            Text(one_line(": ".join(filter(None, remarks)), 400), "dim" if check.passed else ""),
        )
    return table


def _generated(result: Result) -> list[str]:
    prompts, rows = labels.listed_output(result, "prompts"), labels.listed_output(result, "text")
    if rows and len(prompts) == len(rows):
        rows = [
            row if str(row).startswith(str(prompt)) else f"{one_line(prompt, 100)} ->{row}"
            for prompt, row in zip(prompts, rows, strict=True)
        ]
    rows = rows or [f"tokens {row}" for row in labels.listed_output(result, "token_ids")]
    lines = [one_line(row, 400) for row in rows[:MAX_TEXT_ROWS]]
    if len(rows) > MAX_TEXT_ROWS:
        lines.append(f"and {len(rows) - MAX_TEXT_ROWS} more in {FILE_NAME}")
    return lines


def _samples(result: Result) -> list[str]:
    lines = []
    for prompt, before, after in labels.samples(result)[:MAX_TEXT_ROWS]:
        # A chat's question is at its end.
        shown = prompt if len(prompt) <= _PROMPT_END else f"...{prompt[-_PROMPT_END:]}"
        lines += [one_line(shown), f"  before: {one_line(before, 400)}", f"  after:  {one_line(after, 400)}"]
    return lines


def _losses(result: Result) -> list[str]:
    def curve(values: list[float | None]) -> str:
        shown = ["nan" if labels.finite(value) is None else f"{value:.4f}" for value in values]
        if len(shown) > MAX_LOSSES:
            shown[MAX_LOSSES // 2 : -MAX_LOSSES // 2] = ["..."]
        return " ".join(shown)

    # A check knows no loss that the script computes by itself.
    steps = [step for step in result.steps if step.loss is not None or labels.JobLabels.of(result).task != "check"]
    actual = labels.listed_output(result, "losses") or [step.loss for step in steps]
    reference = [step.reference_loss for step in steps]
    lines = [curve(actual)] if actual else []
    if any(loss is not None for loss in reference):
        lines.append(f"{curve(reference)} (reference)")
    if evaluated := labels.listed_output(result, "eval_losses"):
        lines.append(f"{curve(evaluated)} (evaluation)")
    if (best := labels.metric(result, "best_step")) and best != labels.metric(result, "steps"):
        lines.append(f"lowest after step {best:.0f}: {labels.metric(result, 'best_eval_loss'):.4f}")
    for prefix, rows in (("", "the last step's"), ("eval_", "the evaluation")):
        margin, accuracy = (labels.metric(result, f"{prefix}reward_{name}") for name in ("margin", "accuracy"))
        if margin is not None and accuracy is not None:
            lines.append(f"reward margin {margin:.4f} and accuracy {accuracy:.0%} on {rows} pairs")
    return lines


def _devices(result: Result) -> list[str]:
    """A line for each kind of device. A job that ended before its ranks did has only the machine's."""
    if not result.ranks:
        found = [] if result.config.get("dry_run") else result.environment.get("devices", [])
        return [one_line(name) for name in dict.fromkeys(found)]
    kinds = collections.Counter((usage.device.partition(":")[0], usage.device_name) for usage in result.ranks)
    transport = next((f", over {usage.transport}" for usage in result.ranks if usage.transport), "")
    lines = [
        f"{text.count(ranks, 'rank')} on {kind}{f' ({name})' if name else ''}{transport}"
        for (kind, name), ranks in kinds.items()
    ]
    if transport and "nccl" not in transport and any(kind != "cpu" for kind, _ in kinds):
        lines.append("NCCL needs a GPU for each rank. These ranks share one, so their traffic goes through the host.")
    return list(map(one_line, lines))


def _speed(result: Result) -> list[str]:
    overall, parts, compiler = [], [], []
    if rate := labels.throughput(result):
        overall.append(text.rate(rate))
    if (step := labels.metric(result, "step_seconds")) is not None:
        spread = labels.metric(result, "step_seconds_spread")
        overall.append(f"{text.seconds(step)} a step" + (f" (spread {text.seconds(spread)})" if spread else ""))
    if (gain := labels.speedup(result)) is not None:
        overall.append(f"speed-up {text.ratio(gain)} over one device")
    if (first := labels.metric(result, "time_to_first_token_seconds")) is not None:
        parts.append(f"first token in {text.seconds(first)}")
    if share := labels.metric(result, "collective_share"):
        parts.append(f"{share:.0%} of the time in collectives")
    if utilisation := labels.metric(result, "mfu"):
        parts.append(f"{utilisation:.1%} of peak FLOP/s")
    if (compiling := labels.metric(result, "compile_seconds")) is not None:
        compiler.append(f"compiled in {text.seconds(compiling)}")
    for name, noun in (("graph_breaks", "graph break"), ("recompiles", "recompile")):
        if (times := labels.metric(result, name)) is not None:
            compiler.append(text.count(int(times), noun))
    if (gain := labels.speedup(result, "compile_speedup")) is not None:
        compiler.append(f"speed-up {text.ratio(gain)} over eager")
    lines = [", ".join(facts) for facts in (overall, parts, compiler) if facts]
    if overall and result.metrics.get("timing_valid") is False:
        lines.append("This timing is not valid for comparisons.")
    if predicted := predicted_speed(result):
        lines.append(predicted)
    return lines


def _memory(result: Result) -> list[str]:
    whole = labels.metric(result, "model_parameter_bytes")
    largest = sorted(result.ranks, key=lambda usage: -usage.peak_memory_bytes)[:MAX_RANKS]
    lines = []
    for usage in sorted(largest, key=lambda usage: usage.rank):
        line = f"rank {usage.rank} ({one_line(usage.device)}): peak {text.size(usage.peak_memory_bytes)}"
        line += f", parameters {text.size(usage.parameter_bytes)}"
        if whole:
            line += f" ({usage.parameter_bytes / whole:.0%} of the model)"
        if usage.optimizer_bytes:
            line += f", optimizer {text.size(usage.optimizer_bytes)}"
        lines.append(line)
    if len(result.ranks) > MAX_RANKS:
        lines.append(f"and {text.count(len(result.ranks) - MAX_RANKS, 'rank')} with no higher peak")
    if lines and (predicted := labels.metric(result, "predicted_peak_memory_bytes")):
        lines.append(f"predicted peak {text.size(predicted)}{', without verification' if result.verifications else ''}")
    if lines and (reference := labels.metric(result, "reference_peak_memory_bytes")):
        lines.append(f"unsplit model: peak {text.size(reference)}")
    return lines


def _files(result: Result) -> list[str]:
    if result.folder is None:
        return []
    present = ", ".join(name for name in _FILES if (result.folder / name).exists())
    lines = [short_path(result.folder) + (f" ({present})" if present else "")]
    if result.traceback:
        lines.append(f'The traceback is under "traceback" in {FILE_NAME}.')
    return lines
