"""Runs every task on every backend over tiny twins, and writes results/backends.md.

python benchmarks/backends.py run [model_type ...]     # skips the jobs that already have a result
python benchmarks/backends.py tables
"""

import argparse
import collections
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from grid import fill, table

from parallelx.api.run import run_config
from parallelx.config.compose import compose
from parallelx.config.schema import Config
from parallelx.result import FILE_NAME, Result

ROOT = Path(__file__).resolve().parents[1]
TASKS = ("forward", "generate", "train", "hybrid", "checkpoint")
BACKENDS = ("torch", "transformers", "deepspeed", "deepspeed_hybrid")
LAYOUTS = {
    "single": ["parallel=single"],
    "dp2": ["parallel=dp2"],
    "fsdp2": ["parallel=fsdp2"],
    "tp2": ["parallel=tp2"],
    "pp2": ["parallel=pp2"],
}
# This one runs on every backend, layout and task.
GRID_MODEL = "qwen2"
# The others run each backend and task on the layouts where that engine has most to get wrong.
SURVEY = {
    "torch": {"tp2": ("generate", "train"), "pp2": ("forward", "hybrid"), "fsdp2": ("checkpoint",)},
    "transformers": {"tp2": ("train", "checkpoint"), "pp2": ("forward", "generate"), "fsdp2": ("hybrid",)},
    "deepspeed": {"tp2": ("generate", "train", "checkpoint"), "pp2": ("forward",), "fsdp2": ("hybrid",)},
    "deepspeed_hybrid": {"dp2": TASKS},
}
MODELS = (
    *(GRID_MODEL, "llama", "gpt2", "bert", "t5", "gpt_neox", "qwen3", "gemma2", "phi3", "mixtral"),
    *("opt", "bloom", "falcon", "phi", "olmo2", "granite", "starcoder2", "mistral", "gptj", "cohere"),
)
QUICK = ("task.steps=2", "task.max_new_tokens=3", "measure.repeats=0", "wandb.mode=disabled", "timeout=120")


class Case(NamedTuple):
    model: str
    backend: str
    layout: str
    task: str

    def folder(self, outputs: Path) -> Path:
        return outputs / "-".join(re.sub(r"\W", "_", part) for part in self)

    def config(self) -> Config:
        config = _composed(self.backend, self.layout, self.task).model_copy(deep=True)
        config.model.dimensions = {"model_type": self.model}
        # T5 counts its decoder's layers apart, and cannot generate with fewer in its encoder.
        config.model.config = {} if self.model == "t5" else {"num_hidden_layers": 2}
        return config


@functools.cache
def _composed(backend: str, layout: str, task: str) -> Config:
    """Hydra takes longer to compose a config than many of these jobs take to run."""
    twin = ["model=auto", "model.size=tiny", f"model.dimensions.model_type={GRID_MODEL}"]
    return compose([*twin, f"backend={backend}", *LAYOUTS[layout], f"task={task}", *QUICK])[0]


def cases(model: str) -> Iterator[Case]:
    for backend in BACKENDS:
        for layout, tasks in (dict.fromkeys(LAYOUTS, TASKS) if model == GRID_MODEL else SURVEY[backend]).items():
            yield from (Case(model, backend, layout, task) for task in tasks)


def run(models: list[str], backends: list[str], outputs: Path) -> None:
    for case in (case for model in models for case in cases(model) if case.backend in backends):
        if not (case.folder(outputs) / FILE_NAME).exists():
            result = run_config(case.config(), case.folder(outputs))
            print(f"{result.verdict:11} {' '.join(case)}  {result.reason or ''}", flush=True)


def write_tables(outputs: Path) -> None:
    done = [case for model in MODELS for case in cases(model) if (case.folder(outputs) / FILE_NAME).exists()]
    results = {case: Result.load(case.folder(outputs)) for case in done}
    verdicts = {case: result.verdict for case, result in results.items()}

    def cell(*case: str) -> str:
        verdict = verdicts.get(Case(*case), "not run")
        return {"unsupported": "-", "fail": "**fail**", "error": "**error**"}.get(verdict, verdict)

    grid = [
        [backend, layout, *(cell(GRID_MODEL, backend, layout, task) for task in TASKS)]
        for backend in BACKENDS
        for layout in LAYOUTS
    ]
    survey = []
    for backend, layouts in SURVEY.items():
        columns = [(layout, task) for layout, tasks in layouts.items() for task in tasks]
        rows = [[model, *(cell(model, backend, *column) for column in columns)] for model in MODELS]
        survey.append(f"## backend={backend}\n\n{table(['model', *map(' '.join, columns)], rows)}")
    counts = ", ".join(f"{count} {name}" for name, count in collections.Counter(verdicts.values()).most_common())
    environments = [result.environment for result in results.values()]
    fill("backends.md", "grid", table(["backend", "layout", *TASKS], grid), environments)
    text = "\n\n".join([f"{len(verdicts)} jobs, with those on Qwen2: {counts}.", *survey])
    fill("backends.md", "survey", text, environments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["run", "tables"])
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--outputs", type=Path, default=ROOT / "outputs" / "backends")
    arguments = parser.parse_args()
    if arguments.action == "run":
        run(arguments.models, arguments.backends, arguments.outputs)
    else:
        write_tables(arguments.outputs)


if __name__ == "__main__":
    main()
