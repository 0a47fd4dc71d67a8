"""Stored models predict and score as Keras itself does."""

import keras
import numpy as np
import pytest
from keras import layers

from ckptstore import Average, load_vote
from tests.keras import zoo
from tests.keras.zoo import X, Y


@pytest.mark.parametrize("stacked", [False, True])
def test_each_member_of_a_vote_starts_from_a_reset_state(store, stacked):
    rnn = layers.Bidirectional(layers.LSTM(3, stateful=True))
    if stacked:
        rnn = layers.RNN([layers.LSTMCell(2), layers.LSTMCell(2)], stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(2, 4, 1)), rnn, layers.Dense(1)])
    x, y = X[:8, :, None], X[:8, :1]
    with store.autorecord():
        zoo.compiled(model, loss="mse").fit(x, y, 2, 3, verbose=0, validation_data=(x, y))
    each = []
    for checkpoint in store.history():
        Average([checkpoint]).load_into(model)
        (fresh := keras.models.clone_model(model)).set_weights(model.get_weights())
        each.append(fresh.predict(x, batch_size=2, verbose=0))
    np.testing.assert_allclose(store.ensemble("ce", k=3).predict(x), np.mean(each, 0), atol=1e-5)


@pytest.mark.parametrize("names", [("x_1", "x_0"), ("x_num", "x_cat"), ("x", "y"), ("a", "labels")])
def test_inputs_go_by_their_names(store, names):
    inputs = [keras.Input((4,), name=name) for name in names]
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(inputs)))
    with store.record() as run:
        run.add(model)
    given = dict(zip(names, (X, -2 * X), strict=True))
    found = store.ensemble("swa", k=1).predict(given if "_" in names[0] else (given,))
    np.testing.assert_allclose(found, model.predict(given, verbose=0), atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "loss", "y"),
    [("softmax", "binary_crossentropy", np.eye(3)[Y]), ("sigmoid", zoo.LOSS, Y)],
)
def test_a_loss_that_ignores_the_activation_is_not_blamed_on_the_data(store, activation, loss, y):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, activation)])
    with store.autorecord(save_validation=True):
        zoo.compiled(model, loss=loss).fit(X, y, validation_split=0.5, verbose=0)
    assert store.compare(strategies=[]).notes == ()


def test_a_vote_of_legacy_files_knows_its_loss(store, tmp_path):
    members = [zoo.compiled(keras.models.clone_model(model)) for model in [zoo.stack()] * 2]
    (tmp_path / "in").mkdir()
    for epoch, member in enumerate(members, 1):
        member.save(tmp_path / "in" / f"epoch={epoch}-val_loss=0.5.h5")
    store.import_(tmp_path / "in")
    vote = load_vote(store.ensemble("ce", k=2).save(tmp_path / "vote.keras"))
    np.testing.assert_allclose(vote.predict(X), np.mean([m(X) for m in members], 0), atol=1e-6)
