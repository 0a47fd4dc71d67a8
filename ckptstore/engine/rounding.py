"""From wide results back to a tensor's own type, rounding once."""

import math

import numpy as np

from ckptstore.engine import halves
from ckptstore.engine.memory import TILE


def round_into(out: np.ndarray, wide: np.ndarray) -> None:
    """Store `wide` in `out`, rounded to nearest with ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if out.itemsize > 2:
            np.copyto(out, wide, casting="unsafe")
        else:
            round_scaled(out, wide.astype(np.float64, copy=False) * halves.scale_of(out.dtype))


def round_scaled(out: np.ndarray, scaled: np.ndarray, terms: int = 1) -> None:
    """Store `scaled / terms`, undoing the scale of `halves.widened`."""
    for at in range(0, out.size, TILE):
        target, tile = out[at : at + TILE], scaled[at : at + TILE]
        undone = halves.narrow(target, tile, terms) if out.itemsize == 2 else slice(None)
        if (rest := tile[undone]).size:
            wide = rest / (terms * halves.scale_of(out.dtype))
            target[undone] = rounded(wide, out.dtype)


def rounded(wide: np.ndarray, dtype: np.dtype) -> np.ndarray:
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


def divide(total: np.ndarray, divisor: float, out: np.ndarray) -> np.ndarray:
    # Multiplying is quicker, and by a power of two it is the same.
    exact = math.frexp(divisor)[0] == 0.5
    operation, by = (np.multiply, 1 / divisor) if exact else (np.divide, divisor)
    return operation(total, by, out=out, casting="unsafe")


def all_finite(values: np.ndarray) -> bool:
    if values.itemsize == 2:
        return halves.all_finite(values)
    # A sum is quicker, and finite only if every term is.
    if values.dtype == np.float32 and math.isfinite(np.einsum("i->", values.reshape(-1))):
        return True
    return bool(np.isfinite(values).all())
