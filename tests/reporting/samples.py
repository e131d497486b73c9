"""Results as jobs write them."""

from pathlib import Path
from typing import Any

from parallelx.config.schema import Config
from parallelx.result import Check, LayerError, Profile, RankProfile, RankUsage, Result, StageSpan, TrainStep

MARKUP = "<script>document.title='hacked'</script><img src=x onerror=\"document.title='hacked'\">[bold red]x[/]\x1b[2J"
PROFILE = Profile(
    1.0,
    [RankProfile(0, 0, products=0.9, waiting=0.1), RankProfile(1, 1, products=0.5, waiting=0.5)],
    [StageSpan(0, "forward", 0, 0, 0, 0.3), StageSpan(1, "backward", 1, 0, 0.4, 0.2)],
    "The largest overhead, 20% of the step, comes from stage 0.",
)


def make_result(
    verdict: str = "pass",
    *,
    model: str = "gpt2",
    task: str = "generate",
    step_seconds: float = 0.5,
    metrics: dict[str, Any] | None = None,
    config: dict[str, Any] | None = None,
    **parallel: Any,
) -> Result:
    settings = Config.model_validate(
        {
            "model": {"name": model},
            "task": {"name": task, "batch_size": 4, "seq_len": 32},
            "parallel": parallel,
            "backend": {"name": "torch"},
            **(config or {}),
        }
    )
    result = Result(verdict, config=settings.model_dump())
    result.environment = {"versions": {"torch": "2.13.0"}, "devices": ["Xeon 8375C"], "cores": 4, "commit": "1a2b3c4"}
    if verdict in ("error", "unsupported"):
        result.reason = "rank 1 ran out of memory." if verdict == "error" else "This backend has no plan for the model."
        result.traceback = "Traceback (most recent call last):\n  MemoryError" if verdict == "error" else None
        return result

    ranks = settings.parallel.world_size
    held = 500 * 2**20 // (settings.parallel.tensor * settings.parallel.pipeline)
    result.work = f"{model}-{task}-{settings.dtype}"
    result.ranks = [RankUsage(rank, "cpu", held, held + 300 * 2**20) for rank in range(ranks)]
    result.metrics = {
        "tokens_per_second": 20 / step_seconds,
        "step_seconds": step_seconds,
        "step_seconds_min": step_seconds * 0.99,
        "step_seconds_max": step_seconds * 1.01,
        "step_seconds_spread": step_seconds * 0.01,
        "repeats": 5,
        "speedup": 1 / step_seconds,
        "reference_step_seconds": 1.0,
        "reference_tokens_per_second": 20.0,
        "reference_peak_memory_bytes": 800 * 2**20,
        "peak_memory_bytes": held + 300 * 2**20,
        "model_parameter_bytes": 500 * 2**20,
        "timing_valid": True,
        **(metrics or {}),
    }
    result.checks = [Check("logits", True, 2.1e-7, 1.6e-6), Check("replicas agree", True, 0, 0)]
    if task == "generate":
        result.output = {"prompts": ["Hello,"], "text": [" I am a model."], "token_ids": [[1, 2, 3]]}
    if task == "train":
        drift = 0.03 if verdict == "fail" else 0
        result.steps = [
            TrainStep(step, 4 * 0.9**step + drift * step, 1.5, 40.0, 4 * 0.9**step, 1.5, 20.0) for step in range(10)
        ]
        result.output = {"losses": [step.loss for step in result.steps]}
    if verdict == "fail":
        result.reason = "The logits differ from the reference's, first at h.3.mlp."
        result.checks[0] = Check("logits", False, 1.4e-2, 1.6e-6, "h.3.mlp", "8750 times the limit")
        result.layers = [
            LayerError(f"h.{block}.{part}", 2e-7 if (block, part) < (3, "mlp") else 2e-3 * block, 1.6e-6)
            for block in range(8)
            for part in ("attn", "mlp")
        ]
    return result


def tuned(loss, verdict="pass", *, lr=0.001, r=8, seed=0, swept=("task.lr", "seed"), **options) -> Result:
    """A fine-tuning run of a sweep, whose evaluation loss ends at `loss`."""
    config = {
        "task": {"name": "finetune", "lr": lr},
        "adapter": {"name": "lora", "r": r},
        "data": {"name": "text", "path": "train.jsonl", "eval_path": "eval.jsonl"},
        "sweep": {"swept": list(swept)},
        "seed": seed,
    }
    result = make_result(verdict, task="finetune", config=config, **options)
    result.command = ["task=finetune", f"task.lr={lr}", f"adapter.r={r}", f"seed={seed}"]
    result.work = result.work and " ".join(result.command)
    result.metrics |= {"eval_loss": loss, "eval_checksum": 7}
    result.steps = [TrainStep(0, None, None, eval_loss=4.0), TrainStep(1, 3.9, 1.5, eval_loss=loss)]
    result.output = {"eval_steps": [0, 1], "eval_losses": [4.0, loss]}
    return result


def tuning_sweep() -> list[Result]:
    """Rate, rank and two seeds. The last job is the best."""
    losses = {(0.001, 4): (3.5, 3.6), (0.001, 8): (3.2, 3.3), (0.01, 4): (2.5, 3.1), (0.01, 8): (2.1, 2.0)}
    return [
        tuned(loss, lr=lr, r=r, seed=seed, swept=["task.lr", "adapter.r", "seed"])
        for (lr, r), pair in losses.items()
        for seed, loss in enumerate(pair)
    ]


def save_all(folder: Path, results: list[Result]) -> list[Result]:
    for index, result in enumerate(results):
        (folder / str(index)).mkdir(parents=True)
        result.save(folder / str(index))
    return results
