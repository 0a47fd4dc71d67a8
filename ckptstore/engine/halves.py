"""float16 and bfloat16 on whole vectors. NumPy and ml_dtypes take them one element at a time."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ckptstore.blocks import laid_on
from ckptstore.engine.memory import scratch_words

Term = Sequence[np.ndarray]
"""Values in arrays of any shape, end to end."""


def all_finite(values: np.ndarray) -> bool:
    infinity = exponent_mask(values.dtype)
    # Read as signed, the largest is the largest positive; as unsigned, the largest negative.
    highest, lowest = values.view(np.int16).max(initial=0), values.view(np.uint16).max(initial=0)
    return bool(highest < infinity and lowest < 0x8000 | infinity)


@cache
def exponent_mask(dtype: np.dtype) -> int:
    """The bits of infinity."""
    return int(np.array(np.inf, dtype).view(np.uint16))


@cache
def has_sound_kernels(dtype: np.dtype) -> bool:
    """Whether the functions below serve this type, and agree with NumPy on a sample.

    NumKong has other kernels for each kind of processor, and no test can have met them all.
    """
    if dtype.itemsize != 2:
        return False
    # At every scale, of both signs: neighbours, whose mean is a tie, and values far apart.
    infinity = exponent_mask(dtype)
    some = np.arange(0, infinity - 1, 37, dtype=np.uint16)
    not_finite = np.array([[infinity, infinity, 0x7FFF], [1, 0x8000 | infinity, 1]], np.uint16)
    pairs = np.hstack([not_finite, [some, some + 1], [some, some[::-1] | 0x8000]])
    first, second = np.hstack([pairs, pairs ^ 0x8000]).view(dtype)
    narrowed, halved = np.empty_like(first), first.copy()
    with np.errstate(all="ignore"):
        singles = first.astype(np.float32)
        means = singles / 2 + second.astype(np.float32) / 2
        narrow_into(narrowed, means)
        halfway(halved, [halved], [second])
        found = [widen_into([first], np.empty(first.size + 1, np.int32)), narrowed, halved]
        expected = [singles, *[means.astype(dtype)] * 2]
        return np.array_equal(np.array(found, "f4"), np.array(expected, "f4"), equal_nan=True)


def widened(values: np.ndarray) -> np.ndarray:
    """The same values: as float32 in `scratch_words` if the kernels serve, or else as they are."""
    if not has_sound_kernels(values.dtype):
        return values
    return widen_into([values], scratch_words(values.size + 1)).reshape(values.shape)


def widen_into(term: Term, room: np.ndarray) -> np.ndarray:
    """As float32, in 32-bit words of which there is one more than there are values."""
    import numkong

    singles = room[:-1].view(np.float32)
    if term[0].dtype == np.float16:
        for target, values in laid_on(singles, term):
            # A response from a bucket may start at an odd address, which NumKong refuses.
            numkong.astype(np.require(values, requirements="A"), "float32", out=target)
        return singles
    # A bfloat16 is the top half of a float32, so it is copied to words that start two bytes on.
    # NumKong is slower at this, and on Arm gets it wrong, by going through float16.
    room[0] = 0
    for target, values in laid_on(room.view(np.uint16)[1:-1].view(np.uint32), term):
        np.copyto(target, values.view(np.uint16))
    return singles


def narrow_into(out: np.ndarray, singles: np.ndarray) -> None:
    """Round finite float32 values to nearest even."""
    import numkong

    numkong.astype(singles, "float16" if out.dtype == np.float16 else "bfloat16", out=out)


def halfway(out: np.ndarray, first: Term, second: Term) -> None:
    """The mean of two. Rounding to float32 first changes nothing, as it has over twice the bits."""
    import numkong

    numkong.blend(_flat(first), _flat(second), alpha=0.5, beta=0.5, out=out)


def _flat(term: Term) -> np.ndarray:
    if len(term) == 1 and term[0].ndim == 1 and term[0].flags.carray:
        return term[0]
    return np.concatenate([array.view(np.uint16) for array in term], axis=None).view(term[0].dtype)
