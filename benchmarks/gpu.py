"""A verified LoRA run, decoding and training on one GPU, on Llama-7B's shape in bfloat16.

Without a GPU it rehearses on a tiny shape, and its figures mean nothing.
"""

import argparse
import random
import statistics
import string
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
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
LORA_ROWS, LORA_LENGTH = (8, 1024) if ON_GPU else (2, 32)
REPEATS = 3
# From the data sheets: bytes a second, and dense bfloat16 FLOP/s. Another device's are measured, and are lower.
NOMINAL = {"NVIDIA H100 80GB HBM3": (3.35e12, 989e12), "NVIDIA H200": (4.8e12, 989e12)}
TIMED_ONLY = [
    *("verify=false", "measure.baseline=false", f"measure.repeats={REPEATS}"),
    f"compile={'inductor' if ON_GPU else 'aot_eager'}",
]


@dataclass
class Figure:
    name: str
    # None if the job did not report it.
    value: float | None
    # How the value and the target are written.
    form: str
    at_least: float | None = None
    below: float | None = None

    @property
    def is_missed(self) -> bool:
        if self.at_least is not None:
            return self.value is None or self.value < self.at_least
        return self.below is not None and (self.value is None or self.value >= self.below)

    def row(self) -> list[str]:
        target = ""
        if self.at_least is not None:
            target = self.form.format(self.at_least)
        elif self.below is not None:
            target = f"under {self.form.format(self.below)}"
        value = "not reported" if self.value is None else self.form.format(self.value)
        return [self.name, value, f"{target}, MISSED" if ON_GPU and self.is_missed else target]


def lora(folder: Path, _nominal: tuple[float, float] | None) -> list[Figure]:
    """Steps 1 to 3, 6 and 12 are verified, and the other seven are timed."""
    overrides = ["task=finetune", "adapter=lora", "task.steps=12", "task.verify_every=6", "task.accumulate=2"]
    metrics = run_job(folder, SIZES, [*overrides, *full_rows(folder, LORA_ROWS, LORA_LENGTH)])
    speed = LORA_ROWS * LORA_LENGTH / metrics["step_seconds"]
    flops = speed * flops_per_token(LlamaConfig(**SIZES), LORA_LENGTH, is_frozen=True)
    return [
        Figure("tokens/s", speed, "{:,.0f}"),
        Figure("TFLOP/s", flops / 1e12, "{:.3g}", at_least=400),
        Figure("all verifying", metrics.get("verification_seconds"), "{:.1f} s"),
        Figure("a later verification", metrics.get("later_verification_seconds"), "{:.1f} s", below=30),
    ]


def decode(folder: Path, nominal: tuple[float, float] | None) -> list[Figure]:
    overrides = ["task=generate", "task.batch_size=1", f"task.seq_len={PROMPT}", f"task.max_new_tokens={NEW_TOKENS}"]
    overrides += ["task.cache=static", "model.config.eos_token_id=null"]
    ours = run_job(folder, SIZES, [*TIMED_ONLY, *overrides])["tokens_per_second"]
    config = LlamaConfig(**SIZES, eos_token_id=None, pad_token_id=0)
    bandwidth, source = (nominal[0], "nominal") if nominal else (memory_bandwidth(1), "measured")
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.ones(1, PROMPT, dtype=torch.long)
    eager = NEW_TOKENS / median_seconds(lambda: model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False))
    share = ours * bytes_per_token(config, "bfloat16") / bandwidth
    return [
        Figure("tokens/s", ours, "{:,.1f}"),
        Figure("against eager transformers", ours / eager, "{:.2f}x", at_least=2),
        Figure(f"of {bandwidth / 1e9:,.0f} GB/s, {source}", share, "{:.0%}", at_least=0.65),
    ]


def train(folder: Path, nominal: tuple[float, float] | None) -> list[Figure]:
    sizes = SIZES or {"num_hidden_layers": layers_that_fit()}
    overrides = [*TIMED_ONLY, "task=train", "task.steps=1", *full_rows(folder, ROWS, LENGTH)]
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

    share = ROWS * LENGTH * flops_per_token(config, LENGTH, is_frozen=False) / seconds / peak
    return [
        Figure(f"tokens/s on {config.num_hidden_layers} layers", ROWS * LENGTH / seconds, "{:,.0f}"),
        Figure("against eager transformers", median_seconds(eager_step) / seconds, "{:.2f}x"),
        Figure(
            f"of {peak / 1e12:,.3g} TFLOP/s, {'nominal' if nominal else 'measured'}", share, "{:.0%}", at_least=0.45
        ),
    ]


def full_rows(folder: Path, rows: int, length: int) -> list[str]:
    """Overrides for rows that fill their length. Synthetic rows are padded, which rules out flash attention."""
    folder.mkdir(parents=True, exist_ok=True)
    path, draw = folder / "rows.txt", random.Random(0)
    path.write_text("".join(f"{''.join(draw.choices(string.ascii_letters, k=length))}\n" for _ in range(16 * rows)))
    return ["data=text", f"data.path='{path}'", f"task.batch_size={rows}", f"task.seq_len={length}"]


def flops_per_token(config: LlamaConfig, length: int, *, is_frozen: bool) -> int:
    """As PaLM and torchtitan count: 6 for each weight of a linear layer, and attention without its mask.

    A frozen weight has no gradient, and so counts 4. An adapter's own matmuls are left out.
    """
    weights = bytes_per_token(config, "bfloat16") // 2
    return (4 if is_frozen else 6) * weights + 12 * config.num_hidden_layers * config.hidden_size * length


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
    common = ["dtype=bfloat16", f"device={DEVICE.type}", "wandb.mode=disabled", f"hydra.run.dir='{folder}'"]
    job = [*model, *common, *overrides]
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
    benchmarks = {"lora": lora, "decode": decode, "train": train}
    arguments.add_argument("work", choices=benchmarks)
    arguments.add_argument("--folder", type=Path, default=Path("outputs/gpu"))
    options = arguments.parse_args()
    device = torch.cuda.get_device_name() if ON_GPU else "a rehearsal on the CPU"
    options.folder.mkdir(parents=True, exist_ok=True)
    # A fine-tuning run would resume in an earlier one's folder.
    folder = Path(tempfile.mkdtemp(prefix=f"{options.work}-", dir=options.folder)).absolute()
    figures = benchmarks[options.work](folder, NOMINAL.get(device))
    text = table([f"{options.work}, {device}", "Measured", "Target on an H100"], [each.row() for each in figures])
    print(text)
    (folder / "figures.md").write_text(text)
    sys.exit("H100" in device and any(each.is_missed for each in figures))


if __name__ == "__main__":
    main()
