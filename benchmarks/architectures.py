"""Runs a tiny twin of every language-model type in transformers on each axis, and writes results/coverage.md."""

import re

import transformers
from grid import fill, machine, parser, run_grid, table, twin

from parallelx.models.structure import language_model_classes
from parallelx.result import Result

LAYOUTS, TRAINING = ("tp2", "pp2", "cp2", "ep2"), ("forward", "train")
MOST_BLOCK_SHARE, MOST_EXPERT_SHARE = 0.65, 0.55
# After a prompt of 8 tokens, these are past a twin's sliding window.
SETTINGS = ["task.max_new_tokens=4", "task.steps=2", "timeout=120"]
NO_EXPERTS = "it has no stacked experts"

# A type's results, by layout and task.
Results = dict[tuple[str, str], Result]


def main() -> None:
    arguments = parser(__doc__, "coverage")
    arguments.add_argument("types", nargs="*", help="only these, and write no results")
    options, classes = arguments.parse_args(), language_model_classes()
    tasks = {
        name: [*TRAINING, "generate"] if getattr(transformers, classes[name]).can_generate() else list(TRAINING)
        for name in options.types or classes
    }

    def run(cells: dict[str, list[tuple[str, str]]]) -> dict[str, Results]:
        jobs = {
            f"{name}/{layout}-{task}": [*twin(name), f"parallel={layout}", f"task={task}", *SETTINGS]
            for name, each in cells.items()
            for layout, task in each
        }
        found = run_grid(jobs, options)
        return {name: {cell: found[f"{name}/{cell[0]}-{cell[1]}"] for cell in each} for name, each in cells.items()}

    # The first job on the expert axis tells whether a type has experts.
    first = run({name: [("ep2", "forward")] for name in tasks})
    has_experts = {name: _has_experts(found["ep2", "forward"]) for name, found in first.items()}
    results = run(
        {
            name: [(layout, task) for task in tasks[name] for layout in LAYOUTS if layout != "ep2" or has_experts[name]]
            for name in tasks
        }
    )
    print(summary := _summary(list(results.values())))
    if not options.types:
        environments = [each.environment for found in results.values() for each in found.values() if each.environment]
        fill("coverage.md", "summary", f"{summary}\n\nMeasured on {machine(environments[0])}.", environments)
        header = ["Type", "tp2", "Share", "Without singles", "pp2", "cp2", "Divided", "ep2", "Generation", "Why not"]
        rows = [_row(name, found) for name, found in results.items()]
        fill("coverage.md", "types", table(header, rows), environments)


def _has_experts(result: Result) -> bool:
    was_planned = result.verdict == "pass" or "expert" in (result.reason or "")
    return was_planned and NO_EXPERTS not in (result.reason or "")


def _summary(types: list[Results]) -> str:
    def count(layout: str, metric: str = "", least: float = 0, most: float = 1) -> int:
        return sum(_passes(each, layout) and least <= _metric(each, layout, metric) <= most for each in types)

    def generating(layout: str) -> str:
        ran = [each[layout, "generate"] for each in types if (layout, "generate") in each]
        return f"{sum(each.verdict == 'pass' for each in ran)} of {len(ran)}"

    mixtures = sum(("ep2", "train") in each for each in types)
    rows = [
        [
            "pass at tp2, with at most 65% of block weights on a rank",
            f"**{count('tp2', 'block_share', most=MOST_BLOCK_SHARE)}**",
        ],
        [
            "the same, counting no layer that is split singly",
            count("tp2", "block_share_without_gathered", most=MOST_BLOCK_SHARE),
        ],
        ["pass at pp2", f"**{count('pp2')}**"],
        ["pass at cp2", f"**{count('cp2')}**"],
        ["the same, with every block wholly on its own half", count("cp2", "divided_block_share", least=1)],
        [
            "pass at ep2, with at most 55% of expert weights on a rank",
            f"**{count('ep2', 'expert_share', most=MOST_EXPERT_SHARE)}** of {mixtures}",
        ],
        *([f"generate at {layout}", generating(layout)] for layout in LAYOUTS),
        ["have any job that gets `fail`", sum(any(job.verdict == "fail" for job in each.values()) for each in types)],
    ]
    return table([f"Of {len(types)} types", "Count"], [[title, str(number)] for title, number in rows])


def _row(name: str, results: Results) -> list[str]:
    def share(layout: str, metric: str) -> str:
        return f"{_metric(results, layout, metric):.0%}" if _passes(results, layout) else ""

    def training(layout: str) -> str:
        return _verdicts({task: each for (at, task), each in results.items() if at == layout and task in TRAINING})

    reasons = [each.reason or "" for each in results.values() if each.verdict != "pass"]
    if _passes(results, "tp2") and _metric(results, "tp2", "block_share") > MOST_BLOCK_SHARE:
        reasons.append("Much of its blocks is not linear layers or stacked experts, and stays whole.")
    return [
        name,
        *(training("tp2"), share("tp2", "block_share"), share("tp2", "block_share_without_gathered")),
        *(training("pp2"), training("cp2"), share("cp2", "divided_block_share"), training("ep2")),
        _verdicts({layout: each for (layout, task), each in results.items() if task == "generate"}),
        re.sub(r"([<>*_`\[\]])", r"\\\1", " ".join(reasons[0].split())[:220]) if reasons else "",
    ]


def _passes(results: Results, layout: str) -> bool:
    return all((layout, task) in results and results[layout, task].verdict == "pass" for task in TRAINING)


def _metric(results: Results, layout: str, key: str) -> float:
    return results[layout, "train"].metrics.get(key, 1.0)


def _verdicts(results: dict[str, Result]) -> str:
    """One word if all agree."""
    verdicts = {each.verdict for each in results.values()}
    return (
        "".join(verdicts) if len(verdicts) < 2 else ", ".join(f"{key} {each.verdict}" for key, each in results.items())
    )


if __name__ == "__main__":
    main()
