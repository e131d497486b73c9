"""These tests run on the machine's GPUs if it has any, and otherwise on the simulated device."""

import pytest
import torch

from parallelx.jobs.ranks import launcher
from parallelx.jobs.ranks.hosts import STARTUP_MODULES
from tests.simulated import SITE
from tests.simulated.ledger import join_machine


@pytest.fixture(scope="session")
def simulated_launcher():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SITE)
        started = launcher.Launcher(STARTUP_MODULES)
    yield started
    started.close()


@pytest.fixture
def simulated(simulated_launcher, monkeypatch):
    """Gives the test's jobs and ranks the simulated device, with one for each rank."""
    monkeypatch.syspath_prepend(SITE)
    # A job's processes get this one's environment, and with it the same GPUs.
    join_machine()
    monkeypatch.setattr(launcher, "_launcher", simulated_launcher)


@pytest.fixture
def gpus(request):
    """How many GPUs the test's ranks have. With fewer than ranks, they share."""
    if torch.cuda.is_available():
        return torch.cuda.device_count()
    request.getfixturevalue("simulated")
    return 1000
