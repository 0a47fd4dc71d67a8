import contextlib
import gc
import itertools
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from ckptstore import models, samples
from ckptstore.archive.writer import Writer
from ckptstore.errors import CkptError, StorageError
from ckptstore.keras import Recorder
from tests.keras import zoo
from tests.keras.zoo import WORDS, X, Y


def reloaded_loss(checkpoint, x=X, factory=None):
    runner = models.runner(checkpoint.blueprint, factory)
    runner.model.run_eagerly = True
    runner.load(checkpoint.weights)
    [probabilities] = runner.predict([x[32:]])[0].values()
    return zoo.log_loss(probabilities)


def places(store, *runs):
    return [(c.epoch, c.step, c.cycle) for c in store.history(*runs)]


def raising(hook, at):
    def stop(number, logs):
        if number == at:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(**{hook: stop})


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (zoo.batch_norm, X),
        (zoo.normalization, X),
        (zoo.shared_and_nested, X),
        (zoo.subclassed, X),
        (zoo.lora, X),
        (zoo.mixed_precision, X),
        (zoo.lookup, Y * 7),
        (zoo.text, WORDS),
        (lambda: zoo.text("tf_idf"), WORDS),
    ],
)
def test_every_checkpoint_reproduces_its_val_loss(store, build, x):
    logs = zoo.fit(build(), Recorder(store, "run"), x=x)
    history = store.history("run")
    assert [c.metrics["val_loss"] for c in history] == logs["val_loss"]
    factory = zoo.Subclassed if build is zoo.subclassed else None
    assert [reloaded_loss(c, x, factory) for c in history] == pytest.approx(logs["val_loss"], 1e-4)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_ema_weights_are_the_validated_ones_wherever_the_recorder_stands(
    store, order, swap_on_epoch
):
    model = zoo.ema()
    callbacks = [Recorder(store, "run"), keras.callbacks.SwapEMAWeights(swap_on_epoch)][::order]
    logs = zoo.fit(model, *callbacks)
    *epochs, final = store.history("run")
    assert [reloaded_loss(c) for c in epochs] == pytest.approx(logs["val_loss"], 1e-4)
    assert (final.tag, final.fingerprint) == ("final", models.capture(model).weights.fingerprint())


def test_stock_keras_loads_an_export(store, tmp_path):
    model = zoo.text()
    zoo.fit(model, Recorder(store, "run"), x=WORDS)
    path = store.ensemble("swa", "run", k=1).save(tmp_path / "m.keras")
    np.testing.assert_array_equal(keras.saving.load_model(path)(WORDS), model(WORDS))


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((4,)), layers.Dense(4)])
        self.generator_optimizer = keras.optimizers.Adam(0.1)

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.generator(x) ** 2)
        weights = self.generator.trainable_weights
        self.generator_optimizer.apply(tape.gradient(loss, weights), weights)
        return {"g_loss": loss}


def test_a_gan_is_recorded_without_validation_or_optimizers(store):
    gan = Gan()
    gan.compile(run_eagerly=True)
    gan.fit(X, batch_size=16, epochs=2, verbose=0, callbacks=[Recorder(store, "gan")])
    last = store.history("gan")[-1]
    assert places(store) == [(1, 3, 1), (2, 6, 1)]
    assert list(last.weights) == [f"generator/layers/dense/vars/{i}" for i in (0, 1)]
    assert (list(last.metrics), last.learning_rate) == (["g_loss"], None)
    np.testing.assert_array_equal(next(iter(last.weights.values())), gan.get_weights()[0])


@pytest.mark.parametrize("initial_epoch", [0, 1, 2])
def test_a_second_fit_is_a_new_cycle_and_epochs_keep_counting(store, initial_epoch):
    model = zoo.batch_norm()
    model.layers[1].trainable = False
    zoo.fit(zoo.compiled(model), Recorder(store, "run"))
    model.trainable = True
    zoo.compiled(model, keras.optimizers.SGD(0.01))
    zoo.fit(model, Recorder(store, "run"), initial_epoch=initial_epoch, epochs=initial_epoch + 2)
    assert len(store.runs()) == 1
    assert places(store) == [(1, 2, 1), (2, 4, 1), (3, 6, 2), (4, 8, 2)]
    assert [c.learning_rate for c in store.history()] == pytest.approx([0.05, 0.05, 0.01, 0.01])
    for checkpoint in store.history():
        assert reloaded_loss(checkpoint) == pytest.approx(checkpoint.metrics["val_loss"], 1e-4)


class Batches(keras.utils.PyDataset):
    def __init__(self, pair):
        super().__init__()
        self.pair, self.reads = pair, 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.reads += 1
        return tuple(array[index * 5 :][:5] for array in self.pair)


def sliced(pair):
    return tf.data.Dataset.from_tensor_slices(pair)


def read_once(pair):
    batches = iter(sliced(pair).batch(5).as_numpy_iterator())
    signature = sliced(pair).batch(5).element_spec
    return tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(
    ("form", "steps"),
    [
        (tuple, None),
        (lambda pair: sliced(pair).batch(5), None),
        (lambda pair: sliced(pair).shuffle(16).batch(5).repeat(), 4),
        (lambda pair: sliced(pair).filter(lambda *_: True).batch(5), None),
        (Batches, None),
        (lambda pair: (Batches(pair)[i % 4] for i in itertools.count()), 4),
    ],
)
def test_folds_are_siblings_that_are_not_ranked_as_one_pool(store, form, steps):
    with store.autorecord("fold"):
        for rows in (slice(0, 16), slice(32, 48), slice(47, 31, -1)):
            validation = form((X[rows], Y[rows]))
            zoo.fit(zoo.stack(), epochs=1, validation_data=validation, validation_steps=steps)
    assert store.checkpoint("fold:1").validated_on == samples.identify((X[:16], Y[:16]))
    assert [run.name for run in store.runs()] == ["fold", "fold-2", "fold-3"]
    assert len({run.family for run in store.runs()}) == 1
    assert not store.history("fold", "fold-2").one_pool
    assert store.history("fold-2", "fold-3").one_pool


def test_a_model_that_is_reset_for_each_fold_makes_a_run_for_each(store):
    model = zoo.stack()
    initial = model.get_weights()
    with store.autorecord("fold"):
        for rows in (slice(0, 16), slice(32, 48)):
            model.set_weights(initial)
            for _ in range(2):
                zoo.fit(model, epochs=1, validation_data=(X[rows], Y[rows]))
    assert [(run.name, len(run.history)) for run in store.runs()] == [("fold", 2), ("fold-2", 2)]
    assert not store.history("fold*").one_pool


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_identifying_validation_data_takes_nothing_from_keras(store):
    plain, recorded = Batches((X[32:], Y[32:])), Batches((X[32:], Y[32:]))
    zoo.fit(zoo.stack(), epochs=1, validation_data=plain)
    zoo.fit(zoo.stack(), Recorder(store, "a"), epochs=1, validation_data=recorded)
    assert recorded.reads == plain.reads
    once = read_once((X[32:], Y[32:]))
    logs = zoo.fit(zoo.stack(), Recorder(store, "b"), epochs=1, validation_data=once)
    assert logs["val_loss"] == pytest.approx([reloaded_loss(store.checkpoint("b:1"))], 1e-4)


@pytest.mark.parametrize("same_object", [False, True])
def test_resuming_keeps_history_up_to_the_starting_point(store, same_object):
    model = zoo.stack()
    zoo.fit(model, Recorder(store, "run"), epochs=4)
    before = store.history("run")
    model = model if same_object else zoo.stack()
    models.load_into(model, before[1].weights, before[1].blueprint)
    zoo.fit(model, Recorder(store, "run"), initial_epoch=2, epochs=3)
    after = store.history("run")
    assert [(c.epoch, c.step) for c in after] == [(1, 2), (2, 4), (3, 6)]
    assert after[:2] == before[:2] and after[2] != before[2]


def test_resuming_from_the_best_weights_at_the_last_epoch_drops_nothing(store):
    zoo.fit(zoo.stack(), Recorder(store, "run"), epochs=3)
    model, first = zoo.stack(), store.checkpoint("run:1")
    models.load_into(model, first.weights, first.blueprint)
    zoo.fit(model, Recorder(store, "run"), initial_epoch=3, epochs=4)
    assert [c.epoch for c in store.history("run")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("loaded", "initial_epoch", "run"), [(0, 2, "a"), (1, 0, "a"), (1, 2, "b")]
)
def test_other_experiments_never_join_a_run(store, loaded, initial_epoch, run):
    zoo.fit(zoo.stack(), Recorder(store, "a"))
    model, last = zoo.stack(), store.checkpoint("a:last")
    if loaded:
        models.load_into(model, last.weights, last.blueprint)
    zoo.fit(model, Recorder(store, run), initial_epoch=initial_epoch, epochs=initial_epoch + 1)
    assert len(store.runs()) == 2
    assert [c.epoch for c in store.history(run)] == [initial_epoch + 1]


@pytest.mark.parametrize(
    ("by_hand", "hook", "validation"),
    [
        (True, "on_epoch_begin", {}),
        (False, "on_epoch_end", {}),
        (False, "on_epoch_end", {"validation_data": None}),
    ],
)
def test_backup_and_restore_resumes_the_run(store, tmp_path, by_hand, hook, validation):
    def train(*more):
        callbacks = [keras.callbacks.BackupAndRestore(tmp_path / "backup"), *more]
        with contextlib.nullcontext() if by_hand else store.autorecord("run"):
            callbacks += [Recorder(store, "run")] * by_hand
            zoo.fit(zoo.stack(), *callbacks, epochs=4, **validation)

    with pytest.raises(KeyboardInterrupt):
        train(raising(hook, 2))
    train()
    assert len(store.runs()) == 1
    assert places(store) == [(1, 2, 1), (2, 4, 1), (3, 6, 1), (4, 8, 1)]


def test_every_adds_checkpoints_within_epochs(store):
    model, seen = zoo.stack(), []
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(
            models.capture(model).weights.fingerprint()
        )
    )
    zoo.fit(model, Recorder(store, "run", every=2), spy, batch_size=11)
    history = store.history("run")
    assert [(c.epoch, c.step, bool(c.metrics)) for c in history] == [
        (1, 2, False),
        (1, 3, True),
        (2, 4, False),
        (2, 6, True),
    ]
    assert [c.fingerprint for c in history] == [seen[c.step - 1] for c in history]


@pytest.mark.filterwarnings("ignore:Your input ran out", "ignore:`shuffle=True`")
def test_steps_are_counted_in_a_data_set_of_unknown_length(store):
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(12).filter(lambda *_: True)
    zoo.stack().fit(dataset, epochs=2, verbose=0, callbacks=Recorder(store, "run", every=4))
    assert places(store) == [(1, 4, 1), (2, 8, 1)]


def test_the_recorder_leaves_asynchronous_callbacks_on(store, monkeypatch):
    monkeypatch.setattr(keras.src.backend, "IS_THREAD_SAFE", True)  # as on JAX and torch
    assert keras.callbacks.CallbackList([Recorder(store)])._async_train


def test_epochs_without_validation_are_kept_and_not_ranked(store):
    zoo.fit(zoo.stack(), Recorder(store, "run"), epochs=3, validation_freq=2)
    assert len(store.history("run")) == 3
    assert [c.epoch for c in store.history("run").best(3)] == [2]


@pytest.mark.parametrize(
    "validation",
    [
        lambda: {"validation_split": 1 / 3},
        lambda: {"validation_data": [X[32:], Y[32:]]},
        lambda: {
            "validation_data": tf.data.Dataset.from_tensor_slices((X, Y))
            .skip(32)
            .batch(8)
            .repeat(),
            "validation_steps": 2,
        },
    ],
)
def test_validation_data_is_stored_only_on_request(store, validation):
    for run, save in (("with", True), ("without", False)):
        recorder = Recorder(store, run, save_validation=save)
        zoo.stack().fit(X, Y, verbose=0, callbacks=[recorder], **validation())
    saved = store.checkpoint("with:1").validation
    np.testing.assert_array_equal(saved["x"], X[32:])
    np.testing.assert_array_equal(saved["y"], Y[32:])
    assert store.checkpoint("without:1").validation is None


def test_directions_come_from_the_compiled_metrics(store):
    metrics = [
        keras.metrics.SparseCategoricalAccuracy(name="m"),
        keras.metrics.SparseCategoricalCrossentropy(name="m"),
        keras.metrics.MeanMetricWrapper(lambda y, p: p[:, 0], name="unknown"),
    ]
    zoo.fit(zoo.stack(metrics=metrics), Recorder(store, "run"), epochs=1)
    assert store.history("run", metric="val_m").mode == "max"
    assert store.history("run", metric="val_m_1").mode == "min"
    with pytest.raises(CkptError, match="--mode"):
        store.history("run", metric="val_unknown").best()


def test_the_learning_rate_is_the_one_that_a_later_scheduler_set(store):
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1))
    zoo.fit(zoo.stack(), Recorder(store, "run"), scheduler)
    assert [c.learning_rate for c in store.history("run")] == pytest.approx([0.1, 0.05])


@pytest.mark.parametrize("broken", [(Writer, "draft"), (Writer, "__init__"), (models, "capture")])
def test_a_failed_checkpoint_is_announced_and_raised_only_at_the_end(
    store, monkeypatch, capsys, broken
):
    original, calls = getattr(*broken), []

    def fail_once(*args, **kwargs):
        calls.append(args)
        if len(calls) == 1:
            raise StorageError("the disk is full.")
        return original(*args, **kwargs)

    monkeypatch.setattr(*broken, fail_once)
    with pytest.raises(StorageError, match="the disk is full"):
        zoo.fit(zoo.stack(), Recorder(store, "run"), epochs=3)
    assert "Training goes on" in capsys.readouterr().err
    assert [c.epoch for c in store.history("run")] == [2, 3]


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"every": 1.5}, {"keep": "best=-1"}, {"run": ""}]
)
def test_bad_options_are_refused_before_training(store, options):
    with pytest.raises(CkptError):
        Recorder(store, **options)


def test_autorecord_takes_callbacks_in_every_form_and_leaves_them_as_they_were(store):
    model, ended = zoo.stack(), []
    own = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ended.append(1))
    as_list, as_object = [own], keras.callbacks.CallbackList([own], model=model)
    with store.autorecord("run"):
        for callbacks in (None, own, as_list, (own,), as_object):
            model.fit(X, Y, verbose=0, callbacks=callbacks)
        model.fit(X, Y, None, 1, 0, as_list)
    model.fit(X, Y, verbose=0)
    assert (as_list, as_object.callbacks, len(ended)) == ([own], [own], 5)
    assert [c.epoch for c in store.history("run")] == [1, 2, 3, 4, 5, 6]
    assert "fit" not in vars(keras.Model)


def test_a_script_with_its_own_recorder_is_recorded_once(store, capsys):
    with store.autorecord("outer"):
        zoo.fit(zoo.stack(), Recorder(store, "own"))
    assert [run.name for run in store.runs()] == ["own"]
    assert "nothing was recorded" not in capsys.readouterr().err


def test_only_rank_0_records(store, monkeypatch):
    zoo.fit(zoo.stack(), Recorder(store, "first"), epochs=1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    zoo.fit(zoo.stack(), Recorder(store, "second"), epochs=1)
    assert [run.name for run in store.runs()] == ["first"]


def test_a_stray_rank_variable_loses_nothing(store, monkeypatch):
    monkeypatch.setenv("RANK", "8")  # a script's LoRA rank, say
    zoo.fit(zoo.stack(), Recorder(store, "run"), epochs=1)
    assert len(store.history("run")) == 1


def test_a_sweep_keeps_no_finished_recording_or_model_alive(store, monkeypatch):
    recordings, record = [], store.record
    monkeypatch.setattr(store, "record", lambda *a, **k: watched(record(*a, **k)))

    def watched(recording):
        recordings.append(weakref.ref(recording))
        return recording

    with store.autorecord("sweep"):
        kept, dropped = zoo.stack(), zoo.stack()
        for model in (kept, dropped):
            zoo.fit(model, epochs=1)
        gone = weakref.ref(dropped)
        del model, dropped
        for thread in threading.enumerate():
            if thread.name == "ckptstore-writer":
                thread.join()
        gc.collect()
        assert [ref() for ref in (*recordings, gone)] == [None] * 3


def test_a_large_embedding_is_recorded_as_it_was_after_each_sparse_update(store):
    layers = [keras.layers.Embedding(1 << 14, 8), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((1,), dtype="int32"), *layers])
    model.compile("sgd", "mse")
    seen = []
    witness = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(model.get_weights()[0])
    )
    model.fit(np.arange(8), np.ones(8), epochs=3, verbose=0, callbacks=[Recorder(store), witness])
    assert not np.array_equal(seen[0], seen[1])
    for checkpoint, table in zip(store.history(), seen, strict=True):
        np.testing.assert_array_equal(checkpoint.weights["layers/embedding/vars/0"], table)
