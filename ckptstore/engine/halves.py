"""float16 and bfloat16, by moving bits.

The libraries convert these types one element at a time. Shifts and masks run on whole vectors.
"""

import threading
from functools import cache

import numpy as np

MOST_TERMS = 512
"""The largest count that `narrow` can divide by."""

_SIGN = -(1 << 31)
_FLOAT16_SCALE = 2.0**-112  # between the exponent biases of float16 and float32
_SUBNORMAL = np.array([1], np.uint32).view(np.float32)

_thread = threading.local()


def all_finite(values: np.ndarray) -> bool:
    infinity = _infinity(values.dtype)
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
    half = values.dtype == np.float16
    if half and not (all_finite(values) and keeps_subnormals()):
        return values.astype(np.float64) * _FLOAT16_SCALE
    room = _scratch(values.size + 1)
    room[0], bits = 0, room[:-1]
    # This is all that a bfloat16 needs.
    np.copyto(_top_halves(room).reshape(values.shape), values.view(np.uint16))
    if half:
        bits >>= 3
        bits &= ~0x7000_0000  # copies of the sign
    return bits.view(np.float32).reshape(values.shape)


def narrow(out: np.ndarray, scaled: np.ndarray, terms: int) -> np.ndarray | slice:
    """Store `scaled / terms` as the reverse of `widened`, rounded to nearest even.

    That goes through float32. Returns the places, usually few, where rounding twice may be wrong.
    """
    half, size = out.dtype == np.float16, out.size
    memory = _scratch(2 * size + 1)
    room, bits, spare = memory[: size + 1], memory[:size], memory[size + 1 :]
    singles = bits.view(np.float32)
    np.divide(scaled, terms, out=singles, dtype=np.float32, casting="unsafe")
    limit = 2.0**16 * _FLOAT16_SCALE if half else np.inf
    if not (-limit < singles.min() and singles.max() < limit and keeps_subnormals()):
        return slice(None)
    if half:
        np.bitwise_and(bits, _SIGN, out=spare)
        bits <<= 3
        bits |= spare
    if scaled.dtype == np.float32:
        undone: np.ndarray | slice = slice(0)
    elif terms == 1:
        undone = np.flatnonzero(bits.astype(np.uint16) == 0x8000)  # the ties
    else:
        # A sum of 21 significant bits over a small count is either a tie or well clear of one.
        np.copyto(spare, scaled.view(np.int64), casting="unsafe")
        undone = np.flatnonzero(spare != 0)
    np.right_shift(bits, 16, out=spare)
    spare &= 1
    bits += spare
    bits += 0x7FFF
    np.copyto(out.view(np.uint16), _top_halves(room), casting="unsafe")
    return undone


def keeps_subnormals() -> bool:
    """A library may have set the processor to take them as zero."""
    return bool(_SUBNORMAL.astype(np.float64).astype(np.float32).view(np.uint32)[0])


def _scratch(count: int) -> np.ndarray:
    """Fresh memory for each step would cost as much in page faults as the arithmetic does."""
    if len(getattr(_thread, "words", ())) < count:
        _thread.words = np.empty(count, np.int32)
    words: np.ndarray = _thread.words
    return words[:count]


def _top_halves(room: np.ndarray) -> np.ndarray:
    """Words that start two bytes on, so that each one's low half is the top half of another."""
    return room.view(np.uint16)[1:-1].view(np.uint32)


@cache
def _infinity(dtype: np.dtype) -> int:
    return int(np.array(np.inf, dtype).view(np.uint16))
