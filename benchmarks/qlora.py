"""What a rank holds of SmolLM2-135M's linear layers in bfloat16 and under model.quantization=nf4."""

import sys
import tempfile

import torch
from grid import UNTIMED, fill, table
from transformers import AutoConfig, AutoModelForCausalLM

import parallelx

MODEL = "HuggingFaceTB/SmolLM2-135M"
TARGET = 1 / 3


def held_bytes(overrides: list[str]) -> int:
    """The bytes of the tensors behind all of a live rank's parameters."""
    with tempfile.TemporaryDirectory() as folder:
        job = [f"model={MODEL}", "task=forward", "dtype=bfloat16", "verify=false", f"hydra.run.dir='{folder}'"]
        result = parallelx.run([*UNTIMED, *job, *overrides])
    if not result.succeeded:
        sys.exit(result.reason)
    return result.ranks[0].parameter_bytes


def main() -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    linear = sum(each.weight.numel() for each in model.model.layers.modules() if isinstance(each, torch.nn.Linear))
    other_bytes = 2 * (model.num_parameters() - linear)
    held = {"bfloat16": held_bytes([]), "nf4": held_bytes(["model.quantization=nf4"])}
    shares = {name: (size - other_bytes) / (held["bfloat16"] - other_bytes) for name, size in held.items()}
    rows = [
        [name, f"{(size - other_bytes) / 2**20:.1f} MiB", f"{shares[name]:.1%}", f"{size / 2**20:.1f} MiB"]
        for name, size in held.items()
    ]
    print(text := table(["SmolLM2-135M", "The blocks' linear layers", "Of bfloat16", "All weights"], rows))
    fill("finetuning.md", "qlora", f"`python benchmarks/qlora.py` counts the bytes that a rank holds.\n\n{text}")
    sys.exit(shares["nf4"] > TARGET)


if __name__ == "__main__":
    main()
