import os

import pytest


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell. test_crashes.py follows every sync, and simulates one."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def elsewhere(monkeypatch):
    """Call it to go on as if on another machine, which cannot see the earlier writers."""

    def move():
        name = os.urandom(4).hex()
        monkeypatch.setattr("ckptstore.archive.claims._machine", lambda: name)

    return move
