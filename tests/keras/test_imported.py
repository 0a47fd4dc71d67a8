"""Runs imported from files that key their tensors otherwise than Keras 3 does."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from ckptstore import formats, models
from ckptstore.errors import CkptError
from ckptstore.tensors import Arrays
from tests.keras import zoo
from tests.keras.zoo import X


def trained():
    model = zoo.batch_norm()
    zoo.fit(model, epochs=1, validation_data=None)
    return model


def loaded(path, model):
    with formats.read(path) as saved:
        models.load_into(model, saved.weights, saved.blueprint)
    return model


def test_legacy_h5(tmp_path):
    source = trained()
    source.save(tmp_path / "m.h5")
    np.testing.assert_array_equal(loaded(tmp_path / "m.h5", zoo.batch_norm())(X), source(X))
    with pytest.raises(CkptError, match="do not fit"):
        loaded(tmp_path / "m.h5", zoo.stack())
    with formats.read(tmp_path / "m.h5") as saved:
        runner = models.runner(saved.blueprint, zoo.batch_norm)
        runner.load(saved.weights)
        assert set(runner.recalibrate([X])) == {n for n in saved.weights if "moving" in n}


def test_legacy_h5_with_other_layers_frozen(tmp_path):
    def build(frozen):
        base = keras.Sequential([keras.Input((4,)), *(layers.Dense(4, name=n) for n in "ab")])
        base.get_layer(frozen).trainable = False
        return zoo.stack(base)

    source = build("a")
    source.save(tmp_path / "m.h5")
    np.testing.assert_array_equal(loaded(tmp_path / "m.h5", build("b"))(X), source(X))


@pytest.mark.parametrize(
    "wrap", [tf.train.Checkpoint, lambda m: tf.train.Checkpoint(net=m, step=tf.Variable(3))]
)
def test_tensorflow_checkpoint(tmp_path, wrap):
    source = trained()
    index = tmp_path / f"{wrap(source).save(str(tmp_path / 'ckpt'))}.index"
    np.testing.assert_array_equal(loaded(index, zoo.batch_norm())(X), source(X))


def test_keras_2_tensorflow_checkpoint():
    kernel, bias = np.ones((4, 3), "float32"), np.arange(3, dtype="float32")
    name = "layer_with_weights-0/{}/.ATTRIBUTES/VARIABLE_VALUE".format
    model = zoo.stack(layers.Dropout(0.1))
    blueprint = models.Blueprint(facts={"layout": "tensorflow"})
    models.load_into(model, Arrays({name("kernel"): kernel, name("bias"): bias}), blueprint)
    np.testing.assert_equal(model.get_weights(), [kernel, bias])
