"""Measures what a verdict costs: temporary disk, the reference's peak memory, and time beside an earlier commit."""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tarfile
from pathlib import Path

from grid import DOCS, UNTIMED, fill, table

import parallelx
from parallelx.result import Result

MOST_BYTES_A_PARAMETER = 12
LLAMA = "model=llama-7b model.weights=random dtype=bfloat16 task=forward parallel=tp2 reference_memory_gb=4"
BOUNDED = [LLAMA, "model=smollm2 task=train parallel=tp2 reference_memory_gb=1.2"]
TIMED = [f"task={task} dtype={dtype}" for dtype in ("float32", "bfloat16") for task in ("forward", "generate", "train")]
# Each line of input is a job. Like a sweep, it pays for its imports once.
RUN_JOBS = """
import json, sys, parallelx
for line in sys.stdin:
    result = parallelx.run(json.loads(line))
    print(json.dumps([result.verdict, result.metrics["job_seconds"]]), flush=True)
"""


def main() -> int:
    parts = {"disk": disk, "memory": memory, "time": time_beside}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}")
    arguments.add_argument("--commit", default="1d17b4a", help="the commit to be timed beside this tree")
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--folder", type=Path, default=Path("outputs/verdict-cost").absolute())
    options, are_met = arguments.parse_args(), []
    for name in options.parts or parts:
        text, is_met = parts[name](options)
        print(text, flush=True)
        fill("performance.md", f"verdict-{name}", text)
        are_met.append(is_met)
    return int(not all(are_met))


def run(overrides: str, options: argparse.Namespace, verdict: str = "pass") -> Result:
    result = parallelx.run([*UNTIMED, *overrides.split(), f"hydra.run.dir='{options.folder / 'job'}'"])
    if result.verdict != verdict:
        raise SystemExit(f"{overrides}: {result.verdict}, {result.reason}")
    return result


def disk(options: argparse.Namespace) -> tuple[str, bool]:
    metrics = run("model=gpt2 task=train dtype=bfloat16 parallel=tp2", options).metrics
    each = metrics["verdict_temporary_bytes"] / (metrics["model_parameter_bytes"] / 4)
    text = f"Three bfloat16 training steps of GPT-2 at tp2 need {each:.1f} bytes of temporary disk a parameter."
    return text, each <= MOST_BYTES_A_PARAMETER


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


def time_beside(options: argparse.Namespace) -> tuple[str, bool]:
    earlier = options.folder / options.commit
    archive = subprocess.run(["git", "archive", options.commit], cwd=DOCS.parent, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(earlier, filter="data")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", RUN_JOBS], cwd=DOCS.parent, **pipes) as ours,
        subprocess.Popen([sys.executable, "-c", RUN_JOBS], cwd=earlier, **pipes) as theirs,
    ):

        def seconds(overrides: str) -> list[float]:
            job = [*UNTIMED, "model=gpt2", "parallel=tp2", *overrides.split(), f"hydra.run.dir='{options.folder}/job'"]
            return [seconds_of(job, process) for process in (ours, theirs)]

        seconds("model.size=tiny")
        rows, ratios = [], []
        for overrides in TIMED:
            # Another seed is another reference, so no round gets that of the one before.
            pairs = [seconds(f"{overrides} seed={seed}") for seed in range(options.rounds)]
            ratios.append(statistics.median(now / then for now, then in pairs))
            medians = [f"{statistics.median(side):.1f} s" for side in zip(*pairs, strict=True)]
            rows.append([f"`{overrides}`", medians[0]])
            print(*rows[-1], f"against {medians[1]} at {options.commit}: {ratios[-1]:.2f}x", flush=True)
    return table(["GPT-2 at tp2, checked and not timed", "Whole job"], rows), max(ratios) <= 1


def seconds_of(job: list[str], process: subprocess.Popen) -> float:
    print(json.dumps(job), file=process.stdin, flush=True)
    verdict, seconds = json.loads(process.stdout.readline())
    if verdict != "pass":
        raise SystemExit(f"{' '.join(job)}: {verdict}")
    return seconds


if __name__ == "__main__":
    sys.exit(main())
