"""Scripts that fit more than once: with other losses, other weights or other labels."""

import signal
from contextlib import nullcontext

import keras
import numpy as np
import pytest

from ckptstore import NotApplicableError
from tests.keras import zoo
from tests.keras.zoo import X, Y


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


def fit(model, y=Y, **options):
    data = {"x": X[:32], "y": y[:32], "validation_data": (X[32:], y[32:])}
    return model.fit(**data, **{"epochs": 2, "verbose": 0} | options)


def hundredth(y, p):
    return keras.losses.sparse_categorical_crossentropy(y, p) / 100


def tenth(y, p):
    return 10 * hundredth(y, p)


def epochs(checkpoints):
    return sorted(checkpoint.epoch for checkpoint in checkpoints)


@pytest.mark.parametrize(
    ("first", "second", "ranked"),
    [
        ({"loss": hundredth}, {}, [3, 4]),
        ({"loss": hundredth}, {"loss": tenth}, [3, 4]),
        ({"loss_weights": 0.01}, {}, [3, 4]),
        ({}, {"loss": keras.losses.SparseCategoricalCrossentropy()}, [1, 2, 3, 4]),
    ],
)
def test_only_the_latest_loss_ranks_and_each_keeps_its_best(store, first, second, ranked):
    model = zoo.stack()
    with store.autorecord("r", save_validation=True):
        for options in (first, second):
            fit(zoo.compiled(model, metrics=["accuracy"], **options))
    assert epochs(store.history().best(4)) == ranked
    assert epochs(store.history(metric="val_accuracy").best(4)) == [1, 2, 3, 4]
    assert epochs(store.compare(strategies=[]).runs[0]) == ranked
    store.prune("best=2,lks=0")
    assert len(store.history()) == (4 if ranked == [3, 4] else 2)


def test_runs_with_different_losses_are_compared_by_one(store):
    with store.autorecord("r", save_validation=True):
        fit(zoo.stack(loss=hundredth), epochs=1)
        fit(zoo.stack(), epochs=8)
    with pytest.raises(NotApplicableError, match="different losses"):
        store.ensemble("cs", "r*")
    picks = [run.best()[0] for run in store.history("r*").by_run()]
    least = min(100 * picks[0].metrics["val_loss"], picks[1].metrics["val_loss"])
    comparison = store.compare("r*", strategies=["cs"])
    assert len(comparison.runs) == 2
    assert comparison.baseline.validation["log_loss"] == pytest.approx(least, rel=1e-4)


@pytest.mark.parametrize("failing", [False, True])
def test_a_second_branch_supersedes_only_one_that_failed(store, capsys, failing):
    def fail(epoch, logs):
        if failing and epoch == 3:
            raise KeyboardInterrupt

    model = zoo.stack()
    with store.autorecord("r", keep="best=50"):
        fit(model)
        warm = model.get_weights()
        with pytest.raises(KeyboardInterrupt) if failing else nullcontext():
            callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=fail)]
            fit(model, initial_epoch=2, epochs=4, callbacks=callbacks)
        model.set_weights(warm)
        fit(model, initial_epoch=2, epochs=4)
    found = [epochs(run.history) for run in store.runs()]
    assert found == ([[1, 2, 3, 4]] if failing else [[1, 2, 3, 4], [3, 4]])
    assert ("superseding the 1 after it" in capsys.readouterr().err) == failing


@pytest.mark.parametrize(("fresh", "runs"), [(slice(None), 2), (slice(-2, None), 1)])
def test_a_model_that_is_initialised_anew_is_a_new_run_but_a_new_head_is_not(store, fresh, runs):
    model, other = (zoo.stack(keras.layers.Dense(32), keras.layers.Dense(32)) for _ in range(2))
    with store.autorecord("r"):
        fit(model)
        for variable, value in zip(model.weights[fresh], other.weights[fresh], strict=True):
            variable.assign(value)
        fit(model)
    assert len(store.runs()) == runs


@pytest.mark.parametrize("labels", [X, X[:, :1]])
def test_a_sibling_that_learns_other_labels_is_left_out(store, labels):
    with store.autorecord("r", save_validation=True):
        for y in (labels, -X[:, 1:2]):
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(y.shape[1])])
            fit(zoo.compiled(model, keras.optimizers.SGD(0.005), loss="mse"), y, epochs=8)
    comparison = store.compare(strategies=["cs", "rie"])
    assert [run[0].run for run in comparison.runs] == ["r-2"]
    assert "left out" in comparison.notes[0]


@pytest.mark.parametrize("counting", [False, True])
def test_a_loop_of_fits_stops_opening_its_run_and_still_sees_changes(store, monkeypatch, counting):
    opened, record = [], store.record
    monkeypatch.setattr(store, "record", lambda *a, **k: opened.append(a) or record(*a, **k))
    model = zoo.stack()
    first = model.get_weights()
    with store.autorecord("r"):
        for done in range(15):
            fit(model, initial_epoch=done * counting, epochs=done * counting + 1)
        assert (len(opened), len(store.history())) == (11, 15)
        model.fit(X, Y, verbose=0)
        model.set_weights(first)
        fit(model, epochs=1)
    looped, reset = store.runs()
    assert [(c.epoch, c.cycle) for c in looped.history] == [(n, n) for n in range(1, 17)]
    assert [c.validated_on is None for c in looped.history[-2:]] == [False, True]
    assert (looped.state, epochs(reset.history)) == ("finished", [1])


def test_a_sibling_whose_dropout_stays_on_is_compared(store):
    with store.autorecord("r", save_validation=True):
        for training in (True, False):
            hidden = keras.layers.Dropout(0.2)(x := keras.Input((4,)), training=training)
            fit(zoo.compiled(keras.Model(x, keras.layers.Dense(3, "softmax")(hidden))))
    assert len(store.compare(strategies=[]).runs) == 2


def test_loss_weights_do_not_split_an_outputs_own_loss(store):
    x = keras.Input((4,))
    model = keras.Model(x, [keras.layers.Dense(4, name=name)(x) for name in ("main", "aux")])
    with store.autorecord("r"):
        for weight, aux in ((1.0, "mse"), (0.1, "mae")):
            model.compile("adam", ["mse", aux], [1.0, weight], run_eagerly=True)
            model.fit(X, [X, X], validation_split=0.5, verbose=0)
    ranked = {n: epochs(store.history(metric=f"val_{n}_loss").best(2)) for n in ("main", "aux")}
    assert ranked == {"main": [1, 2], "aux": [2]}


def test_a_fit_after_the_last_one_was_pruned_away_is_no_branch(store):
    model = zoo.stack()
    with store.autorecord("r"):
        fit(model, epochs=1)
        model.fit(X, Y, verbose=0)
        store.prune("best=1")
        fit(model, epochs=1)
    assert [epochs(run.history) for run in store.runs()] == [[1, 2]]


@pytest.mark.parametrize("keep", [None, "last=1"])
@pytest.mark.parametrize("warm_epoch", [1, 2])
def test_every_branch_of_one_model_is_a_run(store, keep, warm_epoch):
    model, seen = zoo.stack(), []
    witness = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(model.get_weights())
    )
    with store.autorecord("r", keep=keep):
        fit(model, callbacks=[witness])
        for _ in range(3):
            model.set_weights(seen[warm_epoch - 1])
            fit(model, initial_epoch=2, epochs=4)
    assert [run.history[-1].epoch for run in store.runs()] == [4, 4, 4]


def test_a_loop_that_moves_the_weights_between_fits_keeps_its_run_open(store, monkeypatch):
    opened, record = [], store.record
    monkeypatch.setattr(store, "record", lambda *a, **k: opened.append(a) or record(*a, **k))
    model = zoo.stack()
    with store.autorecord("r"):
        for _ in range(14):
            fit(model, epochs=1)
            model.train_on_batch(X[:32], Y[:32])
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert (len(opened), len(store.history())) == (11, 14)


@pytest.mark.parametrize("rows", [[1, 2, 3, 4], [1, 2]])
def test_a_reset_is_seen_though_most_of_an_embedding_is_unused(store, rows):
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(8, 64)])
    first = model.get_weights()
    with store.autorecord("r"):
        for _ in range(2):
            model.set_weights(first)
            model.compile("sgd", "mse")
            model.fit(np.array(rows), np.ones((len(rows), 64)), verbose=0)
    assert len(store.runs()) == 2
