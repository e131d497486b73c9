"""Runs a tiny twin of every language-model type in transformers at tp2 and pp2, and writes docs/coverage.md."""

import argparse
import collections
import re

import transformers
from grid import fill, machine, parser, run_grid, table, twin

from parallelx.models.catalogue import language_model_classes
from parallelx.result import Result

LAYOUTS, TASKS = ("tp2", "pp2"), ("forward", "train")
MOST_BLOCK_SHARE = 0.65
# After a prompt of 8 tokens, these are past a twin's sliding window.
NEW_TOKENS = 4


def main() -> None:
    arguments = parser(__doc__, "coverage")
    arguments.add_argument("types", nargs="*", help="only these, and leave the docs alone")
    arguments.add_argument(
        "--task", choices=TABLES, help="run and write only the table of this task; train includes forward"
    )
    options = arguments.parse_args()
    types = options.types or list(language_model_classes())
    for name in [options.task] if options.task else TABLES:
        TABLES[name](types, options)


def training_table(types: list[str], options: argparse.Namespace) -> None:
    """Forward and train, with how much of the blocks a tensor rank holds."""
    jobs = {
        f"{name}/{layout}-{task}": [*twin(name), f"parallel={layout}", f"task={task}", "task.steps=2", "timeout=120"]
        for name in types
        for task in TASKS
        for layout in LAYOUTS
    }
    results = run_grid(jobs, options)
    rows, counts = [], {"tp2": 0, "tp2 together": 0, "pp2": 0}
    for name in types:
        tensor, pipeline = ([results[f"{name}/{layout}-{task}"] for task in TASKS] for layout in LAYOUTS)
        share, together = (_share(tensor, key) for key in ("block_share", "block_share_without_gathered"))
        counts["tp2"] += _passes(tensor) and share <= MOST_BLOCK_SHARE
        counts["tp2 together"] += _passes(tensor) and together <= MOST_BLOCK_SHARE
        counts["pp2"] += _passes(pipeline)
        reasons = [result.reason or "" for result in tensor + pipeline if result.verdict != "pass"]
        if _passes(tensor) and share > MOST_BLOCK_SHARE:
            reasons.append("Much of its blocks is not linear layers or stacked experts, and stays whole.")
        shares = [f"{value:.0%}" if _passes(tensor) else "" for value in (share, together)]
        rows.append([name, _verdicts(tensor), *shares, _verdicts(pipeline), _plain_text(reasons[0]) if reasons else ""])
    summary = table(
        [f"Of {len(types)} types", "Count"],
        [
            ["pass both tasks at tp2, with at most 65% of block weights on a rank", f"**{counts['tp2']}**"],
            ["the same, counting no layer that is split singly", str(counts["tp2 together"])],
            ["pass both tasks at pp2", f"**{counts['pp2']}**"],
        ],
    )
    print(summary)
    if not options.types:
        fill("coverage.md", "summary", f"{summary}\n\n{_measured_on(results)}")
        fill("coverage.md", "types", table(["Type", "tp2", "Share", "Without singles", "pp2", "Why not"], rows))


def generation_table(types: list[str], options: argparse.Namespace) -> None:
    """Greedy generation, for the types whose class can generate."""
    classes = language_model_classes()
    types = [name for name in types if getattr(transformers, classes[name]).can_generate()]
    task = ["task=generate", f"task.max_new_tokens={NEW_TOKENS}", "timeout=120"]
    jobs = {
        f"{name}/{layout}-generate": [*twin(name), f"parallel={layout}", *task] for name in types for layout in LAYOUTS
    }
    results = run_grid(jobs, options)
    by_type = {name: [results[f"{name}/{layout}-generate"] for layout in LAYOUTS] for name in types}
    counts = [collections.Counter(both[at].verdict for both in by_type.values()) for at in range(len(LAYOUTS))]
    summary = table(
        [f"Of {len(types)} types that generate", *LAYOUTS],
        [[verdict, *(str(count[verdict]) for count in counts)] for verdict in ("pass", "unsupported", "fail", "error")],
    )
    print(summary)
    if options.types:
        return
    rows = [
        [name, *(result.verdict for result in both), _plain_text(next((r.reason for r in both if r.reason), ""))]
        for name, both in by_type.items()
    ]
    fill("coverage.md", "generation summary", f"{summary}\n\n{_measured_on(results)}")
    fill("coverage.md", "generation types", table(["Type", *LAYOUTS, "Why not"], rows))


TABLES = {"train": training_table, "generate": generation_table}


def _measured_on(results: dict[str, Result]) -> str:
    return f"Measured on {machine(next(result.environment for result in results.values() if result.environment))}."


def _passes(results: list[Result]) -> bool:
    return all(result.verdict == "pass" for result in results)


def _share(results: list[Result], key: str) -> float:
    return max(result.metrics.get(key, 1.0) for result in results)


def _verdicts(results: list[Result]) -> str:
    verdicts = [result.verdict for result in results]
    return verdicts[0] if len(set(verdicts)) == 1 else ", ".join(map(" ".join, zip(TASKS, verdicts, strict=True)))


def _plain_text(reason: str) -> str:
    return re.sub(r"([<>*_`\[\]])", r"\\\1", " ".join(reason.split())[:220])


if __name__ == "__main__":
    main()
