"""`parallelx diff` on planted pairs, on real libraries and engines, and what it costs. It needs ctranslate2."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy
import torch
from grid import table, write_parts
from real_bugs import SCRIPTS, environment
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from parallelx.result import Result
from tests.planted.pairs import diff, models, rollouts, runs
from tests.planted.scripts import check

GPT2, SMOLLM2, ROUNDS = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", 3
PROMPTS = [
    *("The ferry left the harbour at", "def mean(values):", "In 1905, a clerk in Bern", "To bake bread, first"),
    *("The three largest rivers are", "Q: Why is the sky blue?\nA:", "She opened the letter and", "2, 3, 5, 7,"),
]
# Llama 2 7B's sizes.
LARGE = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}


def pairs(folder: Path) -> str:
    rows, wrong = [], []
    for form, module in (("Two models", models), ("Two runs", runs), ("Rollouts", rollouts)):
        rows.append([form])
        for own in (module.DIFFERENT, module.EQUAL):
            right = 0
            for number, (name, pair) in enumerate(own.items()):
                result = pair.diff(folder / f"{len(rows)}-{len(rows[-1])}-{number}")
                print(f"{result.verdict:8} {name}: {result.reason or ''}", flush=True)
                right += pair.is_right(result)
                wrong += [] if pair.is_right(result) else [name]
            rows[-1] += [str(len(own)), str(right)]
    header = ["Form", "With one difference", "Named with its cause and place", "Equal or quantised", "Not failed"]
    return f"{table(header, rows)}\n\nWrong: {', '.join(wrong) or 'none'}."


def real(folder: Path) -> str:
    return table(["A", "B", "Verdict"], [*_releases(folder), *_engine(folder)])


def _releases(folder: Path) -> list[list[str]]:
    releases = {"4.45.2": "1.1.1", "4.46.3": "1.1.1", "4.57.6": "1.10.1"}
    for release, accelerate in releases.items():
        pins = [f"accelerate=={accelerate}", f"transformers=={release}"]
        python = environment(pins, Path("outputs/real_bugs").resolve())
        check([str(python), str(SCRIPTS / "accumulation.py")], folder, "--keep-record", cold=True, path="")
        shutil.move(folder / "checked", folder / release)
    return [
        [f"`Trainer` with accumulation, transformers {old}", "4.57.6", _told(diff(folder, old, "4.57.6"))]
        for old in list(releases)[:2]
    ]


def _engine(folder: Path) -> list[list[str]]:
    import ctranslate2

    rows = []
    for name in (GPT2, SMOLLM2):
        converted = str(folder / name.partition("/")[2])
        ctranslate2.converters.TransformersConverter(name).convert(converted)
        tokenizer = AutoTokenizer.from_pretrained(name)
        prompts = [tokenizer.encode(each) for each in PROMPTS]
        for dtype, temperature in (("float32", 1.0), ("float32", 0.7), ("float32", 0.95), ("int8", 1.0)):
            ctranslate2.set_random_seed(0)
            generator = ctranslate2.Generator(converted, compute_type=dtype)
            rollouts.write(
                folder / "rows.jsonl", [_rollout(generator, tokenizer, each, temperature) for each in prompts]
            )
            engine = f"CTranslate2 in {dtype}, at a temperature of {temperature:g}"
            rows.append([name.partition("/")[2], engine, _told(diff(folder, name, "rows.jsonl"))])
    return rows


def _rollout(generator, tokenizer, prompt: list[int], temperature: float) -> dict:
    """CTranslate2 logs from before its sampler, so a temperature is planted by dividing its own logits."""
    options = {"max_length": 48, "sampling_topk": 0, "sampling_temperature": temperature, "return_log_prob": True}
    steps = list(generator.generate_tokens(tokenizer.convert_ids_to_tokens(prompt), **options))
    completion, logprobs = [step.token_id for step in steps], [step.log_prob for step in steps]
    if temperature != 1:
        logits = torch.tensor(numpy.asarray(generator.forward_batch([prompt + completion[:-1]])))[0, len(prompt) - 1 :]
        logprobs = (logits / temperature).log_softmax(-1)[range(len(completion)), completion].tolist()
    return {"prompt_ids": prompt, "completion_ids": completion, "logprobs": logprobs}


def _told(result: Result) -> str:
    print(result.verdict, result.reason or result.notes, flush=True)
    if "mean_gap" not in result.metrics:
        return ", in the ".join([f"`{result.verdict}`", *(each["kind"] for each in result.output["differences"][:1])])
    cause = re.search(r"a temperature of [\d.]*\d|No usual cause", result.reason or "")
    return f"`{result.verdict}`, mean gap {result.metrics['mean_gap']:.2g}" + (f": {cause[0].lower()}" if cause else "")


def cost(folder: Path) -> str:
    for name, dtype in (("one", torch.float32), ("two", torch.float32), ("narrow", torch.bfloat16)):
        AutoModelForCausalLM.from_pretrained(GPT2, dtype=dtype).save_pretrained(folder / name)
        AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder / name)
    _write_large(folder / "large")
    shutil.copytree(folder / "large", folder / "large copy", copy_function=os.link)
    cases = {
        "Two copies of GPT-2": ("one", "two", ROUNDS),
        "GPT-2 and its bfloat16 copy": ("one", "narrow", ROUNDS),
        "Two copies of a 7B Llama, 12.6 GiB each (one round)": ("large", "large copy", 1),
    }
    rows = []
    for case, (a, b, rounds) in cases.items():
        seconds, peaks = zip(*(_timed(folder, a, b) for _ in range(rounds)), strict=True)
        rows.append([case, f"{statistics.median(seconds):.1f}", f"{max(peaks) / 2**20:.1f}"])
    return table(["Pair", "Seconds", "Peak memory, GiB"], rows)


def _write_large(folder: Path) -> None:
    """One tensor at a time, each in a file of its own."""
    config = LlamaConfig(**LARGE, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in LlamaForCausalLM(config).state_dict().items()}
    files = {name: f"model-{at:05}-of-{len(shapes):05}.safetensors" for at, name in enumerate(shapes, 1)}
    for name, shape in shapes.items():
        values = torch.ones(shape) if len(shape) == 1 else torch.empty(shape).uniform_(-0.02, 0.02)
        save_file({name: values.bfloat16()}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _timed(folder: Path, a: str, b: str) -> tuple[float, int]:
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "parallelx", "diff", "--wandb=offline", a, b], cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.monotonic() - start, usage.ru_maxrss


if __name__ == "__main__":
    sys.exit(write_parts(__doc__, "diff.md", {"pairs": pairs, "real": real, "cost": cost}))
