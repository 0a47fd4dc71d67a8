import pytest

from ckptstore import models
from tests.evaluation.linear import Meter, labelled, record


@pytest.fixture
def meter(monkeypatch):
    """Runs stored weights as a NumPy linear model, and counts what is asked of it."""
    meter = Meter()
    monkeypatch.setattr(models, "runner", meter.runner)
    return meter


@pytest.fixture
def val():
    return labelled(300, seed=1)


@pytest.fixture
def weights(store, val, meter):
    """The weights of run 'a', by epoch."""
    return record(store, "a", val)
