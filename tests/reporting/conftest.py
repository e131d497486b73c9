import os

import pytest

from parallelx.jobs.reporting import wandb_run
from tests.reporting.wandb_server import API_KEY, WandbServer


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    """A fresh W&B client with no key and no settings of the user's, which knows only a loopback server."""
    import wandb

    wandb.teardown()
    server, home = WandbServer(), tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("NETRC", str(home / "netrc"))
    monkeypatch.setattr(wandb_run, "_outage", wandb_run._Outage())
    if type(wandb.api).__name__ == "Api":
        # In older clients it outlives the teardown, with its connection to the service that was stopped.
        monkeypatch.setattr(wandb, "api", type(wandb.api)())
    yield server
    wandb.teardown()
    server.close()


@pytest.fixture
def logged_in(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", API_KEY)
    return server
