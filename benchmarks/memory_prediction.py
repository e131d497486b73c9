"""Compares predicted with measured peak memory, rank by rank. Writes results/predictions.md.

Arguments are other cases, which are only printed.
"""

import sys
import tempfile

from grid import fill, table

import parallelx

LIMIT = 0.15
# The memory model was written against these.
DEVELOPMENT = [
    "model=gpt2 parallel=single task=generate",
    "model=gpt2 parallel=tp2 task=forward task.seq_len=256",
    "model=gpt2 parallel=single task=train task.batch_size=2 task.seq_len=128",
    "model=distilgpt2 parallel=dp2 task=train",
    "model=distilgpt2 parallel=fsdp2 task=train",
    "model=distilgpt2 parallel=pp2 task=train task.seq_len=64",
    "model=bert parallel=tp2 task=train task.batch_size=2 task.seq_len=128",
    "model=t5-small parallel=pp2 task=generate",
]
# These were first run once it was finished.
HELD_OUT = [
    "model=smollm2 parallel=tp2 task=generate task.batch_size=8",
    "model=smollm2 parallel=pp2 task=train task.batch_size=2 task.seq_len=128 parallel.schedule=gpipe",
    "model=roberta parallel=dp2 task=forward task.seq_len=256",
    "model=albert parallel=single task=train task.batch_size=2 task.seq_len=256",
    "model=t5-small parallel=dp2 parallel.zero=1 task=train task.seq_len=128",
    "model=distilbert parallel=single task=train task.seq_len=256 task.activation_checkpointing=true",
    "model=llama-68m model.weights=random parallel=tp2_pp2 task=train task.seq_len=64",
    "model=resnet34 model.weights=random parallel=dp2 task=train task.batch_size=8",
    "model=gpt2 parallel=fsdp2 task=forward",
    "model=gpt2 parallel=fsdp2 task=train dtype=bfloat16",
    "model=smollm2 parallel=fsdp2 task=train dtype=bfloat16 task.activation_checkpointing=true",
]
QUICK = [
    "device=cpu",
    "verify=false",
    "measure.baseline=false",
    "measure.warmup=0",
    "measure.repeats=1",
    "task.steps=1",
]


def compare(case: str) -> tuple[list[str], bool]:
    """A row for the rank whose prediction is furthest off, and whether that is close enough."""
    with tempfile.TemporaryDirectory() as folder:
        result = parallelx.run([*QUICK, *case.split(), "wandb.mode=disabled", f"hydra.run.dir={folder}"])
    if not result.succeeded or not result.prediction:
        return [f"`{case}`", f"{result.verdict}: {result.reason}", "", ""], False
    predicted = [group.peak_bytes for group in result.prediction for _ in range(group.ranks)]
    pairs = zip(predicted, (usage.peak_memory_bytes for usage in result.ranks), strict=True)
    ours, measured = max(pairs, key=lambda pair: abs(pair[0] / pair[1] - 1))
    error = ours / measured - 1
    return [f"`{case}`", f"{ours / 2**20:,.0f}", f"{measured / 2**20:,.0f}", f"{error:+.1%}"], abs(error) <= LIMIT


def main() -> int:
    close: list[bool] = []
    sections = {"": sys.argv[1:]} if sys.argv[1:] else {"held-out": HELD_OUT, "development": DEVELOPMENT}
    for section, cases in sections.items():
        rows, are_close = zip(*map(compare, cases), strict=True)
        close += are_close
        print(text := table(["Case", "Predicted MiB", "Measured MiB", "Error"], list(rows)), flush=True)
        if section:
            fill("predictions.md", section, text)
    print(f"\n{sum(close)} of {len(close)} cases are within {LIMIT:.0%}.")
    return int(not all(close))


if __name__ == "__main__":
    sys.exit(main())
