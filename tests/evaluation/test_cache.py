"""Nothing is predicted twice, and nothing stale is ever used."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ckptstore import Average, CkptError, Holdout
from ckptstore.archive.contents import StoredPart
from ckptstore.blocks import length
from ckptstore.engine.running import RunningMean
from ckptstore.runtime import Runtime
from tests.evaluation.linear import labelled, loss, probabilities, record


def test_changed_inputs_or_factory_miss_the_cache_and_changed_labels_need_no_model(
    store, weights, val, meter
):
    history, (x, y) = store.history("a"), val
    changed = x.copy()
    changed[-1] += 1
    for data, model, runs in [
        ((x, y), None, 1),
        ((x.copy(), y), None, 1),
        ((x, y[::-1]), None, 1),
        ((changed, y), None, 2),
        ((x, y), lambda: "one", 3),
        ((x, y), lambda: "another", 4),
    ]:
        found = Holdout(history, data, Runtime(model)).scores(history[0])["log_loss"]
        assert found == pytest.approx(loss(probabilities(weights[1], data[0]), data[1]))
        assert len(meter.loaded) == runs


def test_a_reshuffled_data_set_hits_the_cache(store, weights, val, meter):
    history = store.history("a")
    for seed in (0, 1):
        batches = np.array_split(np.random.default_rng(seed).permutation(300), 7)
        holdout = Holdout(history, ((val[0][rows], val[1][rows]) for rows in batches))
        expected = loss(probabilities(weights[1], val[0]), val[1])
        assert holdout.loss(history[0]) == pytest.approx(expected)
        assert loss(holdout.predict(history[0]), holdout.labels) == pytest.approx(expected)
    assert len(meter.loaded) == 1


def test_the_users_data_is_not_stored(store, weights, val):
    store.compare(data=val, k=2)
    stored = b"".join(f.read_bytes() for f in Path(store.location).rglob("*") if f.is_file())
    assert (val[0] @ weights[store.history().best()[0].epoch])[5].tobytes() in stored
    assert val[0][5].tobytes() not in stored and val[1][:20].tobytes() not in stored


def test_predictions_beyond_the_memory_budget_come_back_from_the_store(
    store, weights, val, meter, monkeypatch
):
    monkeypatch.setattr("ckptstore.scoring.cache._MEMORY_BYTES", 1)
    store.ensemble("greedy", data=val, rounds=2)
    assert len(meter.loaded) == len(weights)


def test_ten_values_of_k_read_under_half_of_what_ten_averages_do(store, val, meter, monkeypatch):
    record(store, "a", val, epochs=12)
    read = []

    def counted(method):
        def call(self, block, *out):
            read.extend([length(block)] * (block[0].name == "w"))
            return method(self, block, *out)

        return call

    for name in ("read_into", "borrow"):
        monkeypatch.setattr(StoredPart, name, counted(getattr(StoredPart, name)))
    ks = range(2, 12)
    for strategy in ("cs", "swa"):
        read.clear()
        separate = {store.ensemble(strategy, k=k).weights["w"].tobytes() for k in ks}
        apart = sum(read)
        read.clear()
        store.compare(data=val, test=labelled(50, 3), k=ks, strategies=strategy)
        assert sum(read) <= apart / 2
        assert separate <= set(meter.loaded)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_the_running_mean_equals_the_engines(store, dtype):
    random = np.random.default_rng(0)
    with store.record("a") as run:
        for epoch in range(1, 8):
            w = np.r_[random.normal(size=500), -0.0].astype(dtype)
            late, mask = np.full((), epoch // 5, dtype), np.array([-np.inf, 0.1], dtype)
            run.add({"w": w, "late": late, "mask": mask, "n": np.array(epoch)}, epoch=epoch)
    history, running = store.history("a"), RunningMean()
    for picks in ([0, 1], [0, 1, 2], [0, 1, 3], [0, 1, 3, 5], [2, 0, 1, 3, 6], [4, 5], [1, 1, 2]):
        members = [history[i] for i in picks]
        engine = Average(members).weights
        assert running.of(members, engine).fingerprint() == engine.fingerprint()


def test_the_running_mean_spans_blocks_and_members_in_another_order(store, monkeypatch):
    monkeypatch.setattr("ckptstore.blocks.BLOCK_BYTES", 256)
    monkeypatch.setattr("ckptstore.tensors.BLOCK_BYTES", 256)
    random, dtypes = np.random.default_rng(0), {"a": "f4", "b": "f2", "c": "f4", "d": "f2"}
    with store.record("a") as run:
        for _ in range(5):
            names = map(str, random.permutation(list(dtypes)))
            run.add({n: random.normal(size=ord(n) * 3).astype(dtypes[n]) for n in names})
    history, running = list(store.history("a")), RunningMean()
    for k in range(2, 6):
        engine = Average(history[:k]).weights
        assert running.of(history[:k], engine).fingerprint() == engine.fingerprint()


def test_the_running_mean_leaves_diverged_weights_for_the_engine_to_refuse(store):
    with store.record("a") as run:
        for epoch, value in enumerate([1, np.nan, 3], 1):
            run.add({"w": np.float32([value])}, epoch=epoch)
    members = list(store.history("a"))
    with pytest.raises(CkptError, match="diverged"):
        RunningMean().of(members, Average(members).weights).load()


def test_an_executor_gives_the_same_rows(store, val, meter):
    for name in "ab":
        record(store, name, val, epochs=5)
    with ThreadPoolExecutor(2) as executor:
        remote = store.compare("a", data=val, executor=executor, k=[2, 3])
    assert 1 <= meter.built <= 2
    assert remote.rows() == store.compare("b", data=val, k=[2, 3]).rows()


def test_small_logits_are_not_taken_for_probabilities(store, meter):
    x, y = np.float32([[0.1], [0.2], [0.9]]), np.array([0, 1, 1])
    with store.record("a") as run:
        for epoch, w in enumerate([1, 5], 1):
            run.add({"w": np.float32([[w]])}, epoch=epoch)
    history = store.history("a")
    holdout = Holdout(history, (x, y))
    np.testing.assert_allclose(holdout.predict(history[1]), 1 / (1 + np.exp(-5 * x)), 1e-6)
    np.testing.assert_allclose(holdout.predict(history[0]), 1 / (1 + np.exp(-x)), 1e-6)
