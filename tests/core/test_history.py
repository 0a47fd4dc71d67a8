import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptstore
from ckptstore import CkptError
from ckptstore.metrics import direction_by_name
from tests.core.helpers import record, scalars

W = {"w": np.zeros(1)}


def with_metrics(store, *rows, name="cnn", **options):
    with store.record(name) as run:
        for metrics in rows:
            run.add(W, metrics=metrics)
    return store.history(name, **options)


def epochs(history):
    return [checkpoint.epoch for checkpoint in history]


def test_auc_ranks_highest_first(store):
    history = with_metrics(store, *({"val_auc": v} for v in (0.6, 0.9, 0.7)), metric="val_auc")
    assert epochs(history.best(3)) == [2, 3, 1]


@settings(max_examples=15)
@given(
    st.lists(st.none() | st.floats(width=16), min_size=1, max_size=8),
    st.sampled_from(["min", "max"]),
    st.integers(1, 9),
)
def test_best_equals_a_plain_sort_of_the_finite_values(tmp_path_factory, values, mode, k):
    store = ckptstore.open(tmp_path_factory.mktemp("s"))
    history = with_metrics(store, {"m": 0.5}, *({"m": v} for v in values), metric="m", mode=mode)
    finite = [(v, e) for e, v in enumerate([0.5, *values], 1) if v is not None and math.isfinite(v)]
    finite.sort(key=lambda pair: pair[0], reverse=mode == "max")
    assert len(history) == len(values) + 1
    assert epochs(history.best(k)) == [epoch for _, epoch in finite[:k]]


def test_unknown_direction_and_name_say_what_to_do(store):
    with_metrics(store, {"score": 1, "val_accuracy": 0.5})
    with pytest.raises(CkptError, match="--mode"):
        store.history(metric="score").best()
    with pytest.raises(CkptError, match=r"no metric 'val_acc'. It has: score, val_accuracy\."):
        store.history(metric="val_acc").best()
    with pytest.raises(ckptstore.NotApplicableError, match="no validation loss"):
        store.history().best()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("val_dice_loss", "min"),
        ("val/acc", "max"),
        ("val_auc_1", "max"),
        ("val_mean_absolute_error", "min"),
        ("neg_log_loss", None),
        ("accuracy_error", None),
        ("glossiness", None),
    ],
)
def test_directions_by_name(name, mode):
    assert direction_by_name(name) == mode


def test_a_recorded_direction_beats_the_name(store):
    with store.record("r") as run:
        run.directions["loss_avoided"] = "max"
        for value in (1, 3, 2):
            run.add(W, metrics={"loss_avoided": value})
    assert epochs(store.history(metric="loss_avoided").best()) == [2]


def test_fewer_than_k_uses_those_there_are_and_says_so(store, capsys):
    history = with_metrics(store, {"val_loss": 2}, {}, {"val_loss": 1})
    assert epochs(history.best(5)) == [3, 1]
    assert "asked for 5 checkpoints with val_loss and found 2" in capsys.readouterr().err


@pytest.mark.parametrize("k", [0, -1, 2.5])
def test_a_bad_k_is_refused(store, k):
    with pytest.raises(CkptError, match="k must be"):
        with_metrics(store, {"val_loss": 1}).last(k)


def test_odd_metrics_are_kept_and_stop_nothing(store):
    metrics = {"f1": np.array([0.5, math.nan]), "note": "ok", "big": np.zeros((99, 99))}
    [checkpoint] = with_metrics(store, metrics | {"val": {"loss": np.float32(2)}, "o": object()})
    assert checkpoint.metrics["f1"][0] == 0.5
    assert math.isnan(checkpoint.metrics["f1"][1])
    assert (checkpoint.metrics["note"], checkpoint.metrics["val_loss"]) == ("ok", 2)


def test_queries_read_no_weights(store):
    record(store, "a", scalars(1, 2, 3, 4), [4, 1, 2, 3])
    record(store, "b", scalars(1, 2))
    shutil.rmtree(Path(store.location, "archive.zarr/packs"))
    history = store.history("a", "b")
    a, b = history.by_run()
    assert (epochs(a.best(2)), epochs(a.best(3).last(2)), epochs(b)) == ([2, 3], [3, 4], [1, 2])
    assert epochs(a.where(lambda c: c.metrics["val_loss"] < 4, epoch=range(3, 9))) == [3, 4]
    assert epochs(history.where(epoch=2)) == [2, 2]
    assert list(pd.DataFrame(a.rows())["val_loss"]) == [4, 1, 2, 3]


def test_a_learning_rate_restart_starts_a_cycle_and_warm_up_does_not(store):
    with store.record("r") as run:
        for rate in (0.1, 0.5, 1, 0.5, 0.1, 1, 0.5, 0.5):
            run.add(W, learning_rate=rate)
        run.new_cycle()
        run.add(W, learning_rate=0.1)
    assert [epochs(c) for c in store.history().by_cycle()] == [[1, 2, 3, 4, 5], [6, 7, 8], [9]]


def test_folds_are_not_ranked_as_one_pool(store):
    for fold in "ab":
        with store.record(fold) as run:
            run.validated_on = fold
            run.add(W, metrics={"val_loss": 1})
    with pytest.raises(CkptError, match="validated on different data"):
        store.history("a", "b").best()


def test_a_reused_name_means_the_newest_and_the_older_keeps_an_exact_name(store):
    record(store, "cnn", scalars(1))
    exact = store.runs()[0].exact_name
    record(store, "cnn", scalars(2, 3))
    assert [run.name for run in store.runs()] == [exact, "cnn"]
    assert [len(store.history(name)) for name in ("cnn", exact, "cn*")] == [2, 1, 3]


def test_references(store):
    with store.record("a:b") as run:
        for epoch, step, loss in [(1, 5, None), (1, 10, 2), (2, 20, 1), (3, 30, 3)]:
            run.add(W, epoch=epoch, step=step, metrics={"val_loss": loss})
    steps = [store.checkpoint(f"a:b:{where}").step for where in ("1", "step=5", "best", "last")]
    assert steps == [10, 5, 20, 30]
    with pytest.raises(CkptError, match="no checkpoint 'a:b:9'"):
        store.checkpoint("a:b:9")


def test_names_stay_text_in_a_notebook(store):
    page = with_metrics(store, {"<i>": 1}, name="<script>")._repr_html_()
    assert "<script>" not in page
    assert "&lt;i&gt;" in page


def staged(store, *fits):
    """Each fit is a cycle of (validation data, loss) pairs."""
    with store.record("run") as run:
        for fit in fits:
            run.new_cycle()
            for run.validated_on, loss in fit:
                run.add(W, metrics={"val_loss": loss})
    return store.history("run")


@pytest.mark.parametrize(
    ("fits", "best"),
    [
        ([[("a", 1), ("a", 2)], [("b", 4), ("b", 3)]], [4, 3]),
        ([[("a", 1), ("a", 5)], [("b", 0), ("b", 0)], [("a", 2)]], [1, 5]),
        ([[("a", 1), ("a", 2)], [("b", float("nan"))]], [1, 2]),
        ([[("a", 1), ("a", 2), ("resumed", 4)], [("resumed", 3)]], [1, 2]),
        ([[("one", 2)], [("random", 1)], [("sample", 3)]], [2, 1]),
    ],
)
def test_only_scores_on_the_same_data_are_ranked_within_a_run(store, fits, best):
    assert epochs(staged(store, *fits).best(2)) == best


def test_pruning_keeps_the_best_on_each_validation_set(store):
    staged(store, [("a", 1), ("a", 2)], [("b", 4), ("b", 3), ("b", 5)])
    store.prune("best=1,lks=0", "run")
    assert epochs(store.history("run")) == [1, 4]
