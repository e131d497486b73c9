"""Times parallelx and its peers in turn on the same model, data, dtype and cores, and writes docs/performance.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from grid import fill, machine, table
from transformers import AutoConfig, AutoModelForCausalLM

import parallelx
from parallelx.cores import usable_cores

ON_GPU = torch.cuda.is_available()
RANKS, NEW_TOKENS = 2, 32
SIZES = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "eos_token_id": None}
MODELS = {
    "llama": {"model_type": "llama", "intermediate_size": 3072, **SIZES},
    "gpt2": {"model_type": "gpt2", "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "eos_token_id": None},
}
DECODE = ["task=generate", "task.batch_size=1", f"task.max_new_tokens={NEW_TOKENS}"]
DECODE += ["task.cache=static", "compile=inductor", "compile.mode=reduce-overhead"] * ON_GPU
TRAIN = ["task=train", "task.batch_size=8", "task.seq_len=64", "task.steps=1"]


@dataclass(frozen=True)
class Peer:
    label: str
    engine: str
    ranks: int = RANKS
    # On CPU, as many cores as this many of our ranks have.
    shares: int = 1


@dataclass
class Case:
    model: str
    title: str
    overrides: list[str]
    # Each peer, with the speed-up over it that is aimed for.
    peers: dict[Peer, float | None] = field(default_factory=dict)


WHOLE = Peer("one process on all cores", "plain", ranks=1, shares=RANKS)
ONE_RANK = Peer("one rank", "plain", ranks=1)
TRANSFORMERS, AUTOTP = Peer("transformers' tensor parallelism", "transformers"), Peer("DeepSpeed AutoTP", "autotp")
PIPELINE = Peer("DeepSpeed's pipeline engine", "deepspeed-pipeline")
CASES = {
    "decode": Case("llama", "decoding, tp2", [*DECODE, "parallel=tp2"], {TRANSFORMERS: 3, AUTOTP: 1.4, WHOLE: 1.6}),
    "decode-gpt2": Case("gpt2", "decoding, tp2", [*DECODE, "parallel=tp2"], {WHOLE: 1.6}),
    "tp2": Case("llama", "training, tp2", [*TRAIN, "parallel=tp2"], {TRANSFORMERS: 1.15, AUTOTP: 1.15}),
    "pp2": Case(
        "llama", "training, pp2", [*TRAIN, "parallel=pp2", "parallel.microbatches=8"], {PIPELINE: 1.1, ONE_RANK: 1.6}
    ),
    "dp2": Case("llama", "training, dp2", [*TRAIN, "parallel=dp2"], {Peer("plain DDP", "ddp"): 0.97}),
    "fsdp2": Case("llama", "training, fsdp2", [*TRAIN, "parallel=fsdp2"], {Peer("plain FSDP2", "fsdp2"): 0.97}),
}


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; the docs are then left alone")
    arguments.add_argument("--dtype", default="bfloat16" if ON_GPU else "float32")
    arguments.add_argument(
        "--repeats", type=int, default=3, help="timed training steps; decoding gets three times as many"
    )
    arguments.add_argument("--folder", type=Path, default=Path("outputs/speed"))
    options = arguments.parse_args()
    rows = []
    for name in options.cases or CASES:
        case, folder = CASES[name], options.folder.absolute()
        model, decodes = saved_model(case.model, folder), "task=generate" in case.overrides
        repeats = options.repeats * (3 if decodes else 1)
        ours = parallelx.run(
            [
                *["model=auto", f"model.name_or_path='{model}'", f"dtype={options.dtype}", *case.overrides],
                *["save_tensors=true", "wandb.mode=disabled", "measure.baseline=false", f"measure.repeats={repeats}"],
                f"hydra.run.dir='{folder / 'jobs' / name}'",
            ]
        )
        if ours.verdict != "pass" or not ours.metrics["timing_valid"]:
            raise SystemExit(f"{name}: {ours.reason or 'the ranks outnumber the devices, so there is nothing to time'}")
        seconds, fastest, slowest = (ours.metrics[f"step_seconds{end}"] for end in ("", "_min", "_max"))
        lead = [case.model, case.title, f"{ours.metrics['tokens_per_second']:.0f}"]
        for peer, target in case.peers.items():
            settings = [model, ours.folder / "tensors.safetensors", options.dtype]
            theirs = time_peer(peer, [*settings, usable_cores() // RANKS * peer.shares, repeats, NEW_TOKENS * decodes])
            spread = f"{min(theirs) / slowest:.2f} to {max(theirs) / fastest:.2f}"
            ratio = f"{statistics.median(theirs) / seconds:.2f}x ({spread})"
            rows.append([*lead, peer.label, ratio, f"{target}x"])
            print(*rows[-1], sep=" | ", flush=True)
        if decodes:
            read, ceiling = bytes_per_token(model, options.dtype) * NEW_TOKENS / seconds, memory_bandwidth()
            rows.append([*lead, f"memory reads at {ceiling / 1e9:.0f} GB/s", f"{read / ceiling:.0%}", "65%"])
            print(*rows[-1], sep=" | ", flush=True)
    if not options.cases:
        text = table(["Model", "Work", "Our tokens/s", "Against", "Our speed (range)", "Target"], rows)
        fill("performance.md", "speed", f"{text}\n\nMeasured in {options.dtype} on {machine(ours.environment)}.")


def saved_model(name: str, folder: Path) -> Path:
    if not (folder / name / "model.safetensors").exists():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name])).save_pretrained(folder / name)
    return folder / name


def time_peer(peer: Peer, arguments: list[object]) -> list[float]:
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [f"--nproc-per-node={peer.ranks}", Path(__file__).with_name("peer.py"), peer.engine, *arguments]
    # DeepSpeed builds its shared-memory op with the ninja beside this Python.
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([*launch, *map(str, script)], capture_output=True, text=True, env=os.environ | path)
    for line in done.stdout.splitlines():
        if line.startswith("seconds "):
            return json.loads(line.removeprefix("seconds "))
    raise SystemExit(f"{peer.label} failed:\n{done.stderr[-6000:]}")


def bytes_per_token(folder: Path, dtype: str) -> int:
    """Every linear layer's weight is read once; of an embedding, only a row."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    layers = (module for module in model.modules() if not isinstance(module, torch.nn.Embedding))
    return sum(p.numel() for layer in layers for p in layer.parameters(recurse=False)) * getattr(torch, dtype).itemsize


def memory_bandwidth() -> float:
    """The fastest of several ways to read a gigabyte, with every core or, on CUDA, every rank's GPU."""
    matrix = torch.ones(2**16, 2**12, device="cuda" if ON_GPU else "cpu")
    times = []
    for read in [matrix.sum, lambda: matrix @ matrix[0], lambda: matrix[:, 0].contiguous() @ matrix] * 4:
        start = time.perf_counter()
        read().cpu()
        times.append(time.perf_counter() - start)
    return matrix.nbytes / min(times) * (RANKS if ON_GPU else 1)


if __name__ == "__main__":
    main()
