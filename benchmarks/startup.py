"""What a job costs in a sweep of tiny jobs, against starting its ranks with torchrun. Writes results/speed.md."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from grid import fill, machine, table

from parallelx.result import Result

# The least that any job under torchrun does: import the libraries, build a tiny model and meet the other rank.
LEAST_JOB = """
import torch, torch.distributed as dist, transformers
dist.init_process_group("gloo")
transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4, n_embd=64, n_head=4, vocab_size=101))
dist.all_reduce(torch.ones(1))
dist.barrier()
dist.destroy_process_group()
"""
SWEEP = ["model=gpt2,bert,llama-68m", "model.size=tiny", "task=forward,train", "parallel=tp2,pp2,dp2,fsdp2"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def seconds(arguments: list[str], folder: str) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return time.perf_counter() - start


def sweep(overrides: list[str], folder: str, name: str) -> tuple[float, list[Path]]:
    total = seconds(["-m", "parallelx", "-m", *overrides, "wandb.mode=offline", f"hydra.sweep.dir={name}"], folder)
    return total, list(Path(folder, name).glob("*/result.json"))


def further_job(task: str, folder: str, more: int = 12) -> float:
    """How much longer the whole command takes for each job, so Hydra and W&B count too."""
    job = ["model=gpt2", "model.size=tiny", "parallel=tp2", f"task={task}"]
    few, many = (sweep([*job, f"seed=range({count})"], folder, f"{task}{count}")[0] for count in (2, 2 + more))
    return (many - few) / more


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "least.py").write_text(LEAST_JOB)
        start = statistics.median(seconds([*TORCHRUN, "least.py"], folder) for _ in range(3))
        rows = []
        for task in ("forward", "generate"):
            each = further_job(task, folder)
            rows.append(
                [f"a further `{task}` job at tp2", f"{each:.2f} s", f"{start:.1f} s to start 2 ranks", start / each]
            )
        total, results = sweep(SWEEP, folder, "sweep")
        single = ["-m", "parallelx", "model.size=tiny", "wandb.mode=offline"]
        samples = (["model=gpt2", "task=forward", "parallel=tp2"], ["model=bert", "task=train", "parallel=pp2"])
        apart = len(results) * statistics.fmean(seconds([*TORCHRUN, *single, *job], folder) for job in samples)
        rows.append(
            [
                f"a sweep of {len(results)} jobs",
                f"{total:.0f} s",
                f"{apart:.0f} s, scaled from 2 of them",
                apart / total,
            ]
        )
        text = table(["Work", "parallelx", "With torchrun", "Ratio"], [[*row[:3], f"{row[3]:.1f}x"] for row in rows])
        print(text)
        fill("speed.md", "startup", f"{text}\n\nMeasured on {machine(Result.load(results[0]).environment)}.")


if __name__ == "__main__":
    main()
