"""Sums in float64 of flat arrays of any floating type."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from ckptstore.alignment import aligned
from ckptstore.blocks import laid_on
from ckptstore.engine import few, halves
from ckptstore.engine.halves import Term
from ckptstore.engine.memory import TILE, keep_freed
from ckptstore.engine.rounding import all_finite, divide, round_into

_HELD_BYTES = 12 << 20


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which sums of `dtype` are kept."""
    return np.promote_types(dtype, np.float64) if dtype.itemsize >= 8 else np.dtype(np.float64)


class Mean:
    """One weighted mean after another, of up to `size` elements, in the same memory."""

    def __init__(self, dtype: np.dtype, size: int, shares: Sequence[float]) -> None:
        self._shares, self._divisor = shares, math.fsum(shares)
        self._size, self._dtype = size, dtype
        self._few = (
            set(shares) == {1}
            and len(shares) * size * dtype.itemsize <= _HELD_BYTES
            and few.applies_to(dtype, len(shares))
        )
        if self._few:
            keep_freed(_HELD_BYTES)

    @cached_property
    def _sums(self) -> np.ndarray:
        return aligned(self._size, wide_dtype(self._dtype))

    @cached_property
    def _second(self) -> np.ndarray:
        return aligned(self._size, self._dtype)

    def places(self, out: np.ndarray) -> Sequence[np.ndarray | None]:
        """Where each term of the next mean is best read to, if that matters."""
        if self._few and few.is_halfway(self._dtype, len(self._shares)):
            return out, self._second[: out.size]
        return [None] * len(self._shares)

    def store(self, out: np.ndarray, terms: Iterable[Term]) -> bool:
        """Fill `out`, and say whether it is finite."""
        if self._few and few.store_mean(out, terms := list(terms)):
            return True
        total, terms = self._sums[: out.size], iter(terms)
        for number, share in enumerate(self._shares):
            add(total, next(terms), share, first=number == 0)
        return store_quotient(out, total, self._divisor)


def store_quotient(out: np.ndarray, total: np.ndarray, divisor: float) -> bool:
    """Fill `out`, and say whether it is finite. `total` may be overwritten."""
    if out.itemsize > 2:
        divide(total, divisor, out)
    else:
        round_into(out, divide(total, divisor, total))
    return all_finite(out)


def add(sums: np.ndarray, arrays: Term, share: float = 1, first: bool = False) -> None:
    """Add a share of the arrays to the sums. The `first` replaces whatever they held."""
    most = TILE if share == 1 else TILE // 2  # products need memory of their own
    for total, values in laid_on(sums, _tiles(arrays, most)):
        values = halves.widened(values)
        if first:
            np.copyto(total, values, casting="unsafe")
            if share != 1:
                total *= share
        elif share == 1:
            np.add(total, values, out=total, dtype=total.dtype, casting="unsafe")
        else:
            total += np.multiply(values, share, dtype=total.dtype, casting="unsafe")


def _tiles(arrays: Term, most: int) -> Iterator[np.ndarray]:
    for array in arrays:
        yield from np.array_split(array, -(-array.size // most)) if array.size > most else [array]
