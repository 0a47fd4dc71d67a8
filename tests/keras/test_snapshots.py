import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from ckptstore import models
from ckptstore.errors import CkptError
from ckptstore.keras import CosineRestarts, Recorder, snapshot_boost
from ckptstore.keras.boosting import beta, resample
from tests.keras import zoo
from tests.keras.zoo import X, Y


def rates_used(model, **options):
    rates = []
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: rates.append(float(model.optimizer.learning_rate))
    )
    zoo.fit(model, CosineRestarts(0.1, cycles=3), spy, validation_data=None, **options)
    return rates


def test_cosine_restarts_follow_the_formula_and_resume():
    expected = [0.05 * (math.cos(math.pi * ((t - 1) % 3) / 3) + 1) for t in range(1, 9)]
    assert rates_used(zoo.stack(), epochs=4) == pytest.approx(expected)
    assert rates_used(zoo.stack(), epochs=4, initial_epoch=2) == pytest.approx(expected[4:])


@pytest.mark.parametrize(
    ("cycles", "every", "expected"),
    [(2, None, [1, 1, 2, 2]), (4, None, [1, 2, 3, 4]), (2, 1, [1, 1, 1, 1, 2, 2, 2, 2])],
)
def test_each_restart_starts_a_cycle(store, cycles, every, expected):
    zoo.fit(zoo.stack(), Recorder(store, every=every), CosineRestarts(0.1, cycles), epochs=4)
    assert [checkpoint.cycle for checkpoint in store.history()] == expected


def test_a_checkpoint_within_an_epoch_has_its_own_rate_and_cycle(store):
    zoo.fit(zoo.stack(), CosineRestarts(0.1, 2), Recorder(store, every=1), epochs=1, batch_size=8)
    assert [c.learning_rate for c in store.history()] == pytest.approx([0.1, 0.05, 0.1, 0.05])
    assert [c.cycle for c in store.history()] == [1, 1, 2, 2]


def test_an_optimizers_own_restarts_of_one_epoch_are_cycles(store):
    schedule = keras.optimizers.schedules.CosineDecayRestarts(0.1, 2, t_mul=1.0)
    zoo.fit(zoo.stack(optimizer=keras.optimizers.SGD(schedule)), Recorder(store), epochs=3)
    assert [checkpoint.cycle for checkpoint in store.history()] == [1, 2, 3]


def test_a_schedule_in_the_optimizer_is_refused():
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 10))
    with pytest.raises(CkptError, match="not a schedule"):
        zoo.fit(zoo.stack(optimizer=optimizer), CosineRestarts(0.1))


def test_beta():
    assert beta(0.2, 10, 0.1, 1e-6) == pytest.approx(math.log(4) / 2 + 0.1 * math.log(9))
    assert beta(0.9, 2, 0.1, 1e-6) == 0
    assert math.isfinite(beta(0, 2, 0.1, 1e-6))


def test_misclassified_samples_are_drawn_more_often():
    wrong = np.arange(20_000) % 2 == 0
    drawn = resample(wrong, math.log(3), np.random.default_rng(0))
    assert len(drawn) == len(wrong)
    assert wrong[drawn].mean() == pytest.approx(0.75, abs=0.01)


@pytest.mark.filterwarnings("ignore:`shuffle=True`")
def test_snapshot_boosting(store):
    starts, samples = [], []

    class Spy(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            optimizer = self.model.optimizer
            weights = models.capture(self.model).weights.fingerprint()
            moved = any(np.any(v) for v in optimizer.variables if "learning_rate" not in v.name)
            starts.append((weights, float(optimizer.learning_rate), moved))

    def dataset(x, y):
        samples.append(x)
        return tf.data.Dataset.from_tensor_slices((x, y)).batch(16)

    keras.utils.set_random_seed(0)
    vote = snapshot_boost(
        lambda: zoo.stack(optimizer=keras.optimizers.Adam(), metrics=["accuracy"]),
        X[:32],
        Y[:32],
        validation_data=(X[32:], Y[32:]),
        store=store,
        run="boost",
        epochs=2,
        first_learning_rate=0.1,
        learning_rate=0.2,
        batches=dataset,
        callbacks=[Spy()],
        seed=0,
        verbose=0,
    )
    history = store.history("boost", metric="val_accuracy")
    snapshots = [cycle.best()[0] for cycle in history.by_cycle()]
    assert [c.cycle for c in history] == [1, 1, 2, 2, 3, 3]
    assert list(vote.members) == snapshots
    assert [weights for weights, _, _ in starts[1:]] == [c.fingerprint for c in snapshots[:2]]
    assert [rate for _, rate, _ in starts] == pytest.approx([0.1, 0.2, 0.2])
    assert not any(moved for _, _, moved in starts)
    for checkpoint in history:
        error = 1 - checkpoint.metrics["val_accuracy"]
        expected = max(0, np.log((1 - error) / error) / 2 + 0.1 * np.log(2))
        assert checkpoint.metrics["boost_beta"] == pytest.approx(expected)
    assert [len(np.unique(x, axis=0)) == 32 for x in samples] == [True, False, False]
    np.testing.assert_allclose(vote.predict(X).sum(axis=1), 1, rtol=1e-5)


def test_boosting_refuses_a_model_without_accuracy_before_training(store):
    with pytest.raises(CkptError, match="accuracy"):
        snapshot_boost(zoo.stack, X, Y, validation_data=(X, Y), store=store)
