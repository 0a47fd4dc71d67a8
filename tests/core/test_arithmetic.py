"""Every quick way to a mean gives the bits of a float64 sum, rounded once."""

import math
from fractions import Fraction
from itertools import product

import ml_dtypes
import numkong
import numpy as np
import pytest

from ckptstore import Average
from ckptstore.engine import halves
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


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize("count", [2, 3, 7])
def test_terms_may_start_at_an_odd_address(dtype, count):
    """As a bucket's responses may."""
    terms = np.random.default_rng(count).normal(size=(count, 999)).astype(dtype)
    shifted = [[np.frombuffer(b"." + row.tobytes(), dtype, offset=1)] for row in terms]
    out = np.empty(999, dtype)
    assert Mean(out.dtype, out.size, [1] * count).store(out, shifted)
    assert out.tobytes() == rounded(terms.astype("f8").sum(axis=0) / count, dtype).tobytes()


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


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
def test_every_16_bit_value_has_the_right_mean_with_others(dtype):
    every, random = np.arange(1 << 16, dtype=np.uint16), np.random.default_rng(0)
    every = every[every & 0x7FFF < halves.exponent_mask(np.dtype(dtype))]
    others = [np.roll(every, step) for step in (0, 1, 2, 129, 1025, 9001, every.size // 2)]
    for other in [*others, random.permutation(every)]:
        pair, out = np.array([every, other]).view(dtype), np.empty(every.size, dtype)
        assert Mean(out.dtype, out.size, [1, 1]).store(out, ([row] for row in pair))
        first, second = pair.astype("f8")
        assert out.tobytes() == rounded((first + second) / 2, dtype).tobytes()


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.parametrize("size", [*range(1, 34, 4), 3_000_001])
def test_a_mean_of_means_is_right_though_each_is_made_in_place(store, dtype, size):
    rows = np.random.default_rng(size).normal(size=(5, size)).astype(dtype)
    history = list(record(store, "r", [{"w": row} for row in rows]))
    found = Average([Average(history[:2]), Average(history[2:])]).weights
    means = [rounded(some.astype("f8").mean(axis=0), dtype) for some in (rows[:2], rows[2:])]
    assert_same_bits(found, {"w": rounded(np.array(means, "f8").mean(axis=0), dtype)})


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_with_any_payload_is_rounded_to_nan(dtype):
    for bits in (0x7FF8 << 48, (1 << 63) - 1, (1 << 64) - 1, (0x7FF << 52) + 1):
        round_into(out := np.empty(40, dtype), np.full(40, bits, np.uint64).view("f8"))
        assert np.isnan(out.astype("f4")).all()


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float16)])
@pytest.mark.parametrize("kernel", ["astype", "blend"])
def test_a_kernel_that_loses_the_last_bit_is_not_used(monkeypatch, request, dtype, kernel):
    def careless(*arguments, out, **options):
        right(*arguments, out=out, **options)
        out.view(np.uint16)[...] &= 0xFFFE

    assert halves.has_sound_kernels(dtype)
    right = getattr(numkong, kernel)
    monkeypatch.setattr(numkong, kernel, careless)
    halves.has_sound_kernels.cache_clear()
    request.addfinalizer(halves.has_sound_kernels.cache_clear)
    for count in (2, 3, 7):
        terms = np.random.default_rng(count).normal(size=(count, 999)).astype(dtype)
        assert Mean(dtype, 999, [1] * count).store(out := np.empty(999, dtype), terms[:, None])
        assert out.tobytes() == rounded(terms.astype("f8").sum(axis=0) / count, dtype).tobytes()
