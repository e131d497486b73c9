"""Predicted step times beside measured ones, and beside published ones for H100s. Writes results/predictions.md."""

from pathlib import Path

from grid import machine, table, write_parts

import parallelx

DEVELOPMENT = [
    "model=distilgpt2 parallel=tp2 task=train task.batch_size=4 task.seq_len=64",
    "model=distilgpt2 parallel=dp2 task=train task.batch_size=4 task.seq_len=64",
    "model=distilgpt2 parallel=fsdp2 task=train task.batch_size=4 task.seq_len=64",
    "model=distilgpt2 parallel=pp2 task=train task.batch_size=8 task.seq_len=32",
    "model=distilgpt2 parallel=tp2 task=generate task.batch_size=1",
    "model=distilbert parallel=single task=forward task.seq_len=128",
]
HELD_OUT = [
    "model=bert parallel=tp2 task=train task.batch_size=4 task.seq_len=64",
    "model=bert parallel=dp2 task=forward task.batch_size=8 task.seq_len=128",
    "model=roberta parallel=pp2 task=forward task.batch_size=8 task.seq_len=64",
    "model=smollm2 parallel=tp2 task=forward task.batch_size=2 task.seq_len=256",
    "model=smollm2 parallel=pp2 task=train task.batch_size=4 task.seq_len=128",
    "model=smollm2 parallel=tp2 task=generate task.batch_size=1",
    "model=t5-small parallel=dp2_zero1 task=train task.batch_size=4 task.seq_len=128",
    "model=t5-small parallel=fsdp2 task=train task.batch_size=4 task.seq_len=128",
    "model=llama-68m model.weights=random parallel=cp2 task=train task.batch_size=1 task.seq_len=1024",
    "model=llama-68m model.weights=random parallel=dp2 task=train task.batch_size=8 task.seq_len=128 task.accumulate=2",
    "model=llama-68m model.weights=random parallel=single task=train task.batch_size=4 task.seq_len=128"
    " task.activation_checkpointing=true",
    "model=gpt2 parallel=pp2 task=generate task.batch_size=1",
]
LLAMA = "model_type=llama hidden_size=4096 intermediate_size=14336 num_key_value_heads=8 vocab_size=128256"
LLAMA += " max_position_embeddings=8192"
# GPT-NeoX has the shapes of MPT-7B, and runs with fused attention as LLM Foundry does.
MPT = "model_type=gpt_neox hidden_size=4096 intermediate_size=16384 num_hidden_layers=32 num_attention_heads=32"
MPT += " vocab_size=50432 max_position_embeddings=4096 tie_word_embeddings=true"
RECOMPUTED = "task.activation_checkpointing=true"
# torchtitan's H100s have slower memory and a limit of 500 W, and it recomputes only a part of each block.
TITAN = f"task.seq_len=8192 {RECOMPUTED} hardware.memory_gb_per_s=2400"
# The source, the model, its dimensions, the overrides, and the published tokens/s on each GPU.
PUBLISHED = [
    ("torchtitan", "Llama 3.1 8B", LLAMA, f"parallel=fsdp8 task.batch_size=16 {TITAN}", 5762),
    ("torchtitan", "Llama 3.1 8B", LLAMA, f"parallel=fsdp128 task.batch_size=256 {TITAN}", 5605),
    ("LLM Foundry", "MPT-7B", MPT, "parallel=fsdp8 task.batch_size=48 task.seq_len=2048", 10643),
    (
        "LLM Foundry",
        "MPT-7B",
        MPT,
        f"parallel=fsdp8 task.batch_size=256 task.seq_len=4096 task.accumulate=2 {RECOMPUTED}",
        8611,
    ),
]


def run(overrides: str, folder: Path) -> parallelx.Result:
    common = ["model.weights=random", "wandb.mode=disabled", f"hydra.run.dir={folder}"]
    if not (result := parallelx.run([*common, *overrides.split()])).succeeded:
        raise SystemExit(f"{overrides}: {result.reason}")
    return result


def measured(cases: list[str], folder: Path) -> str:
    rows = []
    for case in cases:
        result = run(f"{case} hardware=measured task.steps=1 verify=false measure.baseline=false", folder)
        predicted, seconds = result.metrics["predicted_step_seconds"], result.metrics["step_seconds"]
        rows.append([f"`{case}`", f"{predicted:.2f}", f"{seconds:.2f}", f"{predicted / seconds - 1:+.0%}"])
        print(rows[-1], flush=True)
    return (
        f"{table(['Case', 'Predicted s', 'Measured s', 'Error'], rows)}\n\nMeasured on {machine(result.environment)}."
    )


def published(folder: Path) -> str:
    rows = []
    for source, model, dimensions, overrides, theirs in PUBLISHED:
        sizes = " ".join(f"model.dimensions.{each}" for each in dimensions.split())
        job = f"model=auto {sizes} {overrides} task=train task.steps=1 dtype=bfloat16 hardware=h100 dry_run=true"
        result = run(job, folder)
        ours = result.metrics["predicted_tokens_per_second"] / result.config["parallel"]["data"]
        rows.append([model, f"`{overrides}`", f"{ours:,.0f}", f"{theirs:,} ({source})", f"{ours / theirs - 1:+.0%}"])
    return table(["Model", "Overrides", "Predicted", "Published", "Difference"], rows)


if __name__ == "__main__":
    parts = {
        "speed-development": lambda folder: measured(DEVELOPMENT, folder),
        "speed-held-out": lambda folder: measured(HELD_OUT, folder),
        "published": published,
    }
    write_parts(__doc__, "predictions.md", parts)
