"""`compare`, beside a loop of `set_weights` and `predict` that gives the same rows."""

import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import psutil
from sklearn.metrics import log_loss

import ckptstore
from benchmarks.commands import trained
from benchmarks.harness import Row, against, race

_KS = range(1, 11)
_STRATEGIES = ["cs", "lks", "swa", "ce"]


def rows(scratch: Path, names: list[str]) -> Iterator[Row]:
    for width in (256, 1536):
        yield from _compare(scratch / f"comparing-{width}", width)


def _compare(folder: Path, width: int) -> Iterator[Row]:
    model, (x, y) = trained(folder, 5000, width)
    store = ckptstore.open(folder)
    case = f"{model.count_params():,} weights, 5,000 samples, ten values of k"
    weights = {c: list(c.weights.load().values()) for c in store.history()}

    def forget(name: str = "") -> None:
        for cached in folder.glob("archive.zarr/cache/*/"):
            shutil.rmtree(cached)

    def ours(strategies: list[str] = _STRATEGIES):
        return store.compare(data=(x, y), k=_KS, strategies=strategies)

    def predict(members: frozenset) -> np.ndarray:
        columns = zip(*(weights[member] for member in members), strict=True)
        model.set_weights([np.mean(column, axis=0, dtype=np.float64) for column in columns])
        return model.predict(x, batch_size=256, verbose=0)

    def loop(predict) -> list[float]:
        scores = []
        for row in results:
            members = [checkpoint for checkpoint, _ in row.recipe.checkpoints]
            groups = [[member] for member in members] if row.strategy == "ce" else [members]
            scores.append(log_loss(y, np.mean([predict(frozenset(g)) for g in groups], axis=0)))
        return scores

    # `compare` also cross-fits a weighted and a stacked vote, which the loop is spared.
    results = [row for row in ours().results if not row.cross_fitted]
    np.testing.assert_allclose(loop(predict), [r.validation["log_loss"] for r in results], 1e-4)
    contenders = {
        "ours": ours,
        "plain loop": lambda: loop(predict),
        "loop that remembers predictions": lambda: loop(cache(predict)),
    }
    times = race(contenders, 3, forget, warm_up=False)
    yield against("A first `compare`", case, times, 2, "plain loop")
    yield against("A first `compare`", case, times, None, "loop that remembers predictions")

    def bytes_read(job) -> int:
        before = psutil.Process().io_counters().read_chars
        job()
        return psutil.Process().io_counters().read_chars - before

    forget()
    swept = bytes_read(lambda: ours(["cs"]))
    apart = bytes_read(lambda: [store.ensemble("cs", k=k).weights.load() for k in _KS])
    sizes = f"{swept / 1e6:.1f} MB", f"{apart / 1e6:.1f} MB for ten averages"
    yield Row("Bytes read by `compare`", case, *sizes, apart / swept, 2)
