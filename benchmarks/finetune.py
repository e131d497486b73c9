"""What a fine-tuning run costs as it grows, and its speed beside Trainer's and TRL's. Writes results/finetuning.md."""

import collections
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
from chat_samples import CHAT_MODEL, save_small_model, write_chats, write_uneven_chats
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
# The comparison with other trainers: its timed steps, the rows of each, and their range of lengths.
CHAT_STEPS, CHAT_ROWS, SHORTEST, LONGEST = 2, 8, 32, 512
# By their names in peer_trainer.py, which has TRL's slower settings too.
PEERS = {
    "trainer": "`Trainer` at its defaults",
    "trl": "`SFTTrainer` at its defaults",
    "trl-grouped-single-rows": "`SFTTrainer` at its fastest",
    "trainer-grouped-single-rows": "`Trainer` with those settings",
}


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


def chat_lengths(seed: int) -> list[int]:
    """Those of one step that warms up, and of the timed ones. Both are evenly spaced, and in a seeded order."""
    lengths, draws = [], random.Random(seed)
    for count in (CHAT_ROWS, CHAT_STEPS * CHAT_ROWS):
        spaced = [SHORTEST + (LONGEST - SHORTEST) * index // (count - 1) for index in range(count)]
        lengths += draws.sample(spaced, count)
    return lengths


def our_run(folder: Path, path: Path, *overrides: str) -> Result:
    """Steps that are verified are not timed, so none is."""
    shape = [f"task.batch_size={CHAT_ROWS}", f"task.seq_len={LONGEST}", f"task.steps={1 + CHAT_STEPS}"]
    data = [f"data.path={path}", "data.shuffle=false"]
    return watch(folder, f"model={CHAT_MODEL}", *data, *shape, "verify=false", *overrides).result


def our_speed(result: Result, lengths: list[int]) -> float:
    """Real tokens per second, after the step that warms up."""
    tokens = [sum(lengths[first : first + CHAT_ROWS]) for first in range(CHAT_ROWS, len(lengths), CHAT_ROWS)]
    speeds = [step.tokens_per_second for step in result.steps if step.step > 1]
    return sum(tokens) / sum(count / speed for count, speed in zip(tokens, speeds, strict=True))


def peer_speeds(path: Path, settings: list[str]) -> dict[str, float]:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", str(Path(__file__).with_name("peer_trainer.py"))]
    command += [CHAT_MODEL, str(path), str(CHAT_ROWS), *settings]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    lines = [json.loads(line) for line in printed.splitlines() if line.startswith('{"setting"')]
    return {line["setting"]: line["tokens_per_second"] for line in lines}


def trainer(folder: Path, rounds: int = 3) -> str:
    """Each round has its own order of the rows. The first also compares our losses with the padded run's."""
    ratios, ours = collections.defaultdict(list), []
    for seed in range(rounds):
        lengths = chat_lengths(seed)
        path = write_uneven_chats(folder / "chat.jsonl", lengths)
        result = our_run(folder, path)
        ours.append(our_speed(result, lengths))
        others = {PEERS[setting]: speed for setting, speed in peer_speeds(path, list(PEERS)).items()}
        if not seed:
            padded = our_run(folder, path, "task.padding_free=false")
            others["ours with padding, in the first round"] = our_speed(padded, lengths)
            losses = zip(result.output["losses"], padded.output["losses"], strict=True)
            if not (difference := max(abs(one / other - 1) for one, other in losses)) <= 1e-5:
                raise SystemExit(f"Our losses differ from the padded run's by {difference:.1g}.")
        for label, speed in others.items():
            ratios[label].append(ours[-1] / speed)
        print(f"Round {seed + 1}: ours {ours[-1]:.0f} tokens/s, {others}", flush=True)
    rows = [[label, ", ".join(f"{ratio:.2f}x" for ratio in each)] for label, each in ratios.items()]
    return (
        f"{table(['Against', 'Our speed in each round'], rows)}\n\nOurs is {statistics.median(ours):.0f} tokens/s, and "
        f"its losses are within {difference:.0e} of the padded run's. "
        f"Measured in float32 on {machine(result.environment)}, trl {metadata.version('trl')}."
    )


if __name__ == "__main__":
    write_parts(__doc__, "finetuning.md", {"long-run": long_run, "file-size": file_size, "trainer": trainer})
