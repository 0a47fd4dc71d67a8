"""Rounding float64 to a tensor's own type, once."""

import numpy as np


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which sums of `dtype` are kept."""
    return np.promote_types(dtype, np.float64) if dtype.itemsize >= 8 else np.dtype(np.float64)


def round_into(out: np.ndarray, wide: np.ndarray) -> None:
    """Store `wide` in `out`, rounded to nearest with ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if out.dtype.isbuiltin == 1:
            np.copyto(out, wide, casting="unsafe")
            return
        # ml_dtypes converts through float32, which rounds twice. That goes wrong only where the
        # first rounding lands on a tie of the second, so such values are moved one step back
        # towards the true value. Every tie of these types has its low 15 bits clear.
        single = wide.astype(np.float32).reshape(-1)
        bits = single.view(np.uint32)
        suspect = (bits & 0x7FFF) == 0
        suspect &= single != wide.reshape(-1)
        if (at := np.flatnonzero(suspect)).size:
            grew = np.abs(single[at]) > np.abs(wide.reshape(-1)[at])
            bits[at] = np.where(grew, bits[at] - 1, bits[at] + 1)
        np.copyto(out, single.reshape(out.shape), casting="unsafe")
