"""Runs tiny twins of the benchmark presets and of Llama under every layout and task. Exits 1 unless all pass."""

import sys

from grid import parser, run_grid, tally

ENCODERS = "bert albert distilbert roberta electra fnet convbert mobilebert camembert layoutlm".split()  # noqa: SIM905
GENERATORS = ["gpt2", "distilgpt2", "t5-small", "llama-68m"]
LONG_CONTEXT = ["longformer", "reformer", "bigbird"]
LAYOUTS = ["dp2", "fsdp2", "tp2", "pp2", "tp2_pp2", "dp2_tp2_pp2"]


def main() -> int:
    tasks = ["forward", "train", "checkpoint"]
    cells = [(model, task, layout) for model in ENCODERS + GENERATORS for task in tasks for layout in LAYOUTS]
    cells += [(model, task, layout) for model in GENERATORS for task in ("generate", "hybrid") for layout in LAYOUTS]
    cells += [(model, "forward", layout) for model in LONG_CONTEXT for layout in ("dp2", "tp2", "pp2")]
    jobs = {
        f"{model}/{task}-{layout}": [f"model={model}", "model.size=tiny", f"task={task}", f"parallel={layout}"]
        for model, task, layout in cells
    }
    results = run_grid(jobs, parser(__doc__, "layouts").parse_args())
    print(tally(results))
    return int(any(result.verdict != "pass" for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
