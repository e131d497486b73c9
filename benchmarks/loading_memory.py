"""Each rank's peak memory while `parallelize` loads 1.1B parameters from a folder, beside one process's. Linux, CPU."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from grid import fill, table
from transformers import LlamaConfig, LlamaForCausalLM

import parallelx
from parallelx.checkpoint.files import write_description, write_tensors
from parallelx.utils.memory import peak_bytes

# TinyLlama's shape.
SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
TARGET = 0.4


def load(folder: str, layout: str) -> None:
    """One rank. Its peak is the resident set since the process began, imports and mapped files included."""
    start = time.perf_counter()
    model = parallelx.parallelize(folder, layout, {"input_ids": torch.arange(32).view(2, 16)}, device="cpu")
    ranks = model.mesh.world.gather_objects((peak_bytes(torch.device("cpu")), time.perf_counter() - start))
    if model.mesh.world.rank == 0:
        Path(folder, "measured.json").write_text(json.dumps([max(each) for each in zip(*ranks, strict=True)]))


def measure(folder: str, layout: str) -> list[float]:
    ranks = parallelx.Layout.from_name(layout).world_size
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    subprocess.run([sys.executable, *launch, __file__, "--rank-of", folder, layout], check=True)
    return json.loads(Path(folder, "measured.json").read_text())


def save(folder: Path, layers: int, dtype: torch.dtype) -> None:
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **SIZES))
    write_tensors(
        folder, "model", ((name, torch.ones(each.shape, dtype=dtype)) for name, each in model.named_parameters())
    )
    write_description(folder, model, dtype)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("layouts", nargs="*", default=["tp4", "fsdp4", "pp4", "fsdp2_tp2"])
    arguments.add_argument("--dtype", default="float32")
    arguments.add_argument("--layers", type=int, default=22)
    arguments.add_argument("--rank-of", help=argparse.SUPPRESS)
    settings = arguments.parse_args()
    if settings.rank_of:
        return load(settings.rank_of, *settings.layouts)
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder), settings.layers, getattr(torch, settings.dtype))
        found = {layout: measure(folder, layout) for layout in ["single", *settings.layouts]}
    shares = {layout: peak / found["single"][0] for layout, (peak, _) in found.items()}
    rows = [
        [name, f"{peak / 2**20:.0f} MiB", f"{shares[name]:.0%}", f"{took:.1f} s"]
        for name, (peak, took) in found.items()
    ]
    print(text := table([f"Layout ({settings.dtype})", "Largest rank's peak", "Of one process's", "Time"], rows))
    if settings == arguments.parse_args([]):
        fill("memory.md", "loading", text)
    sys.exit(any(shares[layout] > TARGET for layout in settings.layouts))


if __name__ == "__main__":
    main()
