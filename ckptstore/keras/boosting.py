"""Snapshot boosting, after Zhang et al. (2020)."""

# Or `inspect.signature` would fail on the names that only a type checker imports.
from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from ckptstore.errors import CkptError
from ckptstore.keras.recorder import Recorder
from ckptstore.keras.restarts import require_settable_rate
from ckptstore.models.keras.layout import Layout
from ckptstore.models.keras.losses import loss_facts
from ckptstore.store import Location, Store

if TYPE_CHECKING:
    from ckptstore.recipes.base import Recipe


def snapshot_boost(
    build: Callable[[], keras.Model],
    x: Any,
    y: Any,
    *,
    validation_data: Any,
    store: Store | Location | None = None,
    run: str | None = None,
    rounds: int = 3,
    epochs: int = 100,
    batch_size: int = 32,
    batches: Callable[[Any, np.ndarray], Any] | None = None,
    first_learning_rate: float = 1e-3,
    learning_rate: float = 1e-2,
    plateau_factor: float = 0.5,
    plateau_patience: int = 5,
    min_learning_rate: float = 1e-4,
    patience: int = 10,
    class_term: float = 0.1,
    least_error: float = 1e-6,
    vote: str = "stacked",
    seed: int | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: int | str = "auto",
) -> Recipe:
    """Train a classifier in rounds that dwell on its mistakes, and vote with each round's best.

    `build` returns the model, compiled with `metrics=["accuracy"]`. Each round is one cycle of
    the run, of at most `epochs` epochs. It starts from the last round's snapshot (its best epoch
    by validation accuracy) with a fresh optimizer, on a resample in which that snapshot's
    mistakes are exp(beta) times as likely. With validation error e and C classes,

        beta = max(0, ln((1 - e) / e) / 2 + class_term * ln(C - 1))

    `batches(x, y)` may turn each round's arrays into augmented batches. The result is the `boost`
    strategy's vote, its meta-learner fitted on the validation data.
    """
    if isinstance(build, keras.Layer):
        raise CkptError("snapshot_boost takes a function that returns the model, not a model.")
    if min(rounds, epochs) < 1:
        raise CkptError(f"rounds and epochs must be 1 or more, not {rounds} and {epochs}.")
    if vote not in ("soft", "weighted", "hard", "stacked"):
        raise CkptError(f"vote must be soft, weighted, hard or stacked, not {vote!r}.")
    recorder = Recorder(store, run)
    model, y = build(), np.asarray(y)
    x = keras.tree.map_structure(np.asarray, x)
    require_settable_rate(model, "snapshot_boost")
    classes = _count_classes(model, _rows(x, slice(2)), y[:2])
    snapshot = _Snapshot(lambda error: beta(error, classes, class_term, least_error))
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    fresh = [variable.numpy() for variable in model.optimizer.variables]
    random = np.random.default_rng(seed)
    for number in range(rounds):
        rows: Any = slice(None)
        if number:
            wrong = _misclassified(model, x, y, batch_size)
            rows = resample(wrong, snapshot.beta, random)
        model.optimizer.set_weights(fresh)
        model.optimizer.learning_rate = learning_rate if number else first_learning_rate
        sample = _rows(x, rows), y[rows]
        model.fit(
            *([batches(*sample)] if batches else sample),
            batch_size=None if batches else batch_size,
            validation_data=validation_data,
            epochs=epochs,
            verbose=verbose,
            callbacks=[
                *callbacks,
                snapshot,
                keras.callbacks.ReduceLROnPlateau(
                    "val_accuracy",
                    factor=plateau_factor,
                    patience=plateau_patience,
                    min_lr=min_learning_rate,
                    mode="max",
                ),
                keras.callbacks.EarlyStopping("val_loss", patience=patience, mode="min"),
                recorder,
            ],
        )
        model.set_weights(snapshot.weights)
    session = recorder.session
    return session.store.ensemble(
        "boost", session.names[0], data=validation_data, vote=vote, model=build
    )


def beta(error: float, classes: int, class_term: float, least_error: float) -> float:
    """A snapshot's say in the vote, from its validation error."""
    error = min(max(error, least_error), 1 - least_error)
    return max(0.0, math.log((1 - error) / error) / 2 + class_term * math.log(classes - 1))


def resample(wrong: np.ndarray, beta: float, random: np.random.Generator) -> np.ndarray:
    """Draw as many rows as there are, with replacement: wrong ones exp(beta) times as often."""
    weights = np.where(wrong, math.exp(beta), 1.0)
    return random.choice(len(weights), len(weights), p=weights / weights.sum())


class _Snapshot(keras.callbacks.Callback):
    """Logs each epoch's beta, and holds the weights of the round's most accurate epoch."""

    def __init__(self, beta_of: Callable[[float], float]) -> None:
        super().__init__()
        self._beta_of = beta_of

    def on_train_begin(self, logs: Any = None) -> None:
        self._best = -math.inf

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        accuracy = logs["val_accuracy"]
        logs["boost_beta"] = self._beta_of(1 - accuracy)
        if accuracy > self._best:
            self._best, self.beta = accuracy, logs["boost_beta"]
            self.weights = self.model.get_weights()


def _count_classes(model: keras.Model, x: Any, y: np.ndarray) -> int:
    """Also refuses, before any training, a model that boosting does not suit."""
    scores = model.predict_on_batch(x)
    if not isinstance(scores, np.ndarray) or scores.ndim != 2:
        raise CkptError("snapshot_boost needs a classifier with one row of scores for a sample.")
    if "accuracy" not in model.evaluate(x, y, verbose=0, return_dict=True):
        raise CkptError('snapshot_boost ranks by accuracy. Compile with metrics=["accuracy"].')
    return max(scores.shape[1], 2)


def _misclassified(model: keras.Model, x: Any, y: np.ndarray, batch_size: int) -> np.ndarray:
    scores = model.predict(x, batch_size=batch_size, verbose=0)
    labels = y.argmax(axis=1) if y.size > len(y) else y.ravel()
    if scores.shape[1] > 1:
        return scores.argmax(axis=1) != labels
    [output] = loss_facts(model, list(Layout.of(model).layers.values()))["outputs"]
    return (scores.ravel() > (0 if output["from_logits"] else 0.5)) != labels


def _rows(x: Any, rows: Any) -> Any:
    return keras.tree.map_structure(lambda array: array[rows], x)
