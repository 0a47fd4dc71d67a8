import functools
import gc
import json
import weakref
import zipfile
from dataclasses import replace

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from ckptstore import models
from ckptstore.errors import CkptError
from ckptstore.tensors import Arrays
from tests.keras import zoo
from tests.keras.zoo import WORDS, X


def frozen(model):
    weights, blueprint = models.capture(model)
    return weights.load(), blueprint


def datasets(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, item: found.update({name: item[()]} if hasattr(item, "shape") else {})
        )
    return {name: value for name, value in found.items() if "optimizer" not in name}


@pytest.mark.parametrize(
    "build", [zoo.shared_and_nested, zoo.subclassed, zoo.lora, zoo.mixed_precision]
)
def test_tensors_are_those_that_keras_saves(build, tmp_path):
    model = build()
    zoo.fit(model, epochs=1, validation_data=None)
    model.save_weights(tmp_path / "m.weights.h5")
    expected = {
        name: array.tobytes() for name, array in datasets(tmp_path / "m.weights.h5").items()
    }
    assert {name: array.tobytes() for name, array in frozen(model)[0].items()} == expected


def test_assets_are_those_that_keras_saves(tmp_path):
    model = zoo.text("tf_idf")
    model.save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as file:
        expected = {name: file.read(name) for name in file.namelist() if name.startswith("assets")}
    files = frozen(model)[1].files
    assert expected and {n: d for n, d in files.items() if n.startswith("assets")} == expected


def test_a_capture_copies_nothing():
    model = zoo.stack(layers.Dense(2000))
    first, second = (models.capture(model).weights._arrays["layers/dense/vars/0"] for _ in "12")
    assert np.shares_memory(first, second)


def test_the_blueprint_lasts_until_the_model_changes():
    model = zoo.text()
    zoo.fit(model, x=WORDS, epochs=1)
    blueprint = models.capture(model).blueprint
    zoo.fit(model, x=WORDS, epochs=1)
    assert models.capture(model).blueprint is blueprint
    for change in (
        lambda: setattr(model.layers[1], "trainable", False),
        lambda: model.layers[0].adapt(["x y z"]),
        lambda: model.layers[-1].enable_lora(1),
        lambda: model.compile(loss="mse"),
        lambda: model.add(layers.Dense(1)),
    ):
        change()
        assert models.capture(model).blueprint is not blueprint
        blueprint = models.capture(model).blueprint
    assert "layers/dense_1/vars/0" in models.capture(model).weights


def test_capturing_keeps_no_model_alive():
    model = zoo.batch_norm()
    models.capture(model)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_facts_name_each_outputs_loss():
    x = keras.Input((4,))
    model = keras.Model(x, [layers.Dense(3, name="kind")(x), layers.Dense(1, name="age")(x)])
    model.compile(
        loss={"age": "mse", "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True)},
        loss_weights={"age": 0.5, "kind": 2.0},
    )
    facts = frozen(model)[1].facts
    assert facts["outputs"] == [
        {"name": "kind", "loss": zoo.LOSS, "from_logits": True, "weight": 2.0},
        {"name": "age", "loss": "mean_squared_error", "from_logits": False, "weight": 0.5},
    ]
    assert not facts["penalised"] and not facts["quantized"]
    assert facts["labels"]["layers/dense/vars/0"].endswith("kernel")
    json.dumps(facts)


class AddsLoss(layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(x**2))
        return x


@pytest.mark.parametrize(
    "build",
    [
        lambda: zoo.stack(layers.Dense(2, kernel_regularizer="l2")),
        lambda: zoo.stack(layers.ActivityRegularization(l1=0.1)),
        lambda: zoo.stack(AddsLoss()),
        lambda: zoo.stack(loss=keras.losses.CategoricalCrossentropy(label_smoothing=0.1)),
    ],
)
def test_a_loss_that_predictions_cannot_reproduce_is_marked(build):
    assert frozen(build())[1].facts["penalised"]


def test_softmax_outputs_are_no_logits_whatever_the_loss_says():
    model = zoo.stack(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert frozen(model)[1].facts["outputs"][0]["from_logits"] is False


def test_quantized_kernels_and_their_scales_are_marked():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    model.quantize("int8")
    assert frozen(model)[1].facts["quantized"] == ["layers/dense/vars/0", "layers/dense/vars/2"]


def test_a_loss_that_cannot_be_serialized_does_not_cost_the_architecture():
    weights, blueprint = frozen(zoo.stack(loss=functools.partial(keras.losses.huber, delta=2.0)))
    runner = models.runner(blueprint)
    runner.load(weights)
    assert blueprint.facts["outputs"][0]["loss"] is None
    assert next(iter(runner.predict([X])[0].values())).shape == (48, 3)


def test_loading_refreshes_normalization_in_a_traced_model():
    source, target = zoo.normalization(), zoo.stack(layers.Normalization(), run_eagerly=False)
    target.predict_on_batch(X)
    models.load_into(target, *frozen(source))
    np.testing.assert_allclose(target.predict_on_batch(X), source(X), rtol=1e-4)


def test_recalibration_follows_each_members_normalization():
    model = zoo.stack(layers.Normalization(), layers.BatchNormalization(), run_eagerly=False)
    runner = models.runner(frozen(model)[1])
    for shift in (0, 5):
        model.layers[0].adapt(X + shift)
        runner.load(frozen(model)[0])
        mean, _ = runner.recalibrate([X]).values()
        np.testing.assert_allclose(mean, -shift / X.std(axis=0), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mode", ["int", "tf_idf"])
def test_loading_brings_the_vocabulary(mode):
    source = zoo.text(mode)
    target = zoo.text(mode, corpus=list("tuvwxyz"))
    models.load_into(target, *frozen(source))
    assert target.layers[0].get_vocabulary() == source.layers[0].get_vocabulary()
    np.testing.assert_allclose(target(WORDS), source(WORDS), rtol=1e-5)


def test_a_vocabulary_cannot_be_written_outside_its_folder(tmp_path):
    model = zoo.lookup()
    weights, blueprint = frozen(model)
    name = f"assets/layers/integer_lookup/{'../' * 20}{tmp_path}/escaped"
    with pytest.raises(CkptError, match="outside its folder"):
        models.load_into(model, weights, replace(blueprint, files={name: b"x"}))
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize(
    ("hidden", "message"),
    [
        ([4, 6], r"dense_1/vars/0 is float32\[4, 6\] where the model has float32\[4, 5\]"),
        ([4, 5, 3], "no place for layers/dense_3/vars/0"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(hidden, message):
    model = zoo.stack(layers.Dense(4), layers.Dense(5))
    before = frozen(model)[0].fingerprint()
    with pytest.raises(CkptError, match=message):
        models.load_into(model, *frozen(zoo.stack(*map(layers.Dense, hidden))))
    assert frozen(model)[0].fingerprint() == before


def test_a_model_that_was_never_called_says_so():
    source = zoo.subclassed()
    source(X)
    with pytest.raises(CkptError, match="Call it on a batch first"):
        models.load_into(zoo.subclassed(), *frozen(source))


def test_custom_code_needs_a_factory():
    source = zoo.subclassed()
    expected = source(X)
    weights, blueprint = frozen(source)
    with pytest.raises(CkptError, match=r"'Subclassed', which is your own code.*--model"):
        models.runner(blueprint)
    runner = models.runner(blueprint, zoo.Subclassed)
    runner.load(weights)
    np.testing.assert_allclose(runner.predict([X])[0]["output"], expected, rtol=1e-4)


def test_a_lambda_is_never_run_even_where_keras_would():
    blueprint = frozen(zoo.stack(layers.Lambda(lambda x: x * 2)))[1]
    with (
        keras.src.saving.serialization_lib.SafeModeScope(False),
        pytest.raises(CkptError, match=r"never run.*--model"),
    ):
        models.runner(blueprint)


def test_an_imported_config_tells_the_loss():
    blueprint = frozen(zoo.stack())[1]
    facts = models.runner(replace(blueprint, facts={})).blueprint.facts
    assert facts["outputs"] == blueprint.facts["outputs"]


def test_inputs_that_do_not_fit_are_explained():
    runner = models.runner(frozen(zoo.stack())[1])
    with pytest.raises(CkptError, match=r"takes \S+ float32\[None, 4\].*float32\[48, 3\]") as error:
        runner.predict([X[:, :3]])[0]
    assert "\n" not in str(error.value)


def test_members_with_one_normalization_are_traced_once():
    weights, blueprint = frozen(zoo.normalization())
    runner = models.runner(blueprint)
    runner.load(weights)
    first = runner.predict([X])[0]
    traced = runner.model.predict_function
    runner.load(Arrays({n: a * 2 if "dense" in n else a for n, a in weights.items()}))
    assert not np.allclose(*runner.predict([X])[0].values(), *first.values())
    assert runner.model.predict_function is traced


def recalibrated(model, batches):
    weights, blueprint = frozen(model)
    runner = models.runner(blueprint)
    runner.load(weights)
    statistics = runner.recalibrate(iter(batches))
    assert frozen(runner.model)[0].fingerprint() == weights.fingerprint()
    return statistics


def test_two_equal_batches_with_means_10_and_20_give_15():
    model = keras.Sequential([keras.Input((1,)), layers.BatchNormalization()])
    statistics = recalibrated(model, [np.full((4, 1), mean, "float32") for mean in (10, 20)])
    assert {name[-1]: value.item() for name, value in statistics.items()} == {"2": 15, "3": 25}


def test_recalibration_is_exact_over_uneven_batches_with_dropout_off():
    model = zoo.stack(layers.Dropout(0.5), layers.Dense(5), layers.BatchNormalization())
    statistics = recalibrated(model, [X[:5], X[5:40], X[40:]])
    hidden = X.astype("float64") @ model.layers[1].get_weights()[0]
    mean, variance = statistics.values()
    np.testing.assert_allclose(mean, hidden.mean(axis=0), rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(variance, hidden.var(axis=0), rtol=1e-4)


@pytest.mark.parametrize("traceable", [True, False])
def test_recalibration_runs_a_layers_python_once_unless_it_needs_values(traceable):
    calls = []

    def note(x):
        calls.append(x.shape)
        return x if traceable else x * float(np.asarray(x).size > 0)

    model = zoo.stack(layers.Lambda(note, (4,)), layers.BatchNormalization(), run_eagerly=False)
    runner = models.runner(frozen(model)[1], lambda: model)
    mean, _ = runner.recalibrate(np.split(X, 12)).values()
    np.testing.assert_allclose(mean, X.mean(axis=0), rtol=1e-4, atol=1e-6)
    assert (len(calls) < 12) == traceable


@pytest.mark.parametrize("masked", [False, True])
def test_recalibration_pools_the_steps_of_a_sequence_that_are_not_padding(masked):
    x = X.reshape(12, 4, 4).copy()
    x[::2, 2:] = 0
    norm = layers.BatchNormalization()
    stack = [layers.Masking(), norm] if masked else [layers.TimeDistributed(norm)]
    model = keras.Sequential([keras.Input((4, 4)), *stack])
    steps = x[x.any(axis=2)] if masked else x.reshape(-1, 4)
    found = list(recalibrated(model, [x[:5], x[5:]]).values())
    np.testing.assert_allclose(found, [steps.mean(0), steps.var(0)], rtol=1e-4, atol=1e-6)


def test_recalibration_leaves_frozen_layers_and_inference_calls():
    base = keras.Sequential([keras.Input((4,)), layers.BatchNormalization()])
    x = keras.Input((4,))
    hidden = layers.BatchNormalization()(layers.BatchNormalization(trainable=False)(x))
    statistics = recalibrated(keras.Model(x, base(hidden, training=False)), [X])
    assert list(statistics) == [f"layers/batch_normalization_1/vars/{i}" for i in (2, 3)]


@pytest.fixture(params=["recorded", "imported"])
def keep(request, store, tmp_path):
    def keep(model):
        if request.param == "imported":
            model.save(tmp_path / "in.keras")
            store.import_(tmp_path / "in.keras")
        else:
            with store.record() as run:
                run.add(model)

    return keep


class Downloaded(keras.layers.Layer):
    def __init__(self, hub_token=None, options=None, low_pass="mean", logins=(), **rest):
        super().__init__(**rest)

    def call(self, x):
        return x


def test_a_custom_layers_secrets_are_not_stored(store, tmp_path, keep):
    token = "hf_" + "hunter2" * 4
    layer = Downloaded(token, {"password": "hunter2", "user": "ada"}, "max", [("ada", token)])
    model = zoo.stack(layer)
    keep(model)
    assert b"hunter2" not in store.history()[0].blueprint.files["config.json"]
    path = store.export(":last", tmp_path / "out.keras")
    config = keras.saving.load_model(path, {"Downloaded": Downloaded}).layers[0].get_config()
    assert (config["hub_token"], config["options"]) == (None, {"password": None, "user": "ada"})
    assert (config["low_pass"], config["logins"]) == ("max", [["ada", None]])


def test_a_large_constant_initializer_is_not_stored_as_text(store, tmp_path, keep):
    table, ids = np.random.default_rng(0).normal(size=(700, 100)), np.array([[3, 699]])
    large, small = map(keras.initializers.Constant, (table, np.array([0.5])))
    parts = keras.layers.Embedding(700, 100, large), keras.layers.Dense(1, bias_initializer=small)
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *parts])
    keep(model)
    assert len(store.history()[0].blueprint.files["config.json"]) < 10_000
    loaded = keras.saving.load_model(store.export(":last", tmp_path / "out.keras"))
    np.testing.assert_array_equal(loaded(ids), model(ids))
    assert loaded.layers[1].bias_initializer.value == [0.5]
    assert large.get_config()["value"] != 0
