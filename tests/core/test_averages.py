"""The built-in averaging strategies, against their formulas."""

import ml_dtypes
import numpy as np
import pytest

from ckptstore import CkptError
from ckptstore.testing import check_strategy
from tests.core.helpers import record

LOSSES = [9, 8, 3, 7, 6, 2, 1, 5, 4, 9.5]
WEIGHTS = np.random.default_rng(0).normal(size=(10, 6))
EPOCHS = np.arange(1, 11)


def mean_of(*epochs):
    return WEIGHTS[np.subtract(epochs, 1)].mean(axis=0)


@pytest.mark.parametrize(
    ("strategy", "options", "expected"),
    [
        ("best", {}, WEIGHTS[6]),
        ("cs", {}, mean_of(7, 6, 3, 9, 8)),
        ("cs", {"k": 2, "mode": "max"}, mean_of(10, 1)),
        ("lks", {}, mean_of(3, 4, 5, 6, 7)),
        ("lks", {"k": 9}, mean_of(*range(1, 8))),
        ("swa", {"k": 3}, mean_of(8, 9, 10)),
        ("swa", {"start": 4}, mean_of(*range(4, 11))),
        ("ema", {"decay": 0.5}, np.average(WEIGHTS, 0, 0.5 ** (10 - EPOCHS))),
        ("ema", {"decay": 0}, WEIGHTS[9]),
        ("ema", {"power": 2}, np.average(WEIGHTS, 0, EPOCHS**3 - (EPOCHS - 1) ** 3)),
        ("median", {}, np.median(WEIGHTS[[6, 5, 2, 8, 7]], axis=0)),
        ("median", {"k": 4}, np.median(WEIGHTS[[6, 5, 2, 8]], axis=0)),
    ],
)
def test_each_equals_its_formula(store, strategy, options, expected):
    record(store, "r", [{"w": row} for row in WEIGHTS], LOSSES)
    np.testing.assert_allclose(store.ensemble(strategy, **options).weights["w"], expected, 1e-12)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_a_median_of_any_count_equals_numpys(store, dtype):
    rows = np.random.default_rng(0).integers(-40, 40, (11, 70_001)).astype(dtype)  # many ties
    record(store, "r", [{"w": row} for row in rows], list(range(11)))
    for k in range(1, 12):
        median = store.ensemble("median", k=k).weights["w"]
        np.testing.assert_array_equal(median.astype("f8"), np.median(rows[:k].astype("f8"), axis=0))


@pytest.mark.parametrize("options", [{"decay": 2}, {"power": -1}, {"decay": 0.5, "power": 1}])
def test_ema_refuses_bad_options(store, options):
    record(store, "r", [{"w": row} for row in WEIGHTS])
    with pytest.raises(CkptError, match=r"--decay|--power"):
        store.ensemble("ema", **options)


def test_ema_reads_no_checkpoint_whose_share_would_be_lost_in_rounding(store):
    record(store, "r", [{"w": np.float32([epoch])} for epoch in range(30)])
    recipe = store.ensemble("ema", decay=0.1)
    assert len(recipe.members) == 16
    assert recipe.weights["w"] == np.float32(np.average(range(30), 0, 10.0 ** np.arange(30)))


@pytest.mark.parametrize(
    "name", ["best", "cs", "lks", "swa", "ema", "median", "ce", "rie", "snapshot"]
)
def test_each_keeps_the_plugin_contract(name):
    check_strategy(name)
