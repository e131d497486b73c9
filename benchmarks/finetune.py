"""What a fine-tuning run costs as it grows, and its speed beside Trainer's. Writes docs/performance.md."""

import collections
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from chat_samples import CHAT_MODEL, save_small_model, write_chats
from grid import machine, table, write_parts
from kills import workers_of

from parallelx.result import Result

ROWS, LENGTH = 4, 128
RUN = [
    "task=finetune",
    "data=chat",
    "adapter=lora",
    "parallel=dp2",
    f"task.batch_size={ROWS}",
    f"task.seq_len={LENGTH}",
]
PROCESSES = ("Parent", "Largest rank", "Data reader")


@dataclass
class Watched:
    result: Result
    seconds: float
    first_step_seconds: float
    # For each checkpoint, the median resident set of each of PROCESSES while it was the last.
    memory: dict[int, list[float]]


def watch(folder: Path, *overrides: str) -> Watched:
    """Run the command, with an offline W&B run, and look at it five times a second."""
    run, samples, first_step = Path(tempfile.mkdtemp(dir=folder)), collections.defaultdict(list), None
    command = [sys.executable, "-m", "parallelx", *RUN, *overrides, "wandb.mode=offline", f"hydra.run.dir='{run}'"]
    with (run / "screen").open("w") as screen:
        parent, start = psutil.Popen(command, stdout=screen, stderr=screen), time.perf_counter()
    while parent.poll() is None:
        time.sleep(0.2)
        if first_step is None and "step 1/" in (run / "screen").read_text():
            first_step = time.perf_counter() - start
        if saved := [int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*")]:
            with contextlib.suppress(psutil.Error, ValueError):
                samples[max(saved)].append(resident_sets(parent))
    seconds, result = time.perf_counter() - start, Result.load(run)
    if not result.succeeded or first_step is None:
        raise SystemExit(result.reason)
    memory = {step: list(map(statistics.median, zip(*each, strict=True))) for step, each in samples.items() if each}
    return Watched(result, seconds, first_step, memory)


def resident_sets(parent: psutil.Process) -> list[int]:
    """The training data's reader is rank 0's first child."""
    ranks = workers_of(parent)
    if len(ranks) != 2:
        raise ValueError("The ranks are not running.")
    reader = min((sidecar for rank in ranks for sidecar in rank.children()), key=lambda each: each.pid)
    return [max(each.memory_info().rss for each in group) for group in ([parent], ranks, [reader])]


def mebibytes(sizes: list[float]) -> list[str]:
    return [f"{size / 2**20:.0f} MiB" for size in sizes]


def long_run(folder: Path) -> str:
    inputs = [f"model={save_small_model(folder / 'model')}", f"data.path={write_chats(folder / 'chat.jsonl', 1)}"]
    run = watch(folder, *inputs, "task.steps=2000", "task.save_every=200")
    rows = [[f"{step} to {step + 200}", *mebibytes(run.memory[step])] for step in (200, 1000, 1800)]
    spent, count = run.result.metrics["verification_seconds"], len(run.result.verifications)
    return (
        f"{table(['Steps', *PROCESSES], rows)}\n\nIts {count} verifications took {spent:.1f} s of {run.seconds:.0f} s, "
        f"or {spent / run.seconds:.1%}, with the steps that they recorded."
    )


def file_size(folder: Path) -> str:
    model, rows = save_small_model(folder / "model"), []
    for megabytes in (100, 1000):
        inputs = [f"model={model}", f"data.path={write_chats(folder / 'chat.jsonl', megabytes)}"]
        # The kernel would otherwise write the new file out while the run starts.
        os.sync()
        run = watch(folder, *inputs, "task.steps=100", "task.save_every=50")
        rows.append([f"{megabytes:,} MB", f"{run.first_step_seconds:.1f} s", *mebibytes(run.memory[50])])
    return table(["File", "The first step ends after", *PROCESSES], rows)


def trainer(folder: Path, rounds: int = 3) -> str:
    """Ours is the time from one step's end to the next's, as Trainer's is."""
    path, rows = write_chats(folder / "chat.jsonl", 1), []
    peer = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    peer += ["--nproc-per-node=2", str(Path(__file__).with_name("peer_trainer.py"))]
    models = {"SmolLM2-135M": (CHAT_MODEL, 6), "the small Llama": (str(save_small_model(folder / "model")), 60)}
    for label, (name, steps) in models.items():
        ours, ratios = [], []
        for _ in range(rounds):
            result = watch(folder, f"model={name}", f"data.path={path}", f"task.steps={steps}", "verify=false").result
            shape = map(str, (ROWS, LENGTH, steps))
            printed = subprocess.run([*peer, name, str(path), *shape], capture_output=True, text=True, check=True)
            ours.append(result.metrics["step_seconds"])
            ratios.append(float(printed.stdout.split()[-1]) / ours[-1])
        speed = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}x to {max(ratios):.2f}x)"
        rows.append([label, f"{ROWS * LENGTH / statistics.median(ours):,.0f}", speed])
    header = ["Model", "Our tokens/s", "Our speed over Trainer's (range)"]
    return f"{table(header, rows)}\n\nMeasured in float32 on {machine(result.environment)}."


if __name__ == "__main__":
    write_parts(__doc__, "performance.md", {"long-run": long_run, "file-size": file_size, "trainer": trainer})
