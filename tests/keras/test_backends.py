import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_recording_and_reloading_on_another_backend(ckpt, monkeypatch, capfd, backend):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    monkeypatch.setenv("PYTHONPATH", str(HERE.parents[1]))
    ckpt("record", "--every", "1", "--", sys.executable, str(HERE / "on_backend.py"))
    assert f"checked on {backend}" in capfd.readouterr().out
