"""Sums in float64 of flat arrays of any floating type, and their one rounding back to it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from ckptstore.engine import halves
from ckptstore.engine.halves import Term
from ckptstore.tensors import laid_on

_TILE = 1 << 19  # elements at a time, where temporaries are needed
# By their width in bytes, how many terms are summed in float32. Each thread holds them all at once.
_FEW = {2: 6, 4: 2}
_HELD_BYTES = 8 << 20


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which sums of `dtype` are kept."""
    return np.promote_types(dtype, np.float64) if dtype.itemsize >= 8 else np.dtype(np.float64)


class Mean:
    """One weighted mean after another, of up to `size` elements, in the same memory."""

    def __init__(self, dtype: np.dtype, size: int, shares: Sequence[float]) -> None:
        self._shares, self._divisor = shares, math.fsum(shares)
        self._plain = set(shares) == {1}
        self._memory = np.empty(size, wide_dtype(dtype))
        self._few = (
            self._plain
            and 2 <= len(shares) <= _FEW.get(dtype.itemsize, 0)
            and len(shares) * size * dtype.itemsize <= _HELD_BYTES
            and halves.keeps_subnormals()
        )
        if self._few:
            _keep_freed_memory()

    def store(self, out: np.ndarray, terms: Iterable[Term]) -> bool:
        """Fill `out`, and say whether it is finite."""
        if self._few and _mean_of_few(out, terms := list(terms)):
            return True
        total, terms = self._memory[: out.size], iter(terms)
        for number, share in enumerate(self._shares):
            _add(total, next(terms), share, first=number == 0)
        if out.itemsize > 2:
            _divide(total, self._divisor, out)
        elif out.itemsize == 2 and self._plain and self._divisor <= halves.MOST_TERMS:
            _round_scaled(out, total, len(self._shares))
        else:
            _round_scaled(out, _divide(total, self._divisor, total))
        return all_finite(out)


def round_into(out: np.ndarray, wide: np.ndarray) -> None:
    """Store `wide` in `out`, rounded to nearest with ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if out.itemsize > 2:
            np.copyto(out, wide, casting="unsafe")
        else:
            _round_scaled(out, wide.astype(np.float64, copy=False) * halves.scale_of(out.dtype))


def all_finite(values: np.ndarray) -> bool:
    return halves.all_finite(values) if values.itemsize == 2 else bool(np.isfinite(values).all())


def _mean_of_few(out: np.ndarray, terms: Sequence[Term]) -> bool:
    """Reach the same bits through float32, which is quicker. False if that was not finite."""
    if out.itemsize == 4:  # a pair: one addition and a halving round only once
        for number, term in enumerate(terms):
            _add(out, term, 1, first=number == 0)
        out *= 0.5
        return all_finite(out)
    places = halves.mean_of_few(out, terms)
    if places is not None and places.size:
        first, *others = (_picked(term, places).astype(np.float64) for term in terms)
        out[places] = _rounded(sum(others, first) / len(terms), out.dtype)
    return places is not None


@cache
def _keep_freed_memory() -> None:
    """glibc keeps up to twice the largest block yet freed. Beyond that, every page faults again."""
    np.empty(_HELD_BYTES, np.uint8)


def _picked(term: Term, places: np.ndarray) -> np.ndarray:
    found = []
    for array in term:
        found.append(array[np.unravel_index(places[places < array.size], array.shape)])
        places = places[places >= array.size] - array.size
    return np.concatenate(found)


def _add(sums: np.ndarray, arrays: Term, share: float, first: bool) -> None:
    for total, values in laid_on(sums, _tiles(arrays)):
        if values.itemsize == 2:
            values = halves.widened(values)
        if first:
            np.copyto(total, values, casting="unsafe")
            if share != 1:
                total *= share
        elif share == 1:
            np.add(total, values, out=total, dtype=total.dtype, casting="unsafe")
        else:
            total += np.multiply(values, share, dtype=total.dtype, casting="unsafe")


def _tiles(arrays: Term) -> Iterator[np.ndarray]:
    for array in arrays:
        yield from np.array_split(array, -(-array.size // _TILE)) if array.size > _TILE else [array]


def _divide(total: np.ndarray, divisor: float, out: np.ndarray) -> np.ndarray:
    # Multiplying is quicker, and by a power of two it is the same.
    exact = math.frexp(divisor)[0] == 0.5
    divide, by = (np.multiply, 1 / divisor) if exact else (np.divide, divisor)
    return divide(total, by, out=out, casting="unsafe")


def _round_scaled(out: np.ndarray, scaled: np.ndarray, terms: int = 1) -> None:
    """Store `scaled / terms`, undoing the scale of `halves.widened`."""
    for at in range(0, out.size, _TILE):
        target, tile = out[at : at + _TILE], scaled[at : at + _TILE]
        undone = halves.narrow(target, tile, terms) if out.itemsize == 2 else slice(None)
        if (rest := tile[undone]).size:
            wide = rest / (terms * halves.scale_of(out.dtype))
            target[undone] = _rounded(wide, out.dtype)


def _rounded(wide: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == np.float16:
        return wide.astype(dtype)
    # ml_dtypes converts through float32, which rounds twice. That goes wrong only where the first
    # rounding lands on a tie of the second, so such values are moved one step back towards the
    # true value. Every tie of these types has its low 15 bits clear.
    single = wide.astype(np.float32)
    bits = single.view(np.uint32)
    at = np.flatnonzero(((bits & 0x7FFF) == 0) & (single != wide) & np.isfinite(single))
    bits[at] = np.where(np.abs(single[at]) > np.abs(wide[at]), bits[at] - 1, bits[at] + 1)
    return single.astype(dtype)
