"""float16 and bfloat16, by moving bits.

The libraries convert these types one element at a time. Shifts and masks run on whole vectors.
"""

import threading
from functools import cache

import numpy as np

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
    # A library may have set the processor to take subnormal numbers as 0.
    if half and not (all_finite(values) and _SUBNORMAL.astype(np.float64)[0]):
        return values.astype(np.float64) * _FLOAT16_SCALE
    room = _scratch("words", values.size + 1, np.int32)
    room[0], bits = 0, room[:-1]
    np.copyto(_top_halves(room), values.view(np.uint16))  # which is all that a bfloat16 needs
    if half:
        bits >>= 3
        bits &= ~0x7000_0000  # copies of the sign
    return bits.view(np.float32)


def round_normal(out: np.ndarray, wide: np.ndarray) -> np.ndarray:
    """Round float64 to nearest even. Returns the places left undone, as tiny or not finite."""
    half = out.dtype == np.float16
    room, result = _scratch("words", out.size + 1, np.int32), out.view(np.uint16)
    bits = room[:-1].view(np.uint32)
    scaled, excess = _scratch("doubles", 2 * out.size, np.float64).reshape(2, -1)
    np.multiply(wide, 2.0 ** (42 if half else 45) + 1, out=scaled)  # Veltkamp's split
    np.subtract(scaled, wide, out=excess)
    np.subtract(scaled, excess, out=bits.view(np.float32), casting="unsafe")
    np.copyto(result, _top_halves(room), casting="unsafe")
    bits <<= 1  # the exponent is now the top byte
    if not half:
        bits -= 1  # zero wraps round to the top
        return np.arange(0 if bits.min() >= (1 << 24) - 1 and all_finite(out) else out.size)
    bits -= 113 << 24  # float16's exponents are the 30 from here
    undone = np.flatnonzero(bits >= 30 << 24)
    bits >>= 14
    result &= 0x8000
    result += bits.astype(np.uint16)
    result += 1 << 10
    return undone


def _scratch(name: str, count: int, dtype: type) -> np.ndarray:
    """Fresh memory for each step would cost as much in page faults as the arithmetic does."""
    if len(vars(_thread).get(name, ())) < count:
        vars(_thread)[name] = np.empty(count, dtype)
    memory: np.ndarray = vars(_thread)[name]
    return memory[:count]


def _top_halves(room: np.ndarray) -> np.ndarray:
    """Words that start two bytes on, so that each one's low half is the top half of another."""
    return room.view(np.uint16)[1:-1].view(np.uint32)


@cache
def _infinity(dtype: np.dtype) -> int:
    return int(np.array(np.inf, dtype).view(np.uint16))
