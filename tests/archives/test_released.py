"""A store of every released format version opens, whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import ckptstore
from ckptstore.archive.contents import read_cached
from ckptstore.archive.documents import FORMAT
from tests.archives import sample
from tests.core.helpers import assert_same_bits


@pytest.fixture(params=range(1, FORMAT + 1))
def old(request, tmp_path):
    source = Path(__file__).with_name(f"format-{request.param}")
    return ckptstore.open(shutil.copytree(source, tmp_path / "old"))


@pytest.mark.parametrize("name", ["plain", "compacted/é"])
def test_its_runs_read_resume_and_prune(old, name):
    history = old.history(name)
    np.testing.assert_equal([c.metrics["val_loss"] for c in history], sample.LOSSES)
    for checkpoint in history:
        assert_same_bits(checkpoint.weights, sample.weights(checkpoint.epoch))
    with old.record(name, resume=True) as run:
        run.add(sample.weights(5))
    old.prune("last=2", name)
    assert_same_bits(old.checkpoint(f"{name}:4").weights, sample.weights(4))
    assert old.verify().ok


def test_it_verifies(old):
    report = old.verify()
    assert (report.checkpoints, report.damage, report.notes) == (12, [], [])
    assert [run.compacted for run in old.runs()] == [False, True, False]


def test_its_model_data_and_cached_predictions_are_whole(old):
    checkpoint = old.checkpoint("keras:1")
    assert_same_bits(checkpoint.validation, {"x": sample.X, "y": sample.Y})
    expected = softmax(sample.X @ sample.dense_weights(1)[0], axis=1)
    np.testing.assert_allclose(ckptstore.Average([checkpoint]).predict(sample.X), expected, 1e-5)
    entries = Path(old.location).glob("archive.zarr/cache/*/*-*")
    paths = [p.relative_to(old.location).as_posix() for p in entries if p.name.count("-") == 1]
    cached = [a for path in paths for a in read_cached(old._archive, path).values() if a.ndim == 2]
    assert cached
    for probabilities in cached:
        np.testing.assert_allclose(probabilities.sum(axis=1), np.ones(30), 1e-5)
