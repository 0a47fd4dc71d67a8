"""Checks that any strategy's author can run, on small runs made for the purpose."""

import math
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckptstore import registry
from ckptstore.errors import CkptError, require
from ckptstore.history import History
from ckptstore.notices import collected
from ckptstore.recipes.base import Recipe
from ckptstore.recipes.weights import Blend, Merge
from ckptstore.scoring.holdout import Holdout
from ckptstore.store import Store

_LOSSES = [0.9, 0.7, 0.5, 0.6, 0.55, 0.4, 0.35, 0.45, 0.3, 0.38, 0.42, 0.5]
_AWKWARD: dict[str, Sequence[float | None]] = {
    "one checkpoint": [0.5],
    "the best checkpoint first": [0.1, 0.5, 0.6],
    "NaN and unvalidated epochs": [math.nan, 0.5, None, 0.4, math.nan],
    "no metrics": [None, None, None],
}


def check_strategy(strategy: str | Callable[..., Recipe], **options: Any) -> None:
    """Raise `AssertionError` unless a strategy, or a registered name, keeps the contract.

    It must have a docstring, choose its members from the history, choose the same ones again, and
    give usable weights. On an awkward run it must work or raise `CkptError`. A strategy that
    takes a `Holdout` is tried on a tiny Keras model.
    """
    try:
        if isinstance(strategy, str):
            loaded = registry.strategy(strategy)
        else:
            loaded = registry.Strategy.of(strategy, getattr(strategy, "__name__", "strategy"))
    except CkptError as error:
        raise AssertionError(str(error)) from error
    _expect(bool(loaded.summary), loaded, "has no docstring, which is its help")
    with tempfile.TemporaryDirectory() as folder, collected():
        trial = _Trial(Store(folder), loaded, options)
        trial.check_ordinary()
        for case, losses in _AWKWARD.items():
            trial.check_awkward(case, losses)


class _Trial:
    def __init__(self, store: Store, strategy: registry.Strategy, options: dict[str, Any]) -> None:
        self._store, self._strategy, self._options = store, strategy, options
        self._random = np.random.default_rng(0)
        x = self._random.normal(size=(60, 16)).astype(np.float32)
        self._origin = self._random.normal(size=(16, 3)).astype(np.float32)
        self._data = (x, (x @ self._origin).argmax(axis=1))
        self._model = _keras_model() if strategy.holdout_parameter else None

    def check_ordinary(self) -> None:
        history = self._history("ordinary", _LOSSES)
        try:
            recipe, again = self._apply(history), self._apply(history)
        except CkptError as error:
            raise AssertionError(f"on an ordinary run: {error}") from error
        same = recipe.checkpoints == again.checkpoints
        _expect(same, self._strategy, "chose differently the second time; seed its randomness")

    def check_awkward(self, case: str, losses: Sequence[float | None]) -> None:
        try:
            self._apply(self._history(case, losses))
        except CkptError as error:
            if error.__cause__ is not None and not isinstance(error.__cause__, CkptError):
                raise AssertionError(
                    f"on a run with {case}: {error} Handle that case, or raise NotApplicableError."
                ) from error

    def _apply(self, history: History) -> Recipe:
        holdout = Holdout(history, self._data) if self._model else None
        recipe = self._strategy(history, holdout, **self._options)
        inside = all(checkpoint in history for checkpoint, _ in recipe.checkpoints)
        _expect(inside, self._strategy, "chose a checkpoint that is not in the history")
        recipe.check()
        if isinstance(recipe, Blend):
            recipe.weights.load()
        if isinstance(recipe, Merge):
            block = self._random.normal(size=(len(recipe.members), 10))
            halves = [recipe.function(half.copy()) for half in np.hsplit(block, 2)]
            apart = np.allclose(recipe.function(block), np.concatenate(halves))
            _expect(apart, self._strategy, "has a merge function that mixes columns")
        return recipe

    def _history(self, name: str, losses: Sequence[float | None]) -> History:
        names = [f"{name} {number}" for number in range(1 + self._strategy.takes_runs)]
        for run_name in names:
            with self._store.record(run_name) as run:
                for epoch, loss in enumerate(losses, 1):
                    if epoch % 4 == 1:
                        run.new_cycle()
                    metrics = {} if loss is None else {"val_loss": loss, "val_accuracy": 1 - loss}
                    run.add(self._weights(epoch), epoch=epoch, step=10 * epoch, metrics=metrics)
        return self._store.history(*names)

    def _weights(self, epoch: int) -> Any:
        kernel = self._origin + self._random.normal(scale=0.3, size=(16, 3)).astype(np.float32)
        if self._model is None:
            return {"kernel": kernel, "mask": np.array([0, -np.inf]), "batches": np.int64(epoch)}
        self._model.set_weights([kernel])
        return self._model


def _keras_model() -> Any:
    keras = require("keras", "tensorflow")
    layer = keras.layers.Dense(3, activation="softmax", use_bias=False)
    model = keras.Sequential([keras.Input((16,)), layer])
    model.compile(loss="sparse_categorical_crossentropy")
    return model


def _expect(condition: bool, strategy: registry.Strategy, complaint: str) -> None:
    if not condition:
        raise AssertionError(f"strategy {strategy.name!r} {complaint}.")
