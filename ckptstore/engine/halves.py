"""float16 and bfloat16, by moving bits.

The libraries convert these types one element at a time. Shifts and masks run on whole vectors.
"""

import threading
from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np

from ckptstore.tensors import laid_on

Term = Sequence[np.ndarray]
"""Values in arrays of any shape, end to end."""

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
    if values.dtype == np.float16 and not (all_finite(values) and keeps_subnormals()):
        return values.astype(np.float64) * _FLOAT16_SCALE
    return _widen([values], _scratch(values.size + 1)).reshape(values.shape)


def narrow(out: np.ndarray, scaled: np.ndarray, terms: int) -> np.ndarray | slice:
    """Store the float64 `scaled / terms` as the reverse of `widened`, rounded to nearest even.

    That goes through float32. Returns the places, usually few, where rounding twice may be wrong.
    """
    room, spare = _two_rooms(out.size)
    singles, low = room[:-1].view(np.float32), spare[:-1]
    np.divide(scaled, terms, out=singles, dtype=np.float32, casting="unsafe")
    limit = 2.0**16 * _FLOAT16_SCALE if out.dtype == np.float16 else np.inf
    if not (-limit < singles.min() and singles.max() < limit and keeps_subnormals()):
        return slice(None)
    _narrow(out, room, spare)
    if terms == 1:  # the ties, to which `_narrow` has added 0x7FFF or 0x8000
        return np.flatnonzero(room[:-1].astype(np.uint16) + 1 < 2)
    # A sum of 21 significant bits over a small count is either a tie or well clear of one.
    np.copyto(low, scaled.view(np.int64), casting="unsafe")
    return np.flatnonzero(low != 0)


def mean_of_few(out: np.ndarray, terms: Sequence[Term]) -> np.ndarray | None:
    """Store the terms' mean, summed in float32, on a processor that `keeps_subnormals`.

    Returns the places, usually few, where float64 might give other bits; or None if the terms or
    the sums are not all finite.
    """
    room, spare = _two_rooms(out.size)
    # An infinite float16 would be widened to a finite number.
    if out.dtype == np.float16 and not all(map(all_finite, chain.from_iterable(terms))):
        return None
    # One inexact addition is harmless: float32 has more than twice the bits.
    inexact = _far_apart(terms, room, spare) if len(terms) > 2 else np.empty(0, np.intp)
    total = _widen(terms[0], room)
    for term in terms[1:]:
        total += _widen(term, spare)
    total /= len(terms)  # an exact sum's quotient is a tie, or too far from one to round to it
    _narrow(out, room, spare)
    return inexact if all_finite(out) else None


def keeps_subnormals() -> bool:
    """A library may have set the processor to take them as zero."""
    return bool(_SUBNORMAL.astype(np.float64).astype(np.float32).view(np.uint32)[0])


def _far_apart(terms: Sequence[Term], room: np.ndarray, spare: np.ndarray) -> np.ndarray:
    """The places where the terms' exponents differ by more than float32 has bits to spare."""
    least, most = room[:-1].view(np.uint16).reshape(2, -1)
    sizes = spare.view(np.uint16)[: least.size]
    for number, term in enumerate(terms):
        for target, values in laid_on(sizes if number else most, term):
            np.bitwise_and(values.view(np.uint16), 0x7FFF, out=target)
        if number:
            np.minimum(least if number > 1 else most, sizes, out=least)
            np.maximum(most, sizes, out=most)
    most -= least
    fraction_bits = 10 if terms[0][0].dtype == np.float16 else 7
    reach = 23 - fraction_bits - (len(terms) - 1).bit_length()
    return np.flatnonzero(most > reach << fraction_bits)


def _widen(term: Term, room: np.ndarray) -> np.ndarray:
    room[0], bits = 0, room[:-1]
    for target, values in laid_on(_top_halves(room), term):
        np.copyto(target, values.view(np.uint16))  # all that a bfloat16 needs
    if term[0].dtype == np.float16:
        bits >>= 3
        bits &= ~0x7000_0000  # copies of the sign
    return bits.view(np.float32)


def _narrow(out: np.ndarray, room: np.ndarray, spare: np.ndarray) -> None:
    """The reverse of `_widen`, to nearest even."""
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


def _two_rooms(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each has one word more than `size`, for the sake of `_top_halves`."""
    stride = size + 16
    words = _scratch(2 * stride)
    return words[: size + 1], words[stride : stride + size + 1]


def _scratch(count: int) -> np.ndarray:
    """Fresh memory for each step would cost as much in page faults as the arithmetic does."""
    if len(getattr(_thread, "words", ())) < count:
        memory = np.empty(count + 16, np.int32)
        _thread.words = memory[-memory.ctypes.data % 64 // 4 :]  # vectors then keep to cache lines
    words: np.ndarray = _thread.words
    return words[:count]


def _top_halves(room: np.ndarray) -> np.ndarray:
    """Words that start two bytes on, so that each one's low half is the top half of another."""
    return room.view(np.uint16)[1:-1].view(np.uint32)


@cache
def _infinity(dtype: np.dtype) -> int:
    return int(np.array(np.inf, dtype).view(np.uint16))
