"""Times parallelx and its peers in turn on the same model, data, dtype and cores, and writes results/speed.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from grid import fill, machine, table
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

import parallelx
from parallelx.result import Result
from parallelx.utils.machine import usable_cores

ON_GPU = torch.cuda.is_available()
RANKS, NEW_TOKENS = 2, 32
SIZES = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "eos_token_id": None}
NARROW = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 8192}
MODELS = {
    "llama": {"model_type": "llama", "intermediate_size": 3072, **SIZES},
    "gpt2": {"model_type": "gpt2", "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "eos_token_id": None},
    "long-llama": {"model_type": "llama", "intermediate_size": 1024, "max_position_embeddings": 4096, **NARROW},
    "mixtral": {"model_type": "mixtral", "intermediate_size": 1024, "num_key_value_heads": 8, **NARROW},
}
DECODE = ["task=generate", "task.batch_size=1", f"task.max_new_tokens={NEW_TOKENS}"]
COMPILED = ["task.cache=static", "compile=inductor"]
DECODE += COMPILED * ON_GPU
TRAIN = ["task=train", "task.batch_size=8", "task.seq_len=64", "task.steps=1"]


@dataclass(frozen=True)
class Peer:
    label: str
    engine: str
    # 0 for an engine that torchrun does not start.
    ranks: int = RANKS
    # On CPU, as many cores as this many of our ranks have.
    shares: int = 1


@dataclass
class Case:
    model: str
    title: str
    overrides: list[str]
    peers: list[Peer]
    # Our job with other overrides. One in 16 bits is compared with the same in float32, and not with the peers.
    variants: dict[str, list[str]] = field(default_factory=dict)


WHOLE = Peer("one process on all cores", "plain", ranks=1, shares=RANKS)
ONE_RANK = Peer("one rank", "plain", ranks=1)
TRANSFORMERS, AUTOTP = Peer("transformers' tensor parallelism", "transformers"), Peer("DeepSpeed AutoTP", "autotp")
PIPELINE = Peer("DeepSpeed's pipeline engine", "deepspeed-pipeline")
NATIVE = [] if ON_GPU else [Peer(name, name.lower(), ranks=0, shares=RANKS) for name in ("CTranslate2", "llama.cpp")]
NARROWER = ", bfloat16"
DECODINGS = {
    ", compiled": COMPILED,
    NARROWER: ["dtype=bfloat16"],
    f", compiled{NARROWER}": [*COMPILED, "dtype=bfloat16"],
}
DECODINGS = {} if ON_GPU else DECODINGS


def with_our_kernels(*peers: Peer) -> list[Peer]:
    given = [replace(peer, label=f"{peer.label} with our kernels", engine=f"{peer.engine}+kernels") for peer in peers]
    return [*peers, *given * (not ON_GPU)]


CASES = {
    "decode": Case("llama", "decoding, tp2", [*DECODE, "parallel=tp2"], [*NATIVE, TRANSFORMERS, AUTOTP], DECODINGS),
    "decode-gpt2": Case("gpt2", "decoding, tp2", [*DECODE, "parallel=tp2"], [*NATIVE, WHOLE], DECODINGS),
    # The plain model's step is timed for its count of FLOP.
    "tp2": Case(
        "llama",
        "training, tp2",
        [*TRAIN, "parallel=tp2", "measure.baseline=true"],
        with_our_kernels(TRANSFORMERS, AUTOTP),
    ),
    "pp2": Case(
        "llama",
        "training, pp2",
        [*TRAIN, "parallel=pp2", "parallel.microbatches=8"],
        [PIPELINE, *with_our_kernels(ONE_RANK)],
    ),
    "dp2": Case("llama", "training, dp2", [*TRAIN, "parallel=dp2"], [Peer("plain DDP", "ddp")]),
    "fsdp2": Case("llama", "training, fsdp2", [*TRAIN, "parallel=fsdp2"], [Peer("plain FSDP2", "fsdp2")]),
}


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; the others keep their last figures")
    arguments.add_argument("--dtype", default="bfloat16" if ON_GPU else "float32")
    arguments.add_argument(
        "--repeats", type=int, default=2, help="timed training steps in a round; decoding gets three times as many"
    )
    arguments.add_argument("--rounds", type=int, default=3, help="how often each contender has its turn")
    arguments.add_argument("--folder", type=Path, default=Path("outputs/speed"))
    options = arguments.parse_args()
    for name in options.cases or CASES:
        rows, environment = compare(CASES[name], options, options.folder.absolute() / "jobs" / name)
        print(*(" | ".join(row) for row in rows), sep="\n", flush=True)
        (options.folder / f"{name}.json").write_text(json.dumps({"rows": rows, "environment": environment}))
    measured = [json.loads(path.read_text()) for name in CASES if (path := options.folder / f"{name}.json").exists()]
    rows = [row for case in measured for row in case["rows"]]
    text = table(["Model", "Work", "Our tokens/s", "Against", "Our speed (range)"], rows)
    text += f"\n\nMeasured in {options.dtype} on {machine(environment)}."
    fill("speed.md", "speed", text, [case["environment"] for case in measured])


def compare(case: Case, options: argparse.Namespace, folder: Path) -> tuple[list[list[str]], dict]:
    model, decodes = saved_model(case.model, options.folder.absolute()), "task=generate" in case.overrides
    repeats = options.repeats * (3 if decodes else 1)
    common = ["model=auto", f"model.name_or_path='{model}'", f"dtype={options.dtype}", f"hydra.run.dir='{folder}'"]
    common += ["save_tensors=true", "wandb.mode=disabled", "measure.baseline=false", f"measure.repeats={repeats}"]
    variants = {case.title: []} | {case.title + name: more for name, more in case.variants.items()}
    settings, threads = [model, folder / "tensors.safetensors", options.dtype], usable_cores() // RANKS
    ours: dict[str, list[Result]] = {title: [] for title in variants}
    peers: dict[Peer, list[float]] = {peer: [] for peer in case.peers}
    ceilings = []
    # A shared machine's speed drifts from minute to minute, so each ratio is taken within a round.
    for turn in range(options.rounds):
        # The variants in 16 bits come first, so that those which are compared with the peers run nearest to them.
        for title, more in reversed(variants.items()):
            result = parallelx.run([*common, *case.overrides, *more, f"verify={turn == 0}"])
            if result.succeeded and not result.metrics["timing_valid"]:
                result = parallelx.run([*common, *case.overrides, *more, "verify=false"])
            if not result.succeeded or not result.metrics["timing_valid"]:
                raise SystemExit(f"{title}: {result.reason or 'the ranks had no cores or GPUs to themselves'}")
            ours[title].append(result)
        for peer, times in peers.items():
            arguments = [*settings, threads * peer.shares, repeats, NEW_TOKENS if decodes else 0]
            times.append(statistics.median(time_peer(peer, arguments)))
        if decodes:
            ceilings.append(memory_bandwidth(RANKS))
    rows = []
    for title, results in ours.items():
        seconds = [result.metrics["step_seconds"] for result in results]
        lead = [case.model, title, f"{statistics.median(each.metrics['tokens_per_second'] for each in results):.0f}"]
        rivals = {peer.label: times for peer, times in peers.items()}
        if title.endswith(NARROWER):
            rivals = {"ours in float32": [each.metrics["step_seconds"] for each in ours[title.removesuffix(NARROWER)]]}
        for label, theirs in rivals.items():
            ratios = [their / our for their, our in zip(theirs, seconds, strict=True)]
            rows.append([*lead, label, with_range(ratios, "{:.2f}x")])
        if ceilings and not title.endswith(NARROWER):
            read = bytes_per_token(AutoConfig.from_pretrained(model), options.dtype) * NEW_TOKENS
            shares = [read / our / ceiling for our, ceiling in zip(seconds, ceilings, strict=True)]
            label = f"memory reads at {statistics.median(ceilings) / 1e9:.0f} GB/s"
            rows.append([*lead, label, with_range(shares, "{:.0%}")])
        if shares := [each.metrics["mfu"] for each in results if "mfu" in each.metrics]:
            rows.append([*lead, "peak matmul throughput", with_range(shares, "{:.0%}")])
    return rows, result.environment


def with_range(values: list[float], form: str) -> str:
    return "{} ({} to {})".format(*(form.format(pick(values)) for pick in (statistics.median, min, max)))


def saved_model(name: str, folder: Path) -> Path:
    if not (folder / name / "model.safetensors").exists():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name])).save_pretrained(folder / name)
    return folder / name


def time_peer(peer: Peer, arguments: list[object]) -> list[float]:
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [f"--nproc-per-node={peer.ranks}", Path(__file__).with_name("peer.py"), peer.engine, *arguments]
    if not peer.ranks:
        launch, script = [sys.executable], [Path(__file__).with_name("native_peer.py"), peer.engine, *arguments]
    # DeepSpeed builds its shared-memory op with the ninja beside this Python.
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([*launch, *map(str, script)], capture_output=True, text=True, env=os.environ | path)
    for line in done.stdout.splitlines():
        if line.startswith("seconds "):
            return json.loads(line.removeprefix("seconds "))
    raise SystemExit(f"{peer.label} failed:\n{done.stderr[-6000:]}")


def bytes_per_token(config: PreTrainedConfig, dtype: str) -> int:
    """Every linear layer's weight is read once; of an embedding, only a row."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layers = (module for module in model.modules() if not isinstance(module, torch.nn.Embedding))
    return sum(p.numel() for layer in layers for p in layer.parameters(recurse=False)) * getattr(torch, dtype).itemsize


def memory_bandwidth(ranks: int) -> float:
    """The fastest of several ways to read a gigabyte, with every core or, on CUDA, every rank's GPU."""
    matrix = torch.ones(2**16, 2**12, device="cuda" if ON_GPU else "cpu")
    times = []
    for read in [matrix.sum, lambda: matrix @ matrix[0], lambda: matrix[:, 0].contiguous() @ matrix] * 4:
        start = time.perf_counter()
        read().cpu()
        times.append(time.perf_counter() - start)
    return matrix.nbytes / min(times) * (ranks if ON_GPU else 1)


if __name__ == "__main__":
    main()
