"""`parallelx preview OVERRIDES...`: a job's first rows as the model will get them, and counts for its data."""

import argparse
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.text import Text

from parallelx.config.compose import compose
from parallelx.config.schema import Config
from parallelx.data.batch import IGNORED_LABEL, Batch, ModelInputs
from parallelx.data.encoding import Encoder
from parallelx.data.inputs import Inputs
from parallelx.data.position import DataPosition
from parallelx.data.stream import BatchStream
from parallelx.errors import ConfigError, Unsupported, UserError
from parallelx.jobs.components import task_of
from parallelx.jobs.job import Job
from parallelx.jobs.reporting.terminal import Screen, show_problems
from parallelx.jobs.reporting.text import count, number_option, one_line, printable
from parallelx.jobs.resolve import resolve_job, spec_of

OK, DATA_REFUSED, CONFIG_REFUSED = 0, 1, 2
_positive = number_option(int, 1, "a count: write a whole number from 1")
_OPENS, _CLOSES = "«", "»"
_LEGEND = f"Target tokens are between {_OPENS} and {_CLOSES}. Padding is not shown."
# What a row's other entries already say.
_NOT_SHOWN = ("attention_mask", "position_ids", "token_type_ids")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="parallelx preview",
        description="Show a job's first rows as the model will get them, with the target tokens marked, and count its "
        "data. No weights are loaded and nothing is written.",
        epilog="Exits 1 if the job would refuse its data or its model, and 2 if it would refuse its config.",
    )
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="the job's overrides")
    parser.add_argument("--rows", metavar="N", type=_positive, default=4, help="rows to show (default: %(default)s)")
    parser.add_argument(
        "--count", metavar="N", type=_positive, default=100_000, help="most rows to count (default: %(default)s)"
    )
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="add your own presets")
    options = parser.parse_intermixed_args(arguments)
    # A task or a patch is found in the working folder, as for a job.
    sys.path.append(os.getcwd())
    try:
        _preview(_config(options.overrides, options.config_dir), options.rows, options.count)
    except ConfigError as error:
        show_problems(error.problems)
        return CONFIG_REFUSED
    except (UserError, Unsupported) as error:
        Screen(stderr=True).show(printable(error))
        return DATA_REFUSED
    return OK


def _config(overrides: list[str], config_dir: str | None) -> Config:
    """The job's config. One that names data and no task is shown as a fine-tuning run."""
    has_task = any(text.lstrip("+").startswith(("task=", "experiment=")) for text in overrides)
    if not has_task and any(text.lstrip("+").startswith("data.path=") for text in overrides):
        overrides = ["task=finetune", *overrides]
    return compose(overrides, config_dir=config_dir)[0]


def _preview(config: Config, rows: int, most_rows: int) -> None:
    screen, notes = Screen(), list[str]()
    # A dry run needs no weights. One step will do, as the rows are counted below.
    task = config.task.model_copy(update={"steps": config.task.steps or 1})
    job, meta_model = resolve_job(config.model_copy(update={"dry_run": True, "task": task}), Path(), Path(), notes)
    if not job.model.pretrained and (wanted := spec_of(config)).pretrained and not config.model.random_if_unavailable:
        # A dry run does without a model that cannot be fetched. The job would not, and this raises as it would.
        wanted.folder()
    config = job.config
    inputs = Inputs(job.model, meta_model, config.data, config.task.prompts, legible=True)
    view = _View(job, inputs)
    title = f"{type(meta_model).__name__}, task={config.task.name}, data={config.data.name}"
    screen.show(Text(one_line(title), "bold"))
    screen.show(_LEGEND)
    if job.workload.batches and config.data.name != "synthetic":
        batch_size, length = task_of(config).shape(inputs)
        stream = inputs.stream(batch_size, length, labels=job.trains)
        drawing = stream.once()
        shown = (view.row(drawn.batch, at, origins) for drawn in drawing for at, origins in enumerate(drawn.origins))
        _show_rows(screen, shown, rows)
        _show_counts(screen, "Training data" if job.trains else "Data", stream, most_rows, has_targets=job.trains)
        if config.task.traits.streams_data and config.data.has_evaluation:
            stream = inputs.stream(-(-batch_size // config.task.accumulate), length, evaluation=True)
            _show_counts(screen, "Evaluation data", stream, min(most_rows, config.data.eval_rows or most_rows))
    else:
        workload = task_of(config).workload(inputs)
        batches = workload.batches or [workload.example]
        _show_rows(screen, (view.row(batch, at, []) for batch in batches for at in range(Batch(batch).rows)), rows)
    for note in notes + inputs.notes():
        screen.show(Text(f"Note: {one_line(note)}", "dim"))


def _show_rows(screen: Screen, rows: Iterator[tuple[str, list[Text]]], most: int) -> None:
    for number, (title, lines) in enumerate(itertools.islice(rows, most), 1):
        screen.show()
        screen.show(Text(f"Row {number}: {title}", "bold"))
        for line in lines:
            screen.show(Text.assemble("  ", line))
    screen.show()


def _show_counts(screen: Screen, title: str, stream: BatchStream, most_rows: int, *, has_targets: bool = True) -> None:
    batches, tokens, targets, drawing = 0, 0, 0, stream.once(most_rows)
    try:
        while True:
            drawn = next(drawing)
            batches, tokens = batches + 1, tokens + drawn.tokens
            targets += Batch(drawn.batch).count("labels") if has_targets else 0
    except StopIteration as stop:
        end: DataPosition = stop.value
    counts = {
        "rows": end.rows_read,
        "batches": batches,
        "tokens": tokens,
        "targets": targets,
        "rows truncated": end.rows_cut,
        "rows that lost targets": end.rows_with_cut_targets,
        "rows split": end.rows_split,
        "rows skipped": end.rows_without_targets,
        "rows with <unk> targets": end.rows_with_unknown_targets,
    }
    extent = f", its first {most_rows:,} rows only" if end.rows_read == most_rows else ""
    screen.show(Text(f"{title} at task.seq_len={stream.encoder.length}{extent}", "bold"))
    for name, number in counts.items():
        screen.show(f"  {name:<24}{number:>12,}")


class _View:
    """Writes a batch's rows as text."""

    def __init__(self, job: Job, inputs: Inputs) -> None:
        self._config, self._is_packed = job.model.config, job.config.data.pack
        self._is_encoder_decoder = inputs.is_encoder_decoder
        self._writes = job.model.model_class.can_generate() or job.config.data.name != "synthetic"
        has_text = job.config.data.name != "synthetic" or inputs.has_tokenizer
        self._decode = Encoder(job.model, job.config.data, 1, learns=False).decode if has_text else _as_numbers
        self._trains = job.trains

    def row(self, batch: ModelInputs, at: int, origins: list[str]) -> tuple[str, list[Text]]:
        """The row's title, and its lines."""
        row = {name: value[0] for name, value in Batch(batch, self._config).take(at, at + 1).items()}
        labels = row.pop("labels", None)
        labels = labels if self._trains else None
        lines, sizes = [], []
        if "input_ids" in row:
            ids = row.pop("input_ids")
            is_aligned = labels is not None and labels.ndim and not self._is_encoder_decoder
            aligned = labels if labels is not None and is_aligned else torch.full_like(ids, IGNORED_LABEL)
            documents = self._documents(row, len(ids), len(origins))
            lines += [self._marked(ids[places].tolist(), aligned[places].tolist()) for places in documents]
            sizes.append(count(sum(map(len, documents)), "token"))
        for name, value in row.items():
            if name not in _NOT_SHOWN:
                lines.append(Text(f"{name}: {' x '.join(map(str, value.shape)) or value.item()}"))
        if labels is not None:
            sizes.append(count(int((labels != IGNORED_LABEL).sum()) if labels.ndim else 1, "target"))
            if not labels.ndim:
                lines.append(Text.assemble("label: ", _target(self._class(labels.item()))))
            elif self._is_encoder_decoder:
                lines.append(Text.assemble("writes: ", _target(self._decode(labels[labels != IGNORED_LABEL].tolist()))))
        title = ", ".join(sizes)
        if origins:
            title += f" ({'; '.join(origins)})"
        return one_line(title.strip()), lines

    def _documents(self, row: dict[str, torch.Tensor], length: int, documents: int) -> list[torch.Tensor]:
        """The places of each document's tokens. The padding of a packed row is one more document."""
        places = torch.arange(length)
        if self._is_packed:
            return list(places.tensor_split(places[row["position_ids"] == 0][1:].tolist())[:documents])
        return [places[row["attention_mask"].bool()] if "attention_mask" in row else places]

    def _marked(self, ids: list[int], labels: list[int]) -> Text:
        """The text with its targets marked. One that differs from its input, as under a mask, follows an arrow."""
        line, stop, written = Text(), 0, ""
        kinds = [
            (label != IGNORED_LABEL, label not in (token, IGNORED_LABEL))
            for token, label in zip(ids, labels, strict=True)
        ]
        for (is_target, differs), run in itertools.groupby(kinds):
            start, stop = stop, stop + len(list(run))
            # Decoded alone, a part would lose the space before it.
            so_far = self._decode(ids[:stop])
            # Half of a character's bytes decode to U+FFFD. The character goes with the part that completes it.
            so_far = so_far.rstrip("\ufffd") if stop < len(ids) else so_far
            text, written = so_far[len(written) :], so_far
            if differs:
                text += f"→{(self._decode if self._writes else _as_numbers)(labels[start:stop])}"
            line.append(_target(text) if is_target else _escaped(text))
        return line

    def _class(self, label: Any) -> str:
        return f"{self._config.id2label[label]} (id {label})" if isinstance(label, int) else f"{label:g}"


def _as_numbers(ids: list[int]) -> str:
    return "".join(f" {token}" for token in ids)


def _target(text: str) -> Text:
    return Text(f"{_OPENS}{_escaped(text)}{_CLOSES}", "green")


def _escaped(text: str) -> str:
    """The text on one line, where it can neither drive the terminal nor pass for one of the preview's marks."""
    return one_line(text).replace(_OPENS, f"\\{_OPENS}").replace(_CLOSES, f"\\{_CLOSES}")
