"""Memory and speed on the context, sequence and expert axes, and every pair of axes under the verdict."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import memory_prediction
import torch
from grid import ROOT, machine, run_grid, table, tally, twin, write_parts
from speed import ONE_RANK, Peer, saved_model, time_peer, with_range

import parallelx
from parallelx import Layout

ROUNDS = 3
LLAMA = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6}
LLAMA |= {"num_attention_heads": 8, "vocab_size": 8192, "max_position_embeddings": 8192}
GPT2 = {"model_type": "gpt2", "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
TWINS = {"llama": False, "gemma2": False, "mixtral": True, "deepseek_v3": True, "qwen3_next": True, "t5": False}
PAIRS = ["dp2_cp2", "cp2_tp2", "cp2_pp2", "cp2_tp2_sp", "fsdp2_tp2_sp", "tp2_sp_pp2", "dp2_tp2", "dp2_pp2", "tp2_pp2"]
EXPERT_PAIRS = ["fsdp4_ep2", "cp2_ep2", "ep2_tp2", "ep2_tp2_sp", "ep2_pp2"]


def overrides(name: str) -> list[str]:
    return [
        f"parallel.{key}={value}" for key, value in Layout.from_name(name).model_dump(exclude_defaults=True).items()
    ]


def added_bytes(layout: str, config: dict, rows: int, length: int) -> int:
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [Path(__file__).with_name("activations.py"), layout, json.dumps(config), rows, length]
    # Otherwise the peak depends on what the allocator happens to keep.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**17), "PYTHONPATH": str(ROOT)}
    command = [*launch, f"--nproc-per-node={Layout.from_name(layout).world_size}", *map(str, script)]
    printed = subprocess.check_output(command, text=True, env=environment)
    return int(printed.rpartition("bytes ")[2])


def activations(_folder: Path) -> str:
    cases = [
        ("Llama with 8 key heads", LLAMA | {"num_key_value_heads": 8}, (1, 8192), ["cp2", "cp4"]),
        ("Llama with 2 key heads", LLAMA | {"num_key_value_heads": 2}, (1, 8192), ["cp4"]),
        ("GPT-2", GPT2, (4, 1024), ["tp2", "tp2_sp"]),
    ]
    rows = []
    for name, config, shape, layouts in cases:
        work, whole = "{}, {} x {:,} tokens".format(name, *shape), added_bytes("single", config, *shape)
        for layout in layouts:
            size = added_bytes(layout, config, *shape)
            rows.append([work, f"`{layout}`", f"{size / 2**20:,.0f}", f"{size / whole:.0%} of one rank's"])
            print(rows[-1], flush=True)
    return table(["Work", "Layout", "MiB", "Share"], rows)


def predictions(folder: Path) -> str:
    llama = ["model=auto model.weights=random", *(f"model.dimensions.{key}={value}" for key, value in LLAMA.items())]
    llama = " ".join([*llama, "task.batch_size=1 task.seq_len=8192"])
    mixture = f"model={saved_model('mixtral', folder)} task.batch_size=8 task.seq_len=128"
    gpt2 = "model=gpt2 task.batch_size=4 task.seq_len=1024"
    cases = [("Llama", llama, "cp2"), ("Llama", llama, "cp4"), ("GPT-2", gpt2, "tp2"), ("GPT-2", gpt2, "tp2_sp")]
    rows = [
        [name, f"`{layout}`", *memory_prediction.compare(" ".join([job, "task=train", *overrides(layout)]))[0][1:]]
        for name, job, layout in [*cases, ("Mixtral", mixture, "ep2")]
    ]
    return table(["Model", "Layout", "Predicted MiB", "Measured MiB", "Error"], rows)


def one_thread(_model: object) -> None:
    torch.set_num_threads(1)


def speed(folder: Path) -> str:
    """A ratio is taken within each round, since a shared machine's speed drifts."""
    transformers = Peer("transformers' expert parallelism", "transformers-experts")
    cases = [
        ("long-llama", "cp2", "task.batch_size=1 task.seq_len=4096", ["single", ONE_RANK]),
        ("mixtral", "ep2", "task.batch_size=8 task.seq_len=128", ["fsdp2", transformers]),
    ]
    rows, environments = [], []
    for name, layout, shape, rivals in cases:
        model, run = saved_model(name, folder), folder / f"{name}-job"
        job = [f"model={model}", "task=train", "task.steps=1", *shape.split(), f"hydra.run.dir={run}"]
        job += ["save_tensors=true", "wandb.mode=disabled", "measure.baseline=false", "measure.repeats=2"]

        def seconds(rival: str | Peer, verify: bool = False, job: list = job, files: tuple = (model, run)) -> float:
            if isinstance(rival, Peer):
                return statistics.median(
                    time_peer(rival, [files[0], files[1] / "tensors.safetensors", "float32", 1, 2, 0])
                )
            # One rank gets one core, as each of two does.
            one_core = ["patch=axes.one_thread"] if rival == "single" else []
            result = parallelx.run([*job, *overrides(rival), *one_core, f"verify={verify}"])
            if not result.succeeded:
                raise SystemExit(result.reason)
            environments.append(result.environment)
            return result.metrics["step_seconds"]

        rounds = [[seconds(layout, turn == 0), *map(seconds, rivals)] for turn in range(ROUNDS)]
        for at, rival in enumerate(rivals, 1):
            label = (
                rival.label.replace("one rank", "the unsplit model on one core")
                if isinstance(rival, Peer)
                else f"`{rival}`"
            )
            ratios = with_range([each[at] / each[0] for each in rounds], "{:.2f}x")
            rows.append([name, f"`{layout}`", f"{statistics.median(each[0] for each in rounds):.2f}", label, ratios])
    header = ["Model", "Layout", "Step, s", "Against", "Our speed (range)"]
    return f"{table(header, rows)}\n\nMeasured in float32 on {machine(environments[0])}."


def pairs(folder: Path) -> str:
    layouts = {model: PAIRS + EXPERT_PAIRS * has_experts for model, has_experts in TWINS.items()}
    layouts["mixtral"] += ["fsdp2_cp2_ep2_tp2_sp_pp2"]
    jobs = {
        f"{model}/{layout}-{task}": [
            *twin(model),
            *overrides(layout),
            f"task={task}",
            "task.steps=2",
            "task.seq_len=15",
        ]
        for model in TWINS
        for task in ("train", "checkpoint")
        for layout in layouts[model]
    }
    results = run_grid(jobs, argparse.Namespace(folder=folder, workers=2, retry=False))
    return " ".join(
        [f"{tally(results)}.", *(f"{name}: {each.reason}" for name, each in results.items() if each.verdict != "pass")]
    )


if __name__ == "__main__":
    parts = {"activations": activations, "predictions": predictions, "speed": speed, "pairs": pairs}
    write_parts(__doc__, "axes.md", parts)
