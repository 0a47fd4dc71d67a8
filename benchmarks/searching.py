"""Choosing and fitting votes on cached predictions, beside NumPy and scikit-learn."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression

import ckptstore
from benchmarks.harness import Row, against, race
from ckptstore import Holdout, Vote

_JOB = "Searching and stacking, from predictions in memory"
_CANDIDATES = _ROUNDS = 20
_CASES = {
    "10 classes, 50,000 samples": (10, (50_000,)),
    "100 classes, 10,000 samples": (100, (10_000,)),
    "4 classes, 25 images of 128 by 128": (4, (25, 128, 128)),
}


def rows(scratch: Path, names: list[str]) -> Iterator[Row]:
    for case, (classes, positions) in _CASES.items():
        history, holdout = _run(scratch / "searching", classes, positions)
        yield from _greedy(case, history, holdout)
        if classes == 10:
            yield _stacked(case, history.best(5), holdout)
        shutil.rmtree(scratch / "searching")


def _run(folder: Path, classes: int, positions: tuple[int, ...]):
    """Each checkpoint is the model that drew the labels, with noise on its weights."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(classes, "softmax")]
    model = keras.Sequential([keras.Input((*positions[1:], 20)), *layers])
    model.compile(loss="sparse_categorical_crossentropy")
    model.set_weights(truth := [3 * array for array in model.get_weights()])
    x = np.random.normal(size=(*positions, 20)).astype(np.float32)
    p = model.predict_on_batch(x)
    y = (np.log(p + 1e-30) + np.random.gumbel(size=p.shape)).argmax(-1)
    store = ckptstore.open(folder)
    with store.record() as run:
        for number in range(_CANDIDATES):
            model.set_weights([np.random.normal(array, array.std() / 4) for array in truth])
            run.add(model, metrics={"val_loss": number})
    holdout = Holdout(history := store.history(), (x, y))
    holdout.prefetch(history)
    return history, holdout


def _greedy(case: str, history, holdout: Holdout) -> Iterator[Row]:
    y, members = holdout.labels[..., None], [holdout.predict(c) for c in history]

    def loss(true: np.ndarray) -> float:
        return -np.log(np.maximum(true, 1e-7)).mean(dtype=np.float64)

    def plain() -> float:
        chosen, losses = [], []
        for _ in range(_ROUNDS):
            means = (sum(chosen, p) / (len(chosen) + 1) for p in members)
            tried = [loss(np.take_along_axis(mean, y, -1)) for mean in means]
            chosen.append(members[np.argmin(tried)])
            losses.append(min(tried))
        return min(losses)

    def running() -> float:
        evidence, total, losses = [np.take_along_axis(p, y, -1) for p in members], 0, []
        for count in range(1, _ROUNDS + 1):
            tried = [loss((total + true) / count) for true in evidence]
            total = total + evidence[np.argmin(tried)]
            losses.append(min(tried))
        return min(losses)

    def ours() -> float:
        return holdout.loss(ckptstore.strategy("greedy")(history, holdout))

    contenders = {"ours": ours, "plain loop": plain, "float32 running sum": running}
    np.testing.assert_allclose([plain(), running()], ours(), rtol=1e-4)
    times = race(contenders, 3, warm_up=False)
    yield against(_JOB, f"`greedy`, {case}", times, 2, "plain loop")
    yield against(_JOB, f"`greedy`, {case}", times, None, "float32 running sum")


def _stacked(case: str, members, holdout: Holdout) -> Row:
    def ours() -> float:
        return holdout.loss(Vote(members).fitted("stacked", holdout))

    def library() -> float:
        logs = np.log(np.clip([holdout.predict(member) for member in members], 1e-7, 1))
        x = np.hstack([mean := logs.mean(0), *(logs - mean) / 10])
        x, y = x - x.mean(0), holdout.labels
        p = LogisticRegression(solver="newton-cg").fit(x, y).predict_proba(x)
        return -np.log(p[np.arange(len(y)), y]).mean()

    np.testing.assert_allclose(ours(), library(), rtol=5e-3)
    times = race({"ours": ours, "scikit-learn": library}, 3, warm_up=False)
    return against(_JOB, f"`stacked`, {case}", times, 2)
