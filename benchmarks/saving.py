"""How long a save stalls training: `start_checkpoint` beside the two ways that block.

torchrun --nproc-per-node=2 benchmarks/saving.py fsdp2 --folder DISK
"""

import argparse
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from grid import fill, table
from transformers import LlamaConfig, LlamaForCausalLM

import parallelx
from parallelx.utils.gpu import synchronize

TARGET = 0.2


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("layout")
    arguments.add_argument("--folder", type=Path, default=Path("outputs"), help="on the disk to measure")
    arguments.add_argument("--layers", type=int, default=8)
    arguments.add_argument("--width", type=int, default=1024)
    arguments.add_argument("--repeats", type=int, default=5)
    settings = arguments.parse_args()
    width, folder = settings.width, settings.folder / "saving-benchmark"
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    with torch.device("meta"):
        meta = LlamaForCausalLM(LlamaConfig(num_hidden_layers=settings.layers, vocab_size=8192, **sizes))
    parameters, tokens = meta.num_parameters(), torch.arange(256).view(8, 32)
    batch = {"input_ids": tokens, "labels": tokens}
    model = parallelx.parallelize(meta, settings.layout, batch, weights="random")
    optimizer, world = torch.optim.AdamW(model.parameters(), fused=True), model.mesh.world

    def timed(work: Callable[[], object]) -> float:
        """The slowest rank's seconds."""
        world.barrier()
        start = time.perf_counter()
        work()
        synchronize(model.mesh.device)
        return max(world.gather_objects(time.perf_counter() - start))

    def step() -> None:
        model.step(batch)
        optimizer.step()

    def one_round() -> dict[str, float]:
        started = []
        seconds = {"A step": timed(step)}
        seconds["save_checkpoint"] = timed(lambda: parallelx.save_checkpoint(model, folder, optimizer))
        seconds["start_checkpoint, waited for"] = timed(
            lambda: parallelx.start_checkpoint(model, folder, optimizer).wait()
        )
        seconds["start_checkpoint"] = timed(
            lambda: started.append(parallelx.start_checkpoint(model, folder, optimizer))
        )
        seconds["A step while it writes"] = timed(step)
        started[0].wait()
        return seconds

    step()
    pending = []
    first = timed(lambda: pending.append(parallelx.start_checkpoint(model, folder, optimizer)))
    pending[0].wait()
    rounds = [one_round() for _ in range(settings.repeats)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    medians["The first start_checkpoint, which plans and allocates"] = first
    blocking = min(medians["save_checkpoint"], medians["start_checkpoint, waited for"])
    if world.rank == 0:
        shutil.rmtree(folder)
        rows = [[name, f"{took:.3f} s", f"{took / blocking:.0%}"] for name, took in medians.items()]
        title = f"{settings.layout} on {model.mesh.device.type}, {12 * parameters / 1e9:.1f} GB"
        print(text := table([title, "Median", "Of the faster blocking save"], rows))
        fill("memory.md", "saving", text)
    sys.exit(medians["start_checkpoint"] > TARGET * blocking)


if __name__ == "__main__":
    main()
