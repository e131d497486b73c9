"""The command line of `parallelx diff`. It loads torch only once the request is known to be sound."""

import argparse
import contextlib
import gc
import logging
import os
import signal
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from parallelx.check.folder import KEPT_FOLDER, KEPT_INDEX, KEPT_TENSORS
from parallelx.config.schema import ModelConfig
from parallelx.errors import Unsupported, UserError, cause_of
from parallelx.jobs.reporting import commands
from parallelx.jobs.reporting.progress import ProgressDisplay
from parallelx.jobs.reporting.terminal import Screen, show_result
from parallelx.jobs.reporting.text import number_option
from parallelx.jobs.reporting.wandb_run import log_result
from parallelx.result import FILE_NAME, Result
from parallelx.utils import progress
from parallelx.utils.redaction import redact, remember_secrets

if TYPE_CHECKING:
    from parallelx.diff.findings import Differences

Kind = Literal["model", "record", "rollouts"]
_FORMS: dict[tuple[Kind, Kind], str] = {
    ("model", "model"): "two models",
    ("record", "record"): "two runs",
    ("model", "rollouts"): "rollouts",
}
# The forms that each option is for.
_OPTIONS = {
    **dict.fromkeys(("text", "data", "length"), ("two models",)),
    **dict.fromkeys(("base", "keys"), ("two models", "rollouts")),
    **dict.fromkeys(("temperature", "dtype"), ("rollouts",)),
}
_KEYS = _TRUST, _PICKLE = "model.trust_remote_code=true", "model.allow_pickle=true"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_intermixed_args(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return commands.exit_status(lambda: _diff(options))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="parallelx diff",
        usage="%(prog)s [options] A B",
        description="Say where two things that should be equal first differ: two models, two runs that "
        "`check --keep-record` has recorded, or a model and the log-probabilities that an inference engine has logged.",
        epilog=commands.EPILOG,
    )
    add, length = parser.add_argument, number_option(int, 2, "a whole number from 2")
    add("a", metavar="A", help="a model's folder or hub id (ID@REVISION), an adapter, or a check's --out folder")
    add("b", metavar="B", help="another of the same kind, or a .jsonl of prompt_ids, completion_ids and logprobs")
    add("keys", metavar="KEY=true", nargs="*", help=f"{' or '.join(_KEYS)}; either lets the files run code")
    add("--out", metavar="DIR", type=Path, help="the folder for result.json")
    inputs = parser.add_mutually_exclusive_group().add_argument
    inputs("--text", action="append", help="run two models on this text; it may be repeated")
    inputs("--data", metavar="FILE", help="run two models on the first rows of this file of texts or chats")
    add("--length", metavar="N", type=length, help="truncate each row to N tokens (default: 256)")
    add("--base", metavar="MODEL", help="an adapter's base model, in place of the one that its config names")
    temperature = number_option(float, 1e-3, "a number above 0")
    add("--temperature", metavar="T", type=temperature, help="the temperature of the logged logprobs (default: 1)")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="the inference engine's dtype (default: any)")
    commands.add_wandb_options(parser, "diff")
    return parser


def _diff(options: argparse.Namespace) -> int:
    form, out = _form_of(options), commands.out_folder(options)
    wandb = commands.wandb_settings(options, out, "diff")
    commands.refuse_other_result(out, "diff")
    remember_secrets([options.a, options.b])
    out.mkdir(parents=True, exist_ok=True)
    (out / FILE_NAME).unlink(missing_ok=True)
    result = Result("pass", config=_described(options, form))
    with ProgressDisplay() as display, tempfile.TemporaryDirectory(prefix="parallelx-") as scratch:
        progress.set_listener(display.update)
        _compare(options, form, Path(scratch), result)
    result = redact(result)
    result.save(out)
    show_result(result)
    Screen().show(log_result(result, out, wandb))
    return int(result.verdict != "pass")


def _form_of(options: argparse.Namespace) -> str:
    kinds = _kind_of(options.a), _kind_of(options.b)
    if (form := _FORMS.get(kinds)) is None:
        nouns = [{"model": "a model", "record": "a check's record"}.get(each, "a file of rollouts") for each in kinds]
        raise UserError(
            f"{options.a} is taken for {nouns[0]}, and {options.b} for {nouns[1]}. Give two models, two records, or "
            "a model and then its rollouts."
        )
    if unknown := [key for key in options.keys if key not in _KEYS]:
        raise UserError(f"{unknown[0]} is one argument too many. Beside A and B, diff takes {' and '.join(_KEYS)}.")
    for name, forms in _OPTIONS.items():
        if (given := getattr(options, name)) and form not in forms:
            shown = given[0] if name == "keys" else f"--{name}"
            raise UserError(f"{shown} is for {' and '.join(forms)}, and these are {form}. Drop it.")
    if not all(map(str.strip, options.text or [])):
        raise UserError("A --text is empty. Give it some words, or drop it.")
    return form


def _kind_of(name: str) -> Kind:
    path = Path(os.path.expanduser(name))
    if _record_at(name):
        return "record"
    if path.is_file() and {".jsonl", ".ndjson", ".json"}.intersection(map(str.lower, path.suffixes)):
        return "rollouts"
    if path.is_file():
        raise UserError(f"{name} is a file, but not a .jsonl of rollouts. For a model or a record, give its folder.")
    if not path.exists() and path.suffix.lower() in (".jsonl", ".json"):
        raise UserError(f"There is no file {name}.")
    if commands.task_of_result(path) == "check":
        raise UserError(f"{name} has a check's result, but no record. Check again with --keep-record.")
    return "model"


def _record_at(name: str) -> Path | None:
    """The folder of the kept record that the name stands for."""
    path = Path(os.path.expanduser(name))
    folders = [path.parent] if path.name == KEPT_INDEX else [path, path / KEPT_FOLDER]
    return next((each for each in folders if (each / KEPT_INDEX).is_file() or (each / KEPT_TENSORS).is_file()), None)


def _described(options: argparse.Namespace, form: str) -> dict[str, Any]:
    names = [Path(os.path.abspath(each)).name for each in (options.a, options.b)]
    names = [options.a, options.b] if names[0] == names[1] else names
    task = {"name": "diff", "form": form, "a": options.a, "b": options.b}
    task |= {
        name: getattr(options, name) for name in ("base", "length", "temperature", "dtype") if getattr(options, name)
    }
    # Where there is data, its text is kept from W&B.
    data = options.data or ("--text" if options.text else None) if form == "two models" else options.b
    return {"model": {"name": " vs ".join(names)}, "task": task, "data": {"path": data}}


def _compare(options: argparse.Namespace, form: str, scratch: Path, result: Result) -> None:
    """Give `result` its verdict. A difference stands, even if the comparison cannot go on."""
    with _importing():
        from parallelx.diff.findings import Differences
        from parallelx.diff.runs.compare import compare_runs
        from parallelx.utils import gpu
        from parallelx.utils.environment import describe_environment
        from parallelx.utils.vector_math import settle_kernels

    settle_kernels()
    found, result.environment = Differences(), describe_environment(gpu.gpu_type() or "cpu")
    try:
        if form == "two runs":
            compare_runs([_record_at(each) or Path() for each in (options.a, options.b)], found)
        else:
            _compare_model(options, form, scratch, found)
    except UserError:
        raise
    except Unsupported as error:
        found.undecided = error
    except Exception as error:
        result.verdict, result.reason = "error", f"The comparison failed ({cause_of(error)})."
        result.traceback = traceback.format_exc()
    found.conclude(result)


def _compare_model(options: argparse.Namespace, form: str, scratch: Path, found: "Differences") -> None:
    with _importing():
        import transformers

        from parallelx.diff.model import NamedModel
        from parallelx.diff.models.compare import compare_models
        from parallelx.diff.models.inputs import Text
        from parallelx.diff.rollouts.compare import compare_rollouts

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # peft imports it for any adapter, and on some CPUs it then warns of a kernel that nothing here uses.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    settings = ModelConfig(trust_remote_code=_TRUST in options.keys, allow_pickle=_PICKLE in options.keys)
    names = {"A": options.a} | ({"B": options.b} if form == "two models" else {})
    models = [NamedModel.open(label, name, settings, options.base, scratch / label) for label, name in names.items()]
    if options.base and not any(each.has_adapter for each in models):
        raise UserError("--base is for an adapter, and none was given. Drop it.")
    if form == "two models":
        text = Text(options.text or [], options.data, options.length or Text.length)
        compare_models(models[0], models[1], text, found)
    else:
        path = Path(os.path.expanduser(options.b))
        compare_rollouts(models[0], path, options.temperature or 1.0, options.dtype, found)


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Keep the garbage collector from walking the libraries' objects again and again, which takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
