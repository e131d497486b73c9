"""Runs correct jobs over many seeds, models, dtypes, layouts and tasks. Exits 1 on any fail or error."""

import random
import sys

from grid import fill, parser, run_grid, tally, twin

MODELS = ["gpt2", "bert", "t5", "llama", "qwen3", "phi3", "opt", "bloom", "bart"]
DTYPES = ["float32", "bfloat16", "float16", "float64"]


def main() -> int:
    arguments = parser(__doc__, "false-alarms")
    arguments.add_argument("--jobs", type=int, default=120)
    options = arguments.parse_args()
    jobs = {}
    for seed in range(options.jobs):
        model, dtype, draw = MODELS[seed % len(MODELS)], DTYPES[seed % len(DTYPES)], random.Random(seed)
        task = draw.choice(["forward", "train"] + ["generate", "generate", "hybrid"] * (model != "bert"))
        layout = draw.choice(["tp2", "tp2", "pp2", "dp2", "fsdp2"])
        settings = [f"seed={seed}", f"dtype={dtype}", f"task={task}", f"parallel={layout}"]
        jobs[f"{seed}-{model}-{dtype}-{task}-{layout}"] = [
            *twin(model),
            *settings,
            f"task.sample={draw.random() < 0.3}",
        ]
    results = run_grid(jobs, options)
    closest = max(
        (check.error / check.limit, name, check.name)
        for name, result in results.items()
        for check in result.checks
        if check.limit and check.error is not None and not check.name.startswith("sharding")
    )
    text = (
        f"{tally(results)}. The check closest to its limit, at {closest[0]:.0%}, was `{closest[2]}` in `{closest[1]}`."
    )
    others = [f"- `{name}`: {result.reason}" for name, result in results.items() if result.verdict != "pass"]
    print(text)
    fill("verdict.md", "false alarms", "\n".join([text, *[""] * bool(others), *others]))
    return int(any(result.verdict in ("fail", "error") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
