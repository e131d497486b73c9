"""Runs correct jobs over many seeds, models, dtypes, layouts and tasks. Exits 1 on any fail or error."""

import random
import sys

from grid import fill, parser, run_grid, tally, twin

MODELS = ["gpt2", "bert", "t5", "llama", "qwen3", "phi3", "opt", "bloom", "bart"]
DTYPES = ["float32", "bfloat16", "float16", "float64"]
MIXTURES = ["mixtral", "qwen3_moe", "olmoe", "qwen2_moe", "deepseek_v3", "granitemoe", "gpt_oss"]


def job(seed: int) -> tuple[str, list[str]]:
    """Of each ten seeds, one is a long run and three are mixtures of experts in 16 bits."""
    draw = random.Random(seed)
    is_long, is_mixture = seed % 10 == 0, seed % 10 in (1, 4, 7)
    models = MIXTURES if is_mixture else MODELS
    model = draw.choice([*models, "mixtral"] if is_long else models)
    dtype = draw.choice(DTYPES[1:3] if is_mixture else DTYPES)
    tasks = ["forward", "train"] if model == "bert" else ["forward", "train", "generate", "hybrid"]
    task = "train" if is_long else draw.choice(tasks)
    layout = draw.choice(["tp2", "tp2", "pp2", "dp2", "fsdp2"])
    settings = [f"seed={seed}", f"dtype={dtype}", f"task={task}", f"parallel={layout}"]
    settings.append(f"task.sample={draw.random() < 0.3}")
    if is_long:
        settings += [f"task.steps={draw.randint(50, 200)}", f"task.lr={draw.choice([1e-3, 3e-3, 1e-2])}"]
    return f"{seed}-{model}-{dtype}-{task}-{layout}", [*twin(model), *settings]


def main() -> int:
    arguments = parser(__doc__, "false-alarms")
    arguments.add_argument("--jobs", type=int, default=500)
    arguments.add_argument("--first-seed", type=int, default=10001)
    options = arguments.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.jobs)
    jobs = dict(map(job, seeds))
    results = run_grid(jobs, options)
    closest = max(
        (check.error / check.limit, name, check.name)
        for name, result in results.items()
        for check in result.checks
        if check.limit and check.error is not None and not check.name.startswith("sharding")
    )
    mixtures = sum(name.split("-")[1] in MIXTURES and "16-" in name for name in jobs)
    long = sum(len(result.steps) >= 50 for result in results.values())
    text = (
        f"{tally(results)}, on seeds {seeds[0]} to {seeds[-1]}. Of them {mixtures} are 16-bit mixtures of experts, and "
        f"{long} run 50 to 200 steps.\nThe check closest to its tolerance, at {closest[0]:.0%}, was `{closest[2]}` in "
        f"`{closest[1]}`."
    )
    others = [f"- `{name}`: {result.reason}" for name, result in results.items() if result.verdict != "pass"]
    print(text)
    if others:
        text = "\n".join([text, "", *others])
    fill("faults.md", "false alarms", text, [result.environment for result in results.values()])
    return int(any(result.verdict in ("fail", "error") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
