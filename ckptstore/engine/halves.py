"""float16 and bfloat16, by moving bits.

The libraries convert these types one element at a time. Shifts and masks run on whole vectors.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ckptstore.engine.memory import scratch_words
from ckptstore.tensors import laid_on

Term = Sequence[np.ndarray]
"""Values in arrays of any shape, end to end."""

MOST_TERMS = 512
"""The largest count that `narrow` can divide by."""

_SIGN = -(1 << 31)
_FLOAT16_SCALE = 2.0**-112  # between the exponent biases of float16 and float32
_SUBNORMAL = np.array([1], np.uint32).view(np.float32)


def all_finite(values: np.ndarray) -> bool:
    infinity = exponent_mask(values.dtype)
    # Read as signed, the largest is the largest positive; as unsigned, the largest negative.
    highest, lowest = values.view(np.int16).max(initial=0), values.view(np.uint16).max(initial=0)
    return bool(highest < infinity and lowest < 0x8000 | infinity)


def scale_of(dtype: np.dtype) -> float:
    """The power of two by which `widened` multiplies."""
    return _FLOAT16_SCALE if dtype == np.float16 else 1.0


def widened(values: np.ndarray) -> np.ndarray:
    """`values * scale_of(values.dtype)`, exactly, in a type that NumPy adds quickly.

    It is good until this thread next calls into this module.
    """
    if values.dtype == np.float16 and not (all_finite(values) and keeps_subnormals()):
        return values.astype(np.float64) * _FLOAT16_SCALE
    return widen_into([values], scratch_words(values.size + 1)).reshape(values.shape)


def narrow(out: np.ndarray, scaled: np.ndarray, terms: int) -> np.ndarray | slice:
    """Store the float64 `scaled / terms` as the reverse of `widened`, rounded to nearest even.

    That goes through float32. Returns the places, usually few, where rounding twice may be wrong.
    """
    room, spare = two_rooms(out.size)
    singles, low = room[:-1].view(np.float32), spare[:-1]
    np.divide(scaled, terms, out=singles, dtype=np.float32, casting="unsafe")
    limit = 2.0**16 * _FLOAT16_SCALE if out.dtype == np.float16 else np.inf
    if not (-limit < singles.min() and singles.max() < limit and keeps_subnormals()):
        return slice(None)
    narrow_from(out, room, spare)
    if terms == 1:  # the ties, to which `narrow_from` has added 0x7FFF or 0x8000
        return np.flatnonzero(room[:-1].astype(np.uint16) + 1 < 2)
    # A sum of 21 significant bits over a small count is either a tie or well clear of one.
    np.copyto(low, scaled.view(np.int64), casting="unsafe")
    return np.flatnonzero(low != 0)


def keeps_subnormals() -> bool:
    """A library may have set the processor to take them as zero."""
    return bool(_SUBNORMAL.astype(np.float64).astype(np.float32).view(np.uint32)[0])


def widen_into(term: Term, room: np.ndarray) -> np.ndarray:
    """Like `widened`, in one of `two_rooms`. It makes an infinite float16 finite."""
    room[0], bits = 0, room[:-1]
    for target, values in laid_on(_top_halves(room), term):
        np.copyto(target, values.view(np.uint16))  # all that a bfloat16 needs
    if term[0].dtype == np.float16:
        bits >>= 3
        bits &= ~0x7000_0000  # copies of the sign
    return bits.view(np.float32)


def narrow_from(out: np.ndarray, room: np.ndarray, spare: np.ndarray) -> None:
    """The reverse of `widen_into`, to nearest even."""
    bits, spare = room[:-1], spare[:-1]
    if out.dtype == np.float16:
        np.bitwise_and(bits, _SIGN, out=spare)
        bits <<= 3
        bits |= spare
    np.right_shift(bits, 16, out=spare)
    spare &= 1
    bits += spare
    bits += 0x7FFF
    np.copyto(out.view(np.uint16), _top_halves(room), casting="unsafe")


def two_rooms(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each has one word more than `size`, for the sake of `_top_halves`."""
    stride = size + 16
    words = scratch_words(2 * stride)
    return words[: size + 1], words[stride : stride + size + 1]


def _top_halves(room: np.ndarray) -> np.ndarray:
    """Words that start two bytes on, so that each one's low half is the top half of another."""
    return room.view(np.uint16)[1:-1].view(np.uint32)


@cache
def exponent_mask(dtype: np.dtype) -> int:
    """The bits of infinity."""
    return int(np.array(np.inf, dtype).view(np.uint16))
