import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import ckptstore
from ckptstore.cli import main

pytest_plugins = ["tests.servers"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def store(tmp_path):
    """An empty store."""
    return ckptstore.open(tmp_path / "store")


@pytest.fixture
def ckpt(store, tmp_path, monkeypatch):
    """Runs the command line on `store`, in this process, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CKPT_STORE", store.location)

    def run(*args, code=0, input=None):
        result = CliRunner().invoke(main, list(map(str, args)), input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run
