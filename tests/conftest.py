import collections
import gc
import itertools
import os
import signal
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from transformers import CONFIG_MAPPING

import parallelx
from parallelx.jobs.ranks.launcher import get_launcher

os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["PARALLELX_CACHE"] = str(Path(__file__).parents[1] / ".pytest_cache" / "parallelx")
os.environ["WANDB_MODE"] = "offline"
# Idle threads would spin, and take the cores from the other ranks of a test.
os.environ["OMP_WAIT_POLICY"] = "passive"
# A shell starts background commands with Ctrl-C ignored, and the processes of tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    config.addinivalue_line("markers", "sample(*globs): the cases whose ids match stay in CI, and the rest are breadth")
    # A `breadth` case of a `slow` test has both marks, and belongs to the third tier.
    if config.option.markexpr == "slow":
        config.option.markexpr = "slow and not breadth"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Move the cases that a test's `sample` leaves out to the third tier."""
    matches = collections.Counter()
    for item in items:
        if sample := item.get_closest_marker("sample"):
            # pytest gives a long text another id.
            names = [item.callspec.id, *(each for each in item.callspec.params.values() if isinstance(each, str))]
            found = {glob: any(fnmatchcase(name, glob) for name in names) for glob in sample.args}
            matches.update({(item.nodeid.partition("[")[0], glob): int(found[glob]) for glob in found})
            if not any(found.values()):
                item.add_marker(pytest.mark.breadth)
    # Otherwise a renamed case would leave CI in silence.
    stale = [f"{test} has no case {glob!r}" for (test, glob), count in matches.items() if not count]
    if stale and not config.getoption("lf", False) and not any("[" in argument for argument in config.args):
        raise pytest.UsageError(*stale)


def pytest_collection_finish():
    # Otherwise each full collection walks through all of torch and transformers.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _server():
    """Start the ranks' fork server before a test sets HF_HUB_OFFLINE, which huggingface_hub reads only on import."""
    get_launcher()


@pytest.fixture
def job(tmp_path):
    """Runs an untimed job on real ranks. Overrides are separated by spaces."""
    numbers = itertools.count()

    def run(overrides, *more):
        folder = tmp_path / f"job{next(numbers)}"
        defaults = ["wandb.mode=disabled", "measure.repeats=0", "timeout=120", f"hydra.run.dir='{folder}'"]
        return parallelx.run([*defaults, *overrides.split(), *more])

    return run


@pytest.fixture
def tiny(job):
    """The same on a tiny twin. The first word is a preset, or @ and a transformers model type."""

    def run(overrides, *more):
        model, _, rest = overrides.partition(" ")
        if model[0] == "@" and model[1:] not in CONFIG_MAPPING:
            pytest.skip("this transformers lacks the model type")
        chosen = f"model=auto model.dimensions.model_type={model[1:]}" if model[0] == "@" else f"model={model}"
        return job(f"{chosen} model.size=tiny {rest}", *more)

    return run
