"""Real Keras models: votes, their export as one file or a folder, and data sets."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

import ckptstore
from ckptstore import CkptError, Holdout
from ckptstore.evaluation.rules import RULES

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40, 5)).astype(np.float32)
Y = X[:, :3].argmax(1)


def record(store, name, model, x, epochs=3):
    """Checkpoints around the model's weights, the best first, and each one's own outputs."""
    start, outputs = model.get_weights(), []
    with store.record(name) as run:
        for epoch in range(1, epochs + 1):
            model.set_weights([w + RANDOM.normal(size=w.shape) * 0.3 for w in start])
            outputs.append(keras.tree.map_structure(np.asarray, model(x)))
            run.add(model, epoch=epoch, metrics={"val_loss": epoch})
    return outputs


def classifier(activation="softmax"):
    model = keras.Sequential(
        [keras.Input((5,)), layers.Dense(4, "tanh"), layers.Dense(3, activation)]
    )
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=not activation))
    return model


def many_headed():
    a, b = keras.Input((5,), name="a"), keras.Input((5,), name="b")
    shared = layers.Dense(4, "tanh")
    both = layers.Concatenate()([shared(a), shared(b)])
    heads = {"tags": 4, "kind": 3, "colour": 3}
    outputs = {name: layers.Dense(size, name=name)(both) for name, size in heads.items()}
    model = keras.Model({"b": b, "a": a}, outputs)
    sparse = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    binary = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(loss={"tags": binary, "kind": sparse, "colour": sparse})
    return model


def assert_exports(vote, x, path):
    assert vote.natural_ending == ".keras" and vote.save(path) == path
    found = keras.tree.map_structure(np.asarray, keras.saving.load_model(path)(x))
    keras.tree.map_structure(lambda a, b: assert_allclose(a, b, atol=2e-5), found, vote.predict(x))


@pytest.mark.parametrize("rule", ["soft", "hard"])
def test_an_exported_vote_of_sure_members_gives_no_probability_above_one(store, tmp_path, rule):
    model = classifier()
    model.layers[-1].bias.assign([99.0, 0, 0])
    record(store, "m", model, X, epochs=10)
    path = store.ensemble("ce", k=10, vote=rule).save(tmp_path / "vote.keras")
    assert 0.9999 < np.max(keras.saving.load_model(path)(X)) <= 1


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_exports_as_one_file_for_several_inputs_and_outputs(store, tmp_path, rule):
    x, y = {"a": X, "b": -X[::-1]}, {"tags": X[:, :4] > 0, "kind": Y, "colour": 2 - Y}
    outputs = record(store, "m", many_headed(), x)
    vote = store.ensemble("ce", k=3, vote=rule, data=(x, y))
    if rule == "soft":
        found = vote.predict(x)
        assert_allclose(
            found["kind"], np.mean([softmax(o["kind"], 1) for o in outputs], 0), atol=1e-6
        )
        assert_allclose(found["tags"], np.mean([expit(o["tags"]) for o in outputs], 0), atol=1e-6)
    assert_exports(vote, x, tmp_path / "vote.keras")


def test_votes_of_votes_over_different_architectures_export(store, tmp_path):
    inputs = keras.Input((5,))
    functional = keras.Model(inputs, layers.Dense(3)(inputs))
    functional.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for name, model in {"a": classifier(), "b": functional, "c": classifier(None)}.items():
        record(store, name, model, X, epochs=2)
    a, b, c = store.history("*").by_run()
    members = [a[0], b[1], ckptstore.Vote(c, [1, 2], "hard"), ckptstore.Average(b), c[0]]
    assert_exports(ckptstore.Vote(members, [1, 2, 3, 4, 5]), X, tmp_path / "vote.keras")


def test_a_stacked_regression_on_text_exports_with_its_vocabulary(store, tmp_path):
    words = np.array([["good film"], ["bad film"], ["good good"], ["so bad"]] * 3)
    vectorize = layers.TextVectorization(output_mode="count", vocabulary=["good", "bad", "film"])
    model = keras.Sequential([keras.Input((1,), dtype="string"), vectorize, layers.Dense(1)])
    model.compile(loss="mse")
    record(store, "t", model, tf.constant(words), epochs=2)
    vote = store.ensemble("ce", k=2, vote="stacked", data=(words, [1.0, -1, 2, -1] * 3))
    assert_exports(vote, tf.constant(words), tmp_path / "vote.keras")


def test_exporting_a_vote_imports_no_framework(store, tmp_path):
    outputs = record(store, "m", classifier(), X)
    script = (
        "import sys, ckptstore; ckptstore.open(sys.argv[1]).ensemble('ce').save(sys.argv[2]); "
        "assert not {'keras', 'tensorflow', 'sklearn', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, store.location, tmp_path / "v.keras"], check=True)
    assert_allclose(
        keras.saving.load_model(tmp_path / "v.keras")(X), np.mean(outputs, 0), atol=1e-6
    )


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(3, "softmax")

    def call(self, x):
        return self.dense(x)


def test_a_subclassed_models_vote_becomes_a_folder(store, tmp_path, capsys):
    model = Subclassed()
    model(X)
    model.compile(loss="sparse_categorical_crossentropy")
    record(store, "m", model, X)
    vote = store.ensemble("ce", k=3, vote="stacked", data=(X, Y), model=Subclassed)
    assert vote.natural_ending == ""
    folder = vote.save(tmp_path / "vote.keras")
    assert folder == tmp_path / "vote" and "load_vote" in capsys.readouterr().err
    assert_allclose(ckptstore.load_vote(folder, Subclassed).predict(X), vote.predict(X), atol=1e-6)
    with pytest.raises(CkptError, match="not an exported vote"):
        ckptstore.load_vote(tmp_path)


class Shuffled(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.batches = np.array_split(RANDOM.permutation(len(X)), 3)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[self.batches[index]], Y[self.batches[index]]


def test_data_sets_score_as_arrays_do(store):
    [expected] = record(store, "m", classifier(), X, epochs=1)
    history = store.history("m")
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(40).batch(16)
    for data in (dataset, Shuffled(), (X, np.eye(3)[Y])):
        assert Holdout(history, data).loss(history[0]) == pytest.approx(log_loss(Y, expected), 1e-5)
    with pytest.raises(CkptError, match="for ever"):
        Holdout(history, dataset.repeat()).loss(history[0])
    with pytest.raises(CkptError, match=r"takes .*\[None, 5\].*\[40, 4\]"):
        Holdout(history, (X[:, :4], Y)).loss(history[0])


def test_compare_reproduces_a_real_fit_from_its_saved_split_and_recalibrates(store):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((5,)), layers.BatchNormalization(), layers.Dense(3, "softmax")]
    )
    model.compile("sgd", "sparse_categorical_crossentropy")
    with store.autorecord("m", save_validation=True):
        model.fit(X, Y, sample_weight=1 + Y, validation_split=0.5, epochs=3, verbose=0)
    options = {"k": 3, "strategies": ["best", "cs"], "recalibrate": 3 * X}
    comparison = store.compare("m", **options)
    assert comparison.notes == () and comparison.samples == 20
    assert {row.label for row in comparison.results} == {"best", "best --recalibrate", "cs -k 3"}
    for row in comparison.results:
        found = log_loss(Y[20:], row.recipe.predict(X[20:]), sample_weight=1 + Y[20:])
        assert row.validation["log_loss"] == pytest.approx(found, 1e-5)


def test_an_ignored_class_is_not_scored(store):
    model = classifier()
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=255))
    [p] = record(store, "m", model, X, epochs=1)
    holdout = Holdout(store.history(), (X, np.r_[[255] * 10, Y[10:]]))
    assert holdout.loss(store.history()[0]) == pytest.approx(log_loss(Y[10:], p[10:]), 1e-5)


def test_a_vote_of_imported_files_is_one_file_too(store, tmp_path):
    (tmp_path / "cnn").mkdir()
    x, each = np.random.default_rng(0).normal(size=(5, 4)), []
    for epoch in (1, 2):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.save(tmp_path / "cnn" / f"epoch{epoch}-val_loss0.{epoch}0.keras")
        each.append(keras.ops.softmax(model(x)))
    store.import_(tmp_path / "cnn")
    vote = keras.saving.load_model(store.ensemble("ce", k=2).save(tmp_path / "vote.keras"))
    np.testing.assert_allclose(vote(x), np.mean(each, 0), rtol=1e-5)
