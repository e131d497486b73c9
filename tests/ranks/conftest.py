from collections.abc import Iterator

import pytest

from parallelx.jobs.ranks.launcher import Launcher


@pytest.fixture(scope="package")
def torch_launcher() -> Iterator[Launcher]:
    launcher = Launcher(["torch"])
    yield launcher
    launcher.close()


@pytest.fixture
def launcher() -> Iterator[Launcher]:
    """Imports nothing, so it is cheap to start and to break."""
    launcher = Launcher([])
    yield launcher
    launcher.close()
