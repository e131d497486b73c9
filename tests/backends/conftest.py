from collections.abc import Callable
from pathlib import Path

import pytest

import parallelx
from parallelx.result import Result

Run = Callable[..., Result]


@pytest.fixture
def run(tmp_path: Path) -> Run:
    """Runs a two-layer twin of a model type, under overrides given as one string."""

    def run(model_type: str, overrides: str, **options: str) -> Result:
        twin = f"model=auto model.size=tiny model.dimensions.model_type={model_type} +model.config.num_hidden_layers=2"
        quick = "task.steps=2 task.max_new_tokens=3 wandb.mode=disabled measure.repeats=0 timeout=120"
        return parallelx.run([*f"{twin} {quick} {overrides}".split(), f"hydra.run.dir={tmp_path}"], **options)

    return run
