"""Measures what a verdict costs: in steps, in temporary disk, in memory and in seconds."""

import argparse
import contextlib
import json
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import psutil
from grid import UNTIMED, fill, table

import parallelx
from parallelx.jobs.finetune.run import FinetuneRun
from parallelx.result import Result

RUN = "task=finetune dtype=bfloat16 data=synthetic task.batch_size=4 task.seq_len=128"
SMOLLM2, LORA = f"{RUN} model=smollm2", "adapter=lora"
MOST_STEPS, MOST_LATER_STEPS, MOST_BYTES_A_PARAMETER = 40, 8, 2
# Step 4 is timed, and step 5 is a later verification.
LATER = "task.steps=6 task.verify_every=5"
LLAMA = "model=llama-7b model.weights=random dtype=bfloat16 task=forward parallel=tp2 reference_memory_gb=4"
BOUNDED = [LLAMA, "model=smollm2 task=train parallel=tp2 reference_memory_gb=1.2"]
FINE_TUNING = (
    "model=HuggingFaceTB/SmolLM2-135M-Instruct task=finetune data=chat data.path=examples/chat.jsonl adapter=lora "
    "parallel=tp2 task.steps=12 task.lr=1e-3"
)
TIMED = {
    "GPT-2, `task=train parallel=tp2`": "model=gpt2 task=train parallel=tp2",
    "The same in bfloat16": "model=gpt2 task=train parallel=tp2 dtype=bfloat16",
    "12 steps of LoRA on SmolLM2-135M at tp2": FINE_TUNING,
}


def main() -> int:
    parts = {
        "run": whole_run,
        "later": later,
        "growth": growth,
        "devices": devices,
        "large": large,
        "memory": memory,
        "time": whole_jobs,
    }
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}")
    arguments.add_argument("--folder", type=Path, default=Path("outputs/verdict-cost").absolute())
    options, are_met = arguments.parse_args(), []
    (options.folder / "temporary").mkdir(parents=True, exist_ok=True)
    os.environ["TMPDIR"] = str(options.folder / "temporary")
    for name in options.parts or parts:
        text, is_met = parts[name](options)
        print(text, flush=True)
        fill("verification.md", f"verdict-{name}", text)
        are_met.append(is_met)
    return int(not all(are_met))


def run(overrides: str, options: argparse.Namespace, verdict: str = "pass") -> Result:
    shutil.rmtree(options.folder / "job", ignore_errors=True)
    result = parallelx.run([*UNTIMED, *overrides.split(), f"hydra.run.dir='{options.folder / 'job'}'"])
    if result.verdict != verdict:
        raise SystemExit(f"{overrides}: {result.verdict}, {result.reason}")
    return result


@contextlib.contextmanager
def watching(folder: Path) -> Iterator[dict[str, int]]:
    """Yields the most bytes seen in `folder`, and the most memory that the machine had in use over that at first."""
    peaks, done, before = {"disk": 0, "memory": 0}, threading.Event(), psutil.virtual_memory().available

    def watch() -> None:
        while not done.wait(0.25):
            with contextlib.suppress(OSError):
                peaks["disk"] = max(peaks["disk"], sum(file.stat().st_size for file in folder.rglob("*")))
            peaks["memory"] = max(peaks["memory"], before - psutil.virtual_memory().available)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


def whole_run(options: argparse.Namespace) -> tuple[str, bool]:
    """All verifying is the time that a run takes over the same one with `verify=false`."""
    job = f"{SMOLLM2} {LORA} parallel=dp2 task.steps=8"
    predicted = run(f"{job} dry_run=true", options, "unverified").metrics
    plain = run(f"{job} verify=false", options, "unverified").metrics
    with watching(options.folder / "temporary") as peaks:
        verified = run(job, options).metrics
    steps = (verified["job_seconds"] - plain["job_seconds"]) / plain["step_seconds"]
    each = peaks["disk"] / (verified["model_parameter_bytes"] / 2)
    rows = [
        ["Time, in steps", f"{steps:.0f}", str(predicted["predicted_verdict_steps"])],
        ["Temporary disk", *gigabytes(peaks["disk"], predicted["predicted_verdict_disk_bytes"])],
        [
            "Memory of both ranks and the reference",
            *gigabytes(peaks["memory"], 2 * predicted["predicted_verdict_host_bytes"]),
        ],
    ]
    text = f"A step takes {plain['step_seconds']:.1f} s, and the disk is {each:.1f} bytes a parameter."
    is_met = steps <= MOST_STEPS and each <= MOST_BYTES_A_PARAMETER
    return f"{table(['All verifying', 'Measured', 'By the dry run'], rows)}\n\n{text}", is_met


def gigabytes(*counts: float) -> list[str]:
    return [f"{count / 1e9:.3g} GB" for count in counts]


def later_steps(overrides: str, options: argparse.Namespace) -> float:
    """For how many steps' time a later verification holds the run up, its own step included."""
    # The wider trial takes longer than all else, and is no part of this.
    with mock.patch.object(FinetuneRun, "_pass_wider_trials", return_value=True):
        metrics = run(f"{overrides} {LATER}", options).metrics
    print(overrides, metrics["later_verification_seconds"], metrics["step_seconds"], flush=True)
    return metrics["later_verification_seconds"] / metrics["step_seconds"]


def later(options: argparse.Namespace) -> tuple[str, bool]:
    layouts, kinds = ("tp2", "pp2", "fsdp2"), {"LoRA": LORA, "All weights": ""}
    costs = {
        kind: [later_steps(f"{SMOLLM2} {adapter} parallel={layout}", options) for layout in layouts]
        for kind, adapter in kinds.items()
    }
    rows = [[kind, *(f"{steps:.1f}" for steps in each)] for kind, each in costs.items()]
    return table(["Steps", *layouts], rows), max(map(max, costs.values())) <= MOST_LATER_STEPS


def llama(layers: int = 4, width: int = 256, rows: int = 4) -> str:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 4096}
    sizes |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 64, "head_dim": 64}
    config = " ".join(f"model.config.{key}={value}" for key, value in sizes.items())
    return f"{RUN} model=smollm2 model.weights=random {config} {LORA} task.batch_size={rows}"


def growth(options: argparse.Namespace) -> tuple[str, bool]:
    sizes = {"4 layers, 4 rows, 256 wide": {}, "40 layers": {"layers": 40}, "40 rows": {"rows": 40}}
    sizes |= {"1,024 wide": {"width": 1024}}
    costs = {name: later_steps(f"{llama(**size)} parallel=fsdp2", options) for name, size in sizes.items()}
    rows = [[name, f"{steps:.1f}"] for name, steps in costs.items()]
    return table(["A Llama with LoRA at fsdp2", "Steps"], rows), max(costs.values()) == next(iter(costs.values()))


def devices(options: argparse.Namespace) -> tuple[str, bool]:
    """Counts the matmuls of every judge during step 5's verification."""
    counts, work = options.folder / "counts", {}
    os.environ["VERDICT_COUNTS"] = str(counts)
    for ranks in (2, 8):
        counts.write_text("")
        run(f"{llama(rows=8)} parallel=fsdp{ranks} {LATER} task._target_=verdict_counting.Counted", options)
        requests = [json.loads(line) for line in counts.read_text().splitlines()]
        by_device = [0] * ranks
        for rank, steps, flops in requests:
            by_device[rank] += flops if steps == [5] else 0
        work[ranks] = max(by_device), min(by_device)
    del os.environ["VERDICT_COUNTS"]
    rows = [[f"fsdp{ranks}", *(f"{flops / 1e9:.1f}" for flops in each)] for ranks, each in work.items()]
    header = ["GFLOP of a later verification of 8 rows", "The busiest device", "The idlest"]
    return table(header, rows), 3.9 * work[8][0] <= work[2][0]


def large(options: argparse.Namespace) -> tuple[str, bool]:
    rows, is_met = [], True
    for model in ("model=llama-7b parallel=fsdp8", "model=llama-70b parallel=fsdp16"):
        job = f"{RUN} {LORA} {model} task.steps=8 task.batch_size=8 task.seq_len=1024 hardware=h100 dry_run=true"
        metrics = run(f"{job} hardware.memory_gb=80", options, "unverified").metrics
        sizes = [metrics[f"predicted_verdict_{name}_bytes"] for name in ("disk", "device", "host")]
        times = [
            metrics[f"predicted_verdict_{name}"] * metrics["predicted_step_seconds"]
            for name in ("steps", "later_steps")
        ]
        rows.append([f"`{model}`", *gigabytes(*sizes), *(f"{seconds:,.0f} s" for seconds in times)])
        is_met &= all(size < most for size, most in zip(sizes, (20e9, 80e9, 64e9), strict=True))
    header = ["Predicted", "Temporary disk", "A device", "Host, a rank", "All verifying", "A later verification"]
    return table(header, rows), is_met


def memory(options: argparse.Namespace) -> tuple[str, bool]:
    # What a process that has imported torch and transformers holds, whatever the model.
    idle = run("model=gpt2 model.size=tiny task=forward", options).metrics["verdict_peak_memory_bytes"]
    rows, is_met = [], True
    for overrides in BOUNDED:
        result = run(overrides, options)
        peak = result.metrics["verdict_peak_memory_bytes"]
        rows.append([f"`{overrides}`", f"{peak / 1e9:.2f} GB"])
        is_met &= peak - idle <= result.config["reference_memory_gb"] * 1e9
        print(*rows[-1], flush=True)
    planted = run(f"{LLAMA} patch=verdict_cost.one_head_lost_in_layer_20", options, "fail")
    where = next(check.where for check in planted.checks if not check.passed)
    text = (
        f"{table(['Passing job', 'Peak of the reference'], rows)}\n\nA peak is the resident set, of which "
        f"{idle / 1e9:.2f} GB is libraries. A head that is lost in Llama's layer 20 is named at `{where}`."
    )
    return text, is_met and "layers.20." in str(where)


def one_head_lost_in_layer_20(model) -> None:
    def lose_head(_module, inputs):
        heads = inputs[0].clone()
        heads[..., : model.config.head_dim] = 0
        return heads

    model.model.layers[20].self_attn.o_proj.register_forward_pre_hook(lose_head)


def whole_jobs(options: argparse.Namespace) -> tuple[str, bool]:
    # The first job pays for the imports, as in a sweep.
    run("model=gpt2 parallel=tp2 model.size=tiny", options)
    rows = [[name, f"{run(job, options).metrics['job_seconds']:.0f} s"] for name, job in TIMED.items()]
    return table(["Checked and not timed", "Whole job"], rows), True


if __name__ == "__main__":
    sys.exit(main())
