"""Sums in float64 of flat arrays of any floating type, and their one rounding back to it."""

import math
from collections.abc import Sequence

import numpy as np

from ckptstore.engine import halves
from ckptstore.tensors import laid_on

_TILE = 1 << 17  # elements at a time, where temporaries should stay in the cache


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which sums of `dtype` are kept."""
    return np.promote_types(dtype, np.float64) if dtype.itemsize >= 8 else np.dtype(np.float64)


class Sum:
    """One weighted sum after another, of up to `size` elements, in the same memory."""

    def __init__(self, dtype: np.dtype, size: int) -> None:
        self._memory = np.empty(size, wide_dtype(dtype))
        self._started = False

    def add(self, arrays: Sequence[np.ndarray], share: float) -> None:
        """Add one term, whose values are these arrays end to end."""
        for total, values in laid_on(self._memory, arrays):
            if values.itemsize == 2:
                values = halves.widened(values)
            if not self._started:
                np.copyto(total, values, casting="unsafe")
                if share != 1:
                    total *= share
            elif share == 1:
                np.add(total, values, out=total, dtype=total.dtype, casting="unsafe")
            else:
                total += np.multiply(values, share, dtype=total.dtype, casting="unsafe")
        self._started = True

    def divide_into(self, out: np.ndarray, divisor: float) -> None:
        """Store the sum over `divisor`, rounded once, and start the next sum."""
        total, self._started = self._memory[: out.size], False
        # Multiplying is quicker, and by a power of two it is the same.
        exact = math.frexp(divisor)[0] == 0.5
        divide, by = (np.multiply, 1 / divisor) if exact else (np.divide, divisor)
        if out.itemsize > 2:
            divide(total, by, out=out, casting="unsafe")
        else:
            _round_scaled(out, divide(total, by, out=total))


def round_into(out: np.ndarray, wide: np.ndarray) -> None:
    """Store `wide` in `out`, rounded to nearest with ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if out.itemsize > 2:
            np.copyto(out, wide, casting="unsafe")
        else:
            _round_scaled(out, wide.astype(np.float64, copy=False) * halves.scale_of(out.dtype))


def all_finite(values: np.ndarray) -> bool:
    return halves.all_finite(values) if values.itemsize == 2 else bool(np.isfinite(values).all())


def _round_scaled(out: np.ndarray, scaled: np.ndarray) -> None:
    for at in range(0, out.size, _TILE):
        target, tile = out[at : at + _TILE], scaled[at : at + _TILE]
        if out.itemsize == 1:
            target[:] = _rounded(tile, out.dtype)
        elif (undone := halves.narrow(target, tile)).size:
            target[undone] = _rounded(tile[undone] / halves.scale_of(out.dtype), out.dtype)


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
