import sys

import pytest

pytest.importorskip("torch")


@pytest.fixture
def loopback(monkeypatch):
    """Keeps the processes of a distributed test on this machine's loopback address."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
