import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptstore
from ckptstore import Average, CkptError, Merge, tensors
from tests.core.helpers import assert_same_bits, record, scalars

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@settings(max_examples=20)
@given(
    sizes=st.lists(st.integers(0, 300), min_size=1, max_size=5),
    shares=st.lists(st.sampled_from([1, 1, 2, 0.3]), min_size=2, max_size=5),
    seed=st.integers(0, 2**16),
)
def test_averages_and_merges_equal_numpy(tmp_path_factory, monkeypatch, sizes, shares, seed):
    monkeypatch.setattr("ckptstore.blocks.BLOCK_BYTES", 256)
    monkeypatch.setattr(tensors, "BLOCK_BYTES", 256)
    monkeypatch.setattr("ckptstore.engine.combined._SUMMED_BYTES", 96)
    store, random = ckptstore.open(tmp_path_factory.mktemp("s")), np.random.default_rng(seed)
    dtypes = random.choice(["f2", "f4", "f4", "f8"], len(sizes))
    frozen = random.normal(size=50).astype("f4")
    written = [
        {f"t{n}": random.normal(size=s).astype(dtypes[n]) for n, s in enumerate(sizes)}
        | {"frozen": frozen, "last": random.normal(size=9).astype("f4")}
        for _ in shares
    ]
    history = record(store, "r", written)
    shares = [1] * len(shares) if len(set(shares)) == 1 else shares
    mean, top = {}, {}
    for name, array in written[0].items():
        total = sum(s * w[name].astype("f8") for s, w in zip(shares, written, strict=True))
        mean[name] = (total / math.fsum(shares)).astype(array.dtype)
        top[name] = np.max([weights[name] for weights in written], axis=0)
    assert_same_bits(Average(history, shares).weights.load(), mean)
    assert_same_bits(Merge(history, lambda block: block.max(axis=0)).weights.load(), top)


def test_sums_do_not_overflow_or_lose_small_terms(store):
    assert (
        Average(record(store, "a", scalars(4096 * 15, 4096 * 13, dtype="f2"))).weights["w"] == 57344
    )
    assert Average(record(store, "b", scalars(1e8, 3, -1e8))).weights["w"] == 1


def test_complex_weights_average(store):
    assert Average(record(store, "r", scalars(1j, 3, dtype="c8"))).weights["w"] == 1.5 + 0.5j


def test_constants_pass_bit_for_bit_and_integers_come_from_the_latest(store):
    constants = {"mask": np.float32([-np.inf, -0.0, np.nan]), "tenth": np.full(3, 0.1)}
    written = [
        constants | {"w": np.float32([n]), "count": np.int64(2**60 + n), "flag": np.bool_(n == 3)}
        for n in (1, 2, 3)
    ]
    history = record(store, "r", written, [1, 3, 2])
    assert_same_bits(Average(history.best(3)).weights, written[2] | {"w": np.float32([2])})


def test_ties_stay_tied(store):
    written = [dict.fromkeys("ab", np.float32([value])) for value in (1, 3)]
    weights = Average(record(store, "r", written)).weights
    assert (weights["a"], weights["b"], weights.aliases) == (2, 2, {"b": "a"})


def test_recipes_nest(store):
    history = record(store, "r", scalars(0, 2, 9))
    assert Average([Average(history[:2]), history[2]]).weights["w"] == 5


INT8 = np.ones((2, 2), np.int8)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ([{"w": np.ones(2)}, {"w": np.ones(3)}], r"'w' is float64\[2\] in r:1 but float64\[3\]"),
        ([{"w": np.ones(2)}, {"w": np.ones(2, "f4")}], "'w' is float64"),
        ([{"w": np.ones(2)}, {"w": np.ones(2), "v": np.ones(1)}], "r:1 lacks 'v'"),
        (scalars(1, math.nan, 2), "'w' of r:2 holds NaN"),
        (scalars(1, math.inf, 2, dtype=BFLOAT16), "'w' of r:2 holds NaN"),
        (scalars(math.nan, math.nan), "'w' of r:2 holds NaN"),
        ([{"a.w": INT8 * n, "a.scale": np.ones(2)} for n in (1, 2)], "'a.w' is quantized"),
        ([{"lora_A.w": np.ones(1) * n, "lora_B.w": np.ones(1) * n} for n in (1, 3)], "LoRA"),
    ],
)
@pytest.mark.parametrize("strategy", ["cs", "median"])
def test_what_cannot_be_combined_is_refused_with_no_output(
    store, tmp_path, written, message, strategy
):
    record(store, "r", written, list(range(1, len(written) + 1)))
    with pytest.raises(CkptError, match=message):
        store.ensemble(strategy).save(tmp_path / "out.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_runs_average_only_from_a_common_origin(store):
    random = np.random.default_rng(0)
    base = random.normal(size=(64, 64))
    for name, body in {"a": base + 0.1, "b": base * 1.1, "c": random.normal(size=(64, 64))}.items():
        record(
            store, name, [{"body": body, "head": random.normal(size=(64, 2)), "gain": np.ones(99)}]
        )
    np.testing.assert_allclose(store.ensemble("cs", ["a", "b"]).weights["body"], base * 1.05 + 0.05)
    with pytest.raises(CkptError, match=r"no common origin.*rie"):
        store.ensemble("cs", ["a", "c"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda h: Average([]), "no checkpoints"),
        (lambda h: Average(h, [1]), "2 members need 2"),
        (lambda h: Average(h, [1, -1]), "positive sum"),
        (lambda h: Average([h]), "not History"),
        (lambda h: Merge(h, np.mean).weights["w"], "Reduce over axis 0"),
        (lambda h: Merge(h, lambda b: b[0] * np.nan).weights["w"], "returned NaN"),
        (lambda h: Merge(h, lambda b: b[9]).weights["w"], "function failed"),
        (lambda h: h[0].weights["nope"], "no tensor 'nope'. There are: w"),
    ],
)
def test_a_bad_recipe_is_explained(store, make, message):
    with pytest.raises(CkptError, match=message):
        make(record(store, "r", scalars(1, 2)))


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize(("value", "message"), [(None, "returned NaN"), ("x", "function failed")])
def test_a_merge_that_gives_no_numbers_is_explained(store, dtype, value, message):
    history = record(store, "r", scalars(1, 2, dtype=dtype))
    with pytest.raises(CkptError, match=message):
        Merge(history, lambda block: [value] * block.shape[1]).weights.load()


@pytest.mark.parametrize("strategy", ["cs", "median"])
def test_memory_grows_with_neither_k_nor_the_model(store, tmp_path, monkeypatch, strategy):
    monkeypatch.setattr("ckptstore.blocks.BLOCK_BYTES", 1 << 17)
    monkeypatch.setattr(tensors, "BLOCK_BYTES", 1 << 17)
    monkeypatch.setattr("ckptstore.engine.combined._MERGE_BYTES", 1 << 17)
    record(store, "r", [{"w": np.full(1 << 22, n, np.float32)} for n in range(4)])
    recipe = store.ensemble(strategy)
    recipe.save(tmp_path / "warm.safetensors")
    tracemalloc.start()
    recipe.save(tmp_path / "out.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 << 20  # one member is 16 MiB
