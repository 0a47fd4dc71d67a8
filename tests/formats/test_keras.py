"""Keras's files, written and loaded by real Keras."""

import json
import subprocess
import sys
import zipfile
from dataclasses import replace

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from ckptstore import formats, models
from ckptstore.errors import CkptError
from ckptstore.formats.base import SavedModel
from tests.formats.helpers import assert_same, load

X = np.random.default_rng(0).normal(size=(4, 3, 2)).astype("float32")


def network():
    inner = keras.Sequential([layers.Dense(4), layers.BatchNormalization()])
    inputs = keras.Input((3, 2))
    hidden = layers.Dropout(0.1)(inner(layers.SimpleRNN(4)(inputs)))
    return keras.Model(inputs, layers.Dense(2)(hidden))


@pytest.fixture(scope="module")
def trained():
    model = network()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"], run_eagerly=True)
    model.train_on_batch(X, np.array([0, 1, 0, 1]))
    return model


def convert(source, target):
    with formats.read(source) as saved:
        return formats.write(target, replace(saved, recipe={"strategy": "cs"}))


def assert_predicts_as(model, reference):
    np.testing.assert_array_equal(model(X), reference(X))


def recompress(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


SAVERS = {
    "m.keras": lambda model, path: model.save(path),
    "deflated.keras": lambda model, path: (model.save(path), recompress(path)),
    "folder": lambda model, path: model.save(path, zipped=False),
    "m.weights.h5": lambda model, path: model.save_weights(path),
    "m.weights.json": lambda model, path: model.save_weights(path, max_shard_size=1e-7),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_gives_what_recording_gives_and_no_optimizer(tmp_path, trained, name):
    SAVERS[name](trained, tmp_path / name)
    assert_same(load(tmp_path / name), models.capture(trained).weights)


def test_a_missing_shard_is_an_error(tmp_path, trained):
    trained.save_weights(tmp_path / "m.weights.json", max_shard_size=1e-7)
    (tmp_path / "m_00001.weights.h5").unlink()
    with pytest.raises(CkptError, match=r"missing: m_00001\.weights\.h5"):
        load(tmp_path / "m.weights.json")


@pytest.mark.filterwarnings("error::UserWarning")
def test_exports_load_in_stock_keras(tmp_path, trained):
    saved = SavedModel(*models.capture(trained), recipe={"strategy": "cs"})
    whole = formats.write(tmp_path / "m.keras", saved)
    assert_predicts_as(keras.models.load_model(whole), trained)
    model = network()
    model.load_weights(formats.write(tmp_path / "m.weights.h5", saved))
    assert_predicts_as(model, trained)
    with zipfile.ZipFile(whole) as archive:
        assert archive.testzip() is None
        assert json.loads(archive.read("metadata.json"))["ckptstore_recipe"] == {"strategy": "cs"}


def test_converting_imports_no_framework(tmp_path, trained):
    trained.save(tmp_path / "in.keras")
    script = (
        "import sys; from ckptstore import formats\n"
        "assert not {'h5py', 'ml_dtypes'} & set(sys.modules)\n"
        "with formats.read('in.keras') as saved: formats.write('out.keras', saved)\n"
        "assert not {'keras', 'tensorflow', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_predicts_as(keras.models.load_model(tmp_path / "out.keras"), trained)


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_an_imported_model_runs_and_knows_its_loss(tmp_path, trained, name):
    trained.save(tmp_path / name)
    with formats.read(tmp_path / name) as saved:
        runner = models.runner(saved.blueprint)
        runner.load(saved.weights)
    assert_predicts_as(runner.model, trained)
    [output] = runner.blueprint.facts["outputs"]
    assert (output["loss"], output["from_logits"]) == ("sparse_categorical_crossentropy", True)


def test_vocabularies_and_bfloat16_survive(tmp_path):
    words = np.array([["cat"], ["größe"], ["unknown"]], dtype=object)
    lookup = layers.StringLookup()
    lookup.adapt(["cat", "dog", "größe"])
    embedding = layers.Embedding(4, 2, dtype="bfloat16")
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, embedding])
    model.save(tmp_path / "in.keras")
    assert load(tmp_path / "in.keras")["layers/embedding/vars/0"].dtype.name == "bfloat16"
    loaded = keras.models.load_model(convert(tmp_path / "in.keras", tmp_path / "out.keras"))
    assert loaded.predict_on_batch(words).tobytes() == model.predict_on_batch(words).tobytes()


def test_optimizers_that_are_attributes_are_left_out(tmp_path):
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.critic = layers.Dense(1)
            self.critic.build((None, 2))
            self.d_opt, self.others = keras.optimizers.Adam(), [keras.optimizers.SGD(momentum=0.9)]
            for optimizer in (self.d_opt, *self.others):
                optimizer.build(self.critic.weights)
            self.seen = self.add_weight((), "zeros", "int32", trainable=False)
            self.built = True

    Gan().save_weights(tmp_path / "m.weights.h5")
    assert set(load(tmp_path / "m.weights.h5")) == {"critic/vars/0", "critic/vars/1", "vars/0"}


@pytest.mark.parametrize("mode", ["int8", "float8"])
def test_quantized_tensors_are_marked_as_in_recording(tmp_path, mode):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.LayerNormalization()])
    model.layers[0].quantize(mode)
    model.save_weights(tmp_path / "m.weights.h5")
    with formats.read(tmp_path / "m.weights.h5") as saved:
        marked = saved.blueprint.facts["quantized"]
    assert marked == models.capture(model).blueprint.facts["quantized"]


@pytest.mark.parametrize("outside_first", [True, False])
def test_a_sharing_that_keras_cannot_reload_goes_to_weights_h5(tmp_path, outside_first):
    shared, inputs = layers.Dense(2), keras.Input((3, 2))
    nested = keras.Sequential([layers.Dense(2), shared])
    outputs = nested(shared(inputs)) if outside_first else shared(nested(inputs))
    saved = SavedModel(*models.capture(keras.Model(inputs, outputs)))
    assert formats.natural_ending(saved.blueprint) == ".weights.h5"
    with pytest.raises(CkptError, match="shared between nested models"):
        formats.write(tmp_path / "m.keras", saved)


def test_a_sharing_that_keras_reloads_is_written(tmp_path):
    shared = layers.Dense(2)
    model = keras.Sequential([keras.Input((3, 2)), shared, keras.Sequential([shared])])
    path = formats.write(tmp_path / "m.keras", SavedModel(*models.capture(model)))
    assert_predicts_as(keras.models.load_model(path), model)


def test_an_asset_that_leads_outside_is_refused(tmp_path, trained):
    trained.save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras", "a") as archive:
        archive.writestr("assets/../../notes.txt", "text")
    with pytest.raises(CkptError, match="outside its folder"):
        load(tmp_path / "m.keras")


@pytest.mark.parametrize("name", ["out.h5", "out.keras"])
def test_a_whole_legacy_model_exports_in_either_format(tmp_path, trained, name):
    trained.save(tmp_path / "in.h5")
    assert len(load(tmp_path / "in.h5")) == len(trained.weights)
    path = convert(tmp_path / "in.h5", tmp_path / name)
    assert_predicts_as(keras.models.load_model(path, compile=False), trained)


def test_legacy_weights_go_back_into_the_users_model(tmp_path, trained):
    from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group

    source = tmp_path / "in.weights.h5"  # Keras 2 wrote the legacy layout under this name too
    with h5py.File(source, "w") as file:
        save_weights_to_hdf5_group(file, trained)
    from_file, directly = network(), network()
    from_file.load_weights(convert(source, tmp_path / "out.h5"))
    assert_predicts_as(from_file, trained)
    with formats.read(source) as saved:
        assert formats.natural_ending(saved.blueprint) == ".h5"
        models.load_into(directly, saved.weights, saved.blueprint)
        with pytest.raises(CkptError, match=r"Export to \.h5"):
            formats.write(tmp_path / "out.weights.h5", saved)
    assert_predicts_as(directly, trained)


def test_a_tensorflow_checkpoint_restores_without_its_optimizer(tmp_path, trained):
    import tensorflow as tf

    def table():
        return tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)

    words = table()
    words.insert(["cat"], tf.constant([7], tf.int64))
    checkpoint = tf.train.Checkpoint(model=trained, opt=trained.optimizer, words=words)
    index = checkpoint.save(str(tmp_path / "ckpt")) + ".index"
    floats = [array for array in load(index).values() if array.dtype.kind == "f"]
    assert sorted(a.tobytes() for a in floats) == sorted(w.tobytes() for w in trained.get_weights())

    model, words = network(), table()
    exported = tf.train.latest_checkpoint(convert(index, tmp_path / "out"))
    tf.train.Checkpoint(model=model, words=words).restore(exported).expect_partial()
    assert_predicts_as(model, trained)
    assert words.lookup(tf.constant("cat")).numpy() == 7

    next(tmp_path.glob("ckpt-1.data-*")).unlink()
    with pytest.raises(CkptError, match=r"lacks some of its \.data files"):
        load(index)
