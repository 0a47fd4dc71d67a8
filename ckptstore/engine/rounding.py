"""From wide results back to a tensor's own type, rounding once."""

import math

import numpy as np

from ckptstore.engine import halves
from ckptstore.engine.memory import TILE, scratch_words


def round_into(out: np.ndarray, wide: np.ndarray) -> None:
    """Store the flat `wide` in `out`, rounded to nearest with ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if out.itemsize > 2:
            np.copyto(out, wide, casting="unsafe")
            return
        quick = halves.has_sound_kernels(out.dtype)
        for at in range(0, out.size, TILE):
            target, tile = out[at : at + TILE], wide[at : at + TILE]
            singles = off_false_ties(tile, scratch_words(tile.size))
            if quick and all_finite(singles):
                halves.narrow_into(target, singles)
            else:
                np.copyto(target, singles, casting="unsafe")


def off_false_ties(wide: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """As float32, ready to be rounded to a narrower type, in the int32 array `bits`.

    Rounding twice goes wrong only where the first lands on a tie of the second, so such values are
    moved one step back towards the true one. Every tie of these types has its low 12 bits clear.
    """
    np.copyto(singles := bits.view(np.float32), wide, casting="unsafe")
    at = np.flatnonzero(((bits.astype(np.uint16) & 0xFFF) == 0) & (singles != wide))
    bits[at] += np.where(np.abs(singles[at]) > np.abs(wide[at]), -1, 1)
    return singles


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
