"""Sums in float64 of flat arrays of any floating type, and their one rounding back to it."""

import numpy as np

from ckptstore.dtypes import is_bfloat16

_TILE = 1 << 17  # elements at a time, where temporaries should stay in the cache


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which sums of `dtype` are kept."""
    return np.promote_types(dtype, np.float64) if dtype.itemsize >= 8 else np.dtype(np.float64)


def accumulate(total: np.ndarray, values: np.ndarray, share: float, *, first: bool) -> None:
    """Add `share * values` to `total`, or start it with that."""
    if is_bfloat16(values.dtype):  # the top half of a float32; shifting beats ml_dtypes's cast
        bits = values.view(np.uint16).astype(np.uint32)
        bits <<= 16
        values = bits.view(np.float32)
    if first:
        np.copyto(total, values, casting="unsafe")
        if share != 1:
            total *= share
    elif share == 1:
        np.add(total, values, out=total, dtype=total.dtype, casting="unsafe")
    else:
        total += np.multiply(values, share, dtype=total.dtype, casting="unsafe")


def divide_into(out: np.ndarray, total: np.ndarray, divisor: float) -> None:
    """Store `total / divisor`, rounded once. It may overwrite `total`."""
    if out.dtype.isbuiltin == 1:
        np.divide(total, divisor, out=out, casting="unsafe")
    else:
        total /= divisor
        round_into(out, total)


def round_into(out: np.ndarray, wide: np.ndarray) -> None:
    """Store `wide` in `out`, rounded to nearest with ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if out.dtype.isbuiltin == 1:
            np.copyto(out, wide, casting="unsafe")
            return
        wide = wide.astype(np.float64, copy=False)
        for at in range(0, out.size, _TILE):
            target, tile = out[at : at + _TILE], wide[at : at + _TILE]
            if not (is_bfloat16(out.dtype) and _round_normal_bfloat16(target, tile)):
                _round_through_float32(target, tile)


def all_finite(values: np.ndarray) -> bool:
    if values.itemsize == 2:  # comparing bits is many times faster than these types' isfinite
        infinity = np.array(np.inf, values.dtype).view(np.uint16)
        return bool((values.view(np.uint16) & 0x7FFF).max(initial=0) < infinity)
    return bool(np.isfinite(values).all())


def _round_normal_bfloat16(out: np.ndarray, wide: np.ndarray) -> bool:
    """Veltkamp's split keeps 8 significant bits. False for subnormals, which have fewer."""
    scaled = wide * (2.0**45 + 1)
    scaled -= scaled - wide
    bits = scaled.astype(np.float32).view(np.uint32)
    magnitudes = bits << 1
    magnitudes -= 1  # zero wraps round to the top
    if magnitudes.min() < 1 << 24 or not np.isfinite(bits.view(np.float32)).all():
        return False
    bits >>= 16
    np.copyto(out.view(np.uint16), bits, casting="unsafe")
    return True


def _round_through_float32(out: np.ndarray, wide: np.ndarray) -> None:
    # ml_dtypes converts through float32, which rounds twice. That goes wrong only where the first
    # rounding lands on a tie of the second, so such values are moved one step back towards the
    # true value. Every tie of these types has its low 15 bits clear.
    single = wide.astype(np.float32)
    bits = single.view(np.uint32)
    at = np.flatnonzero(((bits & 0x7FFF) == 0) & (single != wide) & np.isfinite(single))
    bits[at] = np.where(np.abs(single[at]) > np.abs(wide[at]), bits[at] - 1, bits[at] + 1)
    np.copyto(out, single, casting="unsafe")
