"""Decoding and training on one GPU, on Llama-7B's shape in bfloat16, beside eager transformers.

Without a GPU it rehearses on a tiny shape, and its figures mean nothing.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from grid import table
from speed import bytes_per_token, memory_bandwidth
from transformers import AutoModelForCausalLM, LlamaConfig

import parallelx
from parallelx.config.schema import Layout
from parallelx.jobs.perf.timing import peak_flops
from parallelx.parallel.mesh import Mesh
from parallelx.utils.gpu import synchronize

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# LlamaConfig's defaults are Llama-7B's.
SIZES = {} if ON_GPU else {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024, "num_hidden_layers": 2}
PROMPT, NEW_TOKENS, ROWS, LENGTH = (8, 128, 4, 2048) if ON_GPU else (8, 8, 2, 32)
REPEATS = 3
# From the data sheets: bytes a second, and dense bfloat16 FLOP/s. Another device's are measured, and are lower.
NOMINAL = {"NVIDIA H100 80GB HBM3": (3.35e12, 989e12), "NVIDIA H200": (4.8e12, 989e12)}
# What is measured, its value, its target and how both are written.
Figure = tuple[str, float, float | None, str]


def decode(folder: Path, nominal: tuple[float, float] | None) -> list[Figure]:
    overrides = ["task=generate", "task.batch_size=1", f"task.seq_len={PROMPT}", f"task.max_new_tokens={NEW_TOKENS}"]
    ours = run_job(folder, SIZES, [*overrides, "task.cache=static"])["tokens_per_second"]
    config = LlamaConfig(**SIZES, eos_token_id=None, pad_token_id=0)
    bandwidth = nominal[0] if nominal else memory_bandwidth(1)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.ones(1, PROMPT, dtype=torch.long)
    eager = NEW_TOKENS / median_seconds(lambda: model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False))
    share = ours * bytes_per_token(config, "bfloat16") / bandwidth
    return [
        ("tokens/s", ours, None, "{:,.1f}"),
        ("against eager transformers", ours / eager, 2, "{:.2f}x"),
        (f"of {bandwidth / 1e9:,.0f} GB/s, {'nominal' if nominal else 'measured'}", share, 0.65, "{:.0%}"),
    ]


def train(folder: Path, nominal: tuple[float, float] | None) -> list[Figure]:
    sizes = SIZES or {"num_hidden_layers": layers_that_fit()}
    # Rows that fill their length, as packed ones do. Synthetic rows are padded, which rules out flash attention.
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.txt").write_text(f"{'text ' * LENGTH}\n" * ROWS)
    overrides = [
        "data=text",
        f"data.path='{folder / 'rows.txt'}'",
        "task=train",
        f"task.batch_size={ROWS}",
        f"task.seq_len={LENGTH}",
        "task.steps=1",
    ]
    seconds, config = run_job(folder, sizes, overrides)["step_seconds"], LlamaConfig(**sizes)
    peak = nominal[1] if nominal else peak_flops(torch.bfloat16, Mesh(Layout(), DEVICE).world, DEVICE)
    with DEVICE:
        model, tokens = AutoModelForCausalLM.from_config(config), torch.randint(config.vocab_size, (ROWS, LENGTH))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def eager_step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    # As PaLM and torchtitan count: 6 for each weight of a linear layer, and attention without its mask.
    per_token = 3 * bytes_per_token(config, "bfloat16") + 12 * config.num_hidden_layers * config.hidden_size * LENGTH
    share = ROWS * LENGTH * per_token / seconds / peak
    return [
        (f"tokens/s on {config.num_hidden_layers} layers", ROWS * LENGTH / seconds, None, "{:,.0f}"),
        ("against eager transformers", median_seconds(eager_step) / seconds, None, "{:.2f}x"),
        (f"of {peak / 1e12:,.3g} TFLOP/s, {'nominal' if nominal else 'measured'}", share, 0.45, "{:.0%}"),
    ]


def layers_that_fit() -> int:
    """With its optimizer and activations a layer takes about 5.5 GB, and the embeddings and the loss 10."""
    return min(32, max(1, int((0.75 * torch.cuda.get_device_properties(0).total_memory - 10e9) / 5.5e9)))


def run_job(folder: Path, sizes: dict[str, int], overrides: list[str]) -> dict:
    model = [
        "model=llama-7b",
        "model.name_or_path=null",
        "model.weights=random",
        *(f"model.config.{key}={size}" for key, size in sizes.items()),
    ]
    timing = ["verify=false", "measure.baseline=false", f"measure.repeats={REPEATS}", "wandb.mode=disabled"]
    engine = ["dtype=bfloat16", f"device={DEVICE.type}", f"compile={'inductor' if ON_GPU else 'aot_eager'}"]
    job = [*model, "model.config.eos_token_id=null", *timing, *engine, *overrides, f"hydra.run.dir='{folder}'"]
    result = parallelx.run(job)
    print(*result.notes, sep="\n", flush=True)
    if not result.succeeded:
        raise SystemExit(f"{result.verdict}: {result.reason}\n{result.traceback or ''}")
    return result.metrics


def median_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        work()
        synchronize(DEVICE)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("work", choices=["decode", "train"])
    arguments.add_argument("--folder", type=Path, default=Path("outputs/gpu"))
    options = arguments.parse_args()
    device = torch.cuda.get_device_name() if ON_GPU else "a rehearsal on the CPU"
    benchmark = decode if options.work == "decode" else train
    rows, is_short = [], False
    for name, value, target, form in benchmark(options.folder.absolute() / options.work, NOMINAL.get(device)):
        missed = bool(ON_GPU and target and value < target)
        goal = form.format(target) if target and ON_GPU else ""
        rows.append([name, form.format(value), f"{goal}, MISSED" if missed else goal])
        is_short |= missed
    print(table([f"{options.work}, {device}", "Measured", "Target on an H100"], rows))
    sys.exit(is_short and "H100" in device)


if __name__ == "__main__":
    main()
