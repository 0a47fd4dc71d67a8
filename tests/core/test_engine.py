import math
import tracemalloc
from fractions import Fraction
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptstore
from ckptstore import Average, CkptError, Merge, tensors
from ckptstore.engine.arithmetic import Mean
from ckptstore.engine.rounding import all_finite, round_into
from tests.core.helpers import assert_same_bits, record, scalars

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def nearest(value, dtype):
    """Round to nearest, ties to even, by searching every value of a narrow type."""
    bits = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        every = bits.view(dtype).astype(np.float64)
    close = np.argsort(np.abs(np.nan_to_num(every, nan=1e300, posinf=1e300, neginf=1e300) - value))[
        :3
    ]
    return every[min(close, key=lambda i: (abs(Fraction(every[i]) - Fraction(value)), bits[i] % 2))]


@pytest.mark.parametrize(
    "dtype", [BFLOAT16, np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
def test_rounding_happens_once(dtype):
    dtype = np.dtype(dtype)
    step = float(ml_dtypes.finfo(dtype).eps)
    ties = [1 + step / 2, 1 + 3 * step / 2, float(ml_dtypes.finfo(dtype).smallest_subnormal) * 2.5]
    wide = np.array([s * t * (1 + d) for t in ties for d in (0, 1e-12, -1e-12) for s in (1, -1)])
    out = np.empty(wide.size, dtype)
    round_into(out, wide)
    assert out.astype(np.float64).tolist() == [nearest(value, dtype) for value in wide]


@pytest.mark.parametrize(("dtype", "infinity"), [(BFLOAT16, 0x7F80), (np.float16, 0x7C00)])
def test_16_bit_rounding_is_right_at_and_beside_every_tie(dtype, infinity):
    below = np.arange(infinity, dtype=np.uint16)
    low, high = (bits.view(dtype).astype(np.float64) for bits in (below, below + 1))
    high[-1] = 2 * low[-1] - low[-2]
    ties = (low + high) / 2
    cases = [(low, below), (np.nextafter(ties, 0), below), (ties, below + below % 2)]
    cases += [(np.nextafter(ties, np.inf), below + 1), (np.array([1e300, np.inf]), infinity)]
    for wide, expected in cases:
        for sign, sign_bit in ((1, 0), (-1, 0x8000)):
            round_into(out := np.empty(wide.size, dtype), sign * wide)
            np.testing.assert_array_equal(out.view(np.uint16), expected | sign_bit)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
def test_every_16_bit_value_is_summed_as_itself(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    finite = np.isfinite(every.astype(np.float32))
    mean = Mean(every.dtype, every.size, [1, 1, 1])
    for values in (every[finite], every, every[finite][:7]):
        out = np.empty_like(values)
        assert mean.store(out, [[values]] * 3) == (values is not every)
        np.testing.assert_array_equal(out.astype(np.float32), values.astype(np.float32))
    assert all_finite(every[finite])
    assert not any(all_finite(value) for value in every[~finite, None])


def rounded(wide, dtype):
    """To nearest even, by scaling each value so that its last kept bit counts one."""
    info = ml_dtypes.finfo(dtype)
    last_bit = np.maximum(np.frexp(wide)[1] - 1, info.minexp) - info.nmant
    return np.ldexp(np.rint(np.ldexp(wide, -last_bit)), last_bit).astype(dtype)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize("shares", [[1] * k for k in (*range(2, 10), 50, 513)] + [[1, 3], [0.1, 2]])
def test_a_mean_has_the_bits_of_one_taken_in_float64(dtype, shares):
    dtype, random = np.dtype(dtype), np.random.default_rng(len(shares))
    info, shape = ml_dtypes.finfo(dtype), (len(shares), 400_000 // len(shares))
    # Columns at every scale, whose terms are alike, far apart, or zero.
    top = random.integers(info.minexp - info.nmant, info.maxexp - 11, shape[1])
    below = random.integers(0, random.choice([1, 3, 14, 30], shape[1]), shape)
    terms = np.ldexp(random.uniform(-1, 1, shape), top - below).astype(dtype)
    terms[random.random(shape) < 0.1] = -0.0
    weighted = [share * row.astype("f8") for share, row in zip(shares, terms, strict=True)]
    expected = rounded(sum(weighted[1:], weighted[0]) / math.fsum(shares), dtype)
    out = np.empty(shape[1], dtype)
    assert Mean(dtype, out.size, shares).store(out, ([row] for row in terms))
    assert out.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.parametrize("count", range(3, 9))
def test_a_tie_is_broken_by_one_small_term(dtype, count):
    """The others' mean is often a tie, and a sum in float32 may lose the term that breaks it."""
    dtype, random = np.dtype(dtype), np.random.default_rng(count)
    terms = random.uniform(512, 1024, (count, 60_000)) * random.choice([-1, 1], 60_000)
    terms[0] = np.ldexp(random.uniform(-1, 1, 60_000), random.integers(-20, 5, 60_000))
    terms = random.permuted(terms, axis=0).astype(dtype)
    out = np.empty(60_000, dtype)
    parts = ([row[:7], row[7:-3].reshape(10, -1), row[-3:]] for row in terms)
    assert Mean(dtype, out.size, [1] * count).store(out, parts)
    assert out.tobytes() == rounded(terms.astype("f8").sum(axis=0) / count, dtype).tobytes()


@pytest.mark.parametrize("count", range(3, 7))
@pytest.mark.parametrize("largest", [2**-4, 2**-3, 2**-2, 2**-1, 1, 2])
def test_a_float16_subnormal_counts_beside_terms_of_any_size(count, largest):
    """Below some size every sum is exact, and is not looked at again."""
    random = np.random.default_rng(count)
    terms = random.uniform(0.75, 0.999, (count, 20_000)) * largest
    terms[0] = random.integers(-3, 4, 20_000) * 2.0**-24
    terms = random.permuted(terms, axis=0).astype("f2")
    out = np.empty(20_000, "f2")
    assert Mean(out.dtype, out.size, [1] * count).store(out, ([row] for row in terms))
    assert out.tobytes() == rounded(terms.astype("f8").sum(axis=0) / count, out.dtype).tobytes()


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize("count", [2, 3, 7])
def test_terms_may_be_cut_in_different_places(dtype, count):
    """As they are when the members' packs hold different tensors."""
    dtype, random = np.dtype(dtype), np.random.default_rng(count)
    shape = count, 6000
    terms = np.ldexp(random.normal(size=shape), random.integers(-20, 5, shape)).astype(dtype)
    parts = ([row[: 5 * n], row[5 * n :].reshape(5, -1)] for n, row in enumerate(terms))
    out = np.empty(6000, dtype)
    assert Mean(dtype, out.size, [1] * count).store(out, parts)
    assert out.tobytes() == rounded(terms.astype("f8").sum(axis=0) / count, dtype).tobytes()


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize("bad", [[np.nan], [np.inf], [-np.inf], [np.inf, -np.inf]])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_term_that_is_not_finite_is_noticed_anywhere(dtype, count, bad):
    for member, place in product(range(count), (0, 57, 99)):
        terms = np.full((count, 100), 0.01, dtype)
        terms[[member, member - 1][: len(bad)], place] = bad
        out = np.empty(100, dtype)
        assert not Mean(out.dtype, 100, [1] * count).store(out, ([row] for row in terms))


def test_finite_values_may_have_an_infinite_sum():
    assert all_finite(np.full((3, 50), 3e38, np.float32))


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize("count", [2, 3])
def test_the_largest_weights_have_a_mean(store, dtype, count):
    largest = ml_dtypes.finfo(dtype).max
    written = [{"w": np.array([largest, -largest, 2 * n], dtype)} for n in range(count)]
    expected = np.array([largest, -largest, count - 1], dtype)
    assert_same_bits(Average(record(store, "r", written)).weights, {"w": expected})


def test_float16_subnormals_survive_a_processor_that_flushes_them(store):
    torch = pytest.importorskip("torch")
    history = record(store, "r", scalars(2**-24, 3 * 2**-24, dtype="f2"))
    torch.set_flush_denormal(True)
    try:
        mean = Average(history).weights["w"]
    finally:
        torch.set_flush_denormal(False)
    assert mean == 2**-23


@settings(max_examples=20)
@given(
    sizes=st.lists(st.integers(0, 300), min_size=1, max_size=5),
    shares=st.lists(st.sampled_from([1, 1, 2, 0.3]), min_size=2, max_size=5),
    seed=st.integers(0, 2**16),
)
def test_averages_and_merges_equal_numpy(tmp_path_factory, monkeypatch, sizes, shares, seed):
    monkeypatch.setattr(tensors, "BLOCK_BYTES", 256)
    monkeypatch.setattr("ckptstore.engine.combined._SUMMED_AT_ONCE", 24)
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


@pytest.mark.parametrize("strategy", ["cs", "median"])
def test_memory_grows_with_neither_k_nor_the_model(store, tmp_path, monkeypatch, strategy):
    monkeypatch.setattr(tensors, "BLOCK_BYTES", 1 << 17)
    monkeypatch.setattr("ckptstore.engine.combined._MERGE_BYTES", 1 << 18)
    record(store, "r", [{"w": np.full(1 << 22, n, np.float32)} for n in range(4)])
    recipe = store.ensemble(strategy)
    recipe.save(tmp_path / "warm.safetensors")
    tracemalloc.start()
    recipe.save(tmp_path / "out.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 << 20  # one member is 16 MiB
