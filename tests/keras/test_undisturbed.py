"""Scripts that train without recording train just the same with it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from ckptstore.keras import Recorder

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


def dense():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def test_distributed_validation_data_is_known_by_its_samples(store):
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    spread = strategy.experimental_distribute_dataset
    for name, validation in {"a": spread(data), "b": data, "c": spread(data.take(2))}.items():
        with strategy.scope():
            model = dense()
        model.fit(data, validation_data=validation, verbose=0, callbacks=[Recorder(store, name)])
    assert store.history("a", "b").one_pool and not store.history("a", "c").one_pool


@pytest.mark.parametrize("count", [False, True])
def test_a_subclass_may_have_outputs_of_its_own(store, count):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.last = keras.layers.Dense(1)
            self.outputs = 1 if count else self.last

        def call(self, x):
            return self.last(x)

    (model := Net()).compile("sgd", "mse")
    model.fit(X, Y, epochs=2, verbose=0, callbacks=[Recorder(store)])
    assert [checkpoint.epoch for checkpoint in store.history()] == [1, 2]


@pytest.mark.parametrize("reshuffle", [False, True])
def test_a_split_of_a_shuffled_data_set_trains_as_it_would_have(store, reshuffle):
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(32, 1, reshuffle).batch(4)
        model = dense()
        model.fit(
            data.take(6), validation_data=data.skip(6), epochs=3, verbose=0, callbacks=[*callbacks]
        )
        return model.get_weights()

    np.testing.assert_equal(train(Recorder(store)), train())
    assert (store.history()[-1].validated_on is None) == reshuffle
