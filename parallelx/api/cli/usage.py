"""`--help` and tab completion, both from the schema and the presets."""

import os
import textwrap

from parallelx.config.keys import Key, all_keys
from parallelx.config.presets import groups

_INTRODUCTION = """\
parallelx splits a Hugging Face model across devices, proves that the result equals one device's or names the layer
where it does not, measures it, and logs both to Weights & Biases.

Usage:
  parallelx [-m] [GROUP=PRESET ...] [KEY=VALUE ...]    run a job, or with -m every combination
  parallelx preview [GROUP=PRESET ...] [KEY=VALUE ...] show a job's rows and target tokens, and count its data
  parallelx check -- COMMAND ...                       compare your own training script with one device
  parallelx diff A B                                   where two models, runs or log-probabilities first differ
  parallelx report DIR ...                             compare results

Examples:
  parallelx model=gpt2 parallel=tp2
  parallelx model=./my-checkpoint parallel=fsdp2_tp2 task=train profile=true
  parallelx preview model=smollm2 data=chat data.path=chat.jsonl
  parallelx model=smollm2 task=finetune data=chat data.path=chat.jsonl adapter=lora parallel=fsdp2
  parallelx model=llama-70b parallel=fsdp64 task=train dtype=bfloat16 hardware=h100 dry_run=true
  parallelx -m model=gpt2,bert parallel=single,tp2,pp2 task=forward,train
  parallelx check -- torchrun --nproc-per-node=2 train.py

Options:
  -m, --multirun      run every combination of the comma-separated values, and write a report
  --config-dir DIR    add your own presets
  --cfg job           print the composed config and stop
  -sc install=bash    tab completion: eval "$(parallelx -sc install=bash)"
  --version           print the version
  --hydra-help        Hydra's other options

It exits with 0 if the job passed, 1 if it did not, and 2 if the config was refused."""
_ALSO = {"model": ", or any hub id or folder", "parallel": ", or any layout, such as fsdp4_tp2 or dp4_zero1"}
_FLAGS = ["--multirun", "--config-dir", "--cfg", "--help", "--hydra-help", "--version"]
# bash takes = for the end of a word, and so replaces only what follows it.
_BASH = """\
_parallelx() {
    local line=${COMP_LINE:0:COMP_POINT}
    COMPREPLY=($(COMP_LINE=$line parallelx -sc query=bash))
    [[ ${line##* } == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${COMPREPLY[0]} == *[=.] ]] && compopt -o nospace 2>/dev/null
    return 0
}
complete -o default -F _parallelx parallelx"""
_WIDTH, _COLUMN = 120, 40


def main(arguments: list[str]) -> int:
    if "query=bash" in arguments:
        print(*completions(os.environ.get("COMP_LINE", "")))
    else:
        print(_BASH if "install=bash" in arguments else help_text())
    return 0


def help_text() -> str:
    lines = [_INTRODUCTION, "", "Groups and their presets:"]
    for group, presets in groups().items():
        lines.append(_entry(group, ", ".join(presets) + _ALSO.get(group, ""), column=16))
    keys = [key for key in all_keys() if key.name.count(".") < 2]
    lines += ["", "Keys, with their defaults:"]
    lines += [_key_entry(key) for key in keys if "." not in key.name and not key.is_section]
    for key in keys:
        if "." in key.name:
            lines.append(_key_entry(key))
        elif key.is_section:
            lines += ["", textwrap.fill(f"{key.name}: {key.meaning}", _WIDTH)]
    return "\n".join(lines)


def completions(line: str) -> list[str]:
    """What the last word of a command line could become. With none, the shell offers file names."""
    _, *before, word = line.split(" ") if " " in line else [line, ""]
    if before[:1] in (["check"], ["diff"], ["report"]):
        return []
    values = {key.name: key.choices for key in all_keys() if not key.is_section} | groups()
    name, equals, typed = word.partition("=")
    if equals:
        earlier = typed[: typed.rfind(",") + 1]
        options = [f"{name}={earlier}{value}" for value in values.get(name, [])]
    else:
        # A section stands for its keys until its name has been typed.
        options = [f"{key}=" if key.count(".") <= word.count(".") else key.partition(".")[0] + "." for key in values]
        if word.startswith("-"):
            options += _FLAGS
        if not before:
            options += ["check", "diff", "preview", "report"]
    return sorted({option for option in options if option.startswith(word)})


def _key_entry(key: Key) -> str:
    default = str(key.default).lower() if isinstance(key.default, bool) else key.default
    if default is None or key.is_section or isinstance(default, list | dict):
        default = ""
    choices = f" One of: {', '.join(key.choices)}." if key.choices and key.annotation is not bool else ""
    return _entry(key.name if key.attribute == "target" else f"{key.name}={default}", key.meaning + choices)


def _entry(name: str, meaning: str, column: int = _COLUMN) -> str:
    return textwrap.fill(meaning, _WIDTH, initial_indent=f"  {name} ".ljust(column), subsequent_indent=" " * column)
