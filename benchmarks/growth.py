"""How costs grow: a rank's memory, planning and checking, and a long sweep. Writes results/memory.md."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
from grid import table, write_parts

import parallelx
from parallelx.result import Result

# Llama with 1.1 billion parameters.
BILLION = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20, "num_attention_heads": 16}


def run(folder: Path, *overrides: str) -> Result:
    result = parallelx.run([*overrides, "wandb.mode=disabled", f"hydra.run.dir='{folder}/job'"])
    if not result.succeeded:
        raise SystemExit(result.reason)
    return result


def memory(folder: Path) -> str:
    model = ["model=auto", "model.weights=random", "model.dimensions.model_type=llama", "task=forward"]
    model += [f"model.dimensions.{key}={value}" for key, value in BILLION.items()]
    quick = ["verify=false", "measure.baseline=false", "measure.warmup=0", "measure.repeats=1"]
    results = {name: run(folder, *model, *quick, f"parallel={name}") for name in ("single", "tp4", "pp4", "tp2_pp2")}
    peaks = {name: result.metrics["peak_memory_bytes"] for name, result in results.items()}
    rows = [[name, f"{peak / 2**20:.0f} MiB", f"{peak / peaks['single']:.0%}"] for name, peak in peaks.items()]
    billions = results["single"].metrics["model_parameter_bytes"] / 4e9
    return table([f"Layout ({billions:.2f}B parameters)", "Largest rank's peak", "Of one process's"], rows)


def size(folder: Path) -> str:
    job = ["model=llama-68m", "model.size=tiny", "parallel=tp2_pp2", "task=train", "measure.repeats=0"]
    run(folder, *job, "seed=1")
    rows = []
    for name, key, small in (
        ("layers", "model.config.num_hidden_layers", 8),
        ("rows of 16 tokens", "task.batch_size", 32),
    ):
        few, many = (run(folder, *job, f"{key}={count}").metrics for count in (small, 10 * small))
        ratios = [f"{many[metric] / few[metric]:.1f}x" for metric in ("job_seconds", "peak_memory_bytes")]
        rows.append([f"{small} to {10 * small} {name}", *ratios])
    return table(["Ten times the work", "Whole job's time", "A rank's memory"], rows)


def sweep(folder: Path, jobs: int = 300) -> str:
    overrides = ["model.size=tiny", "task=forward", "parallel=tp2", "measure.repeats=0", f"seed=range({jobs})"]
    command = [sys.executable, "-m", "parallelx", "-m", *overrides, "wandb.mode=offline", "hydra.sweep.dir=sweep"]
    parent, start = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL), time.perf_counter()
    rows = []
    for mark in (jobs // 10, jobs // 2, jobs - 5):
        while not Path(folder, "sweep", str(mark), "result.json").exists() and parent.poll() is None:
            time.sleep(0.2)
        usage = [f"{parent.memory_info().rss / 2**20:.0f} MiB", str(parent.num_fds())]
        rows.append([str(mark), f"{time.perf_counter() - start:.0f} s", *usage])
    parent.wait()
    passed = sum(Result.load(path).verdict == "pass" for path in folder.glob("sweep/*/result.json"))
    text = table(["Jobs done", "Time", "Parent's memory", "Open files"], rows)
    return f"{text}\n\n{passed} of {jobs} jobs left a passing result."


if __name__ == "__main__":
    write_parts(__doc__, "memory.md", {"memory": memory, "size": size, "sweep": sweep})
