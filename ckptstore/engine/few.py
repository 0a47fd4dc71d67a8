"""The plain mean of a few terms through float32, which is quicker, with the bits of float64."""

from collections.abc import Sequence

import numpy as np

from ckptstore.blocks import laid_on
from ckptstore.engine import halves
from ckptstore.engine.halves import Term
from ckptstore.engine.memory import scratch_words
from ckptstore.engine.rounding import all_finite, divide, off_false_ties

MOST_TERMS = {2: 6, 4: 2}
"""By their width in bytes. Each thread holds them all at once."""

_NOWHERE = np.empty(0, np.intp)
_SUBNORMAL = 5e-324


def applies_to(dtype: np.dtype, count: int) -> bool:
    """Whether `store_mean` is right for this many terms of this type, on this processor."""
    if not 2 <= count <= MOST_TERMS.get(dtype.itemsize, 0):
        return False
    # A library may have set the processor to take subnormal numbers as zero.
    return 2 * _SUBNORMAL > 0 and (dtype.itemsize == 4 or halves.has_sound_kernels(dtype))


def is_halfway(dtype: np.dtype, count: int) -> bool:
    """Whether `store_mean` is quickest with flat terms, of which the first may be `out` itself."""
    return dtype.itemsize == 2 and count == 2


def store_mean(out: np.ndarray, terms: Sequence[Term]) -> bool:
    """False if the terms are not finite, or their sums might not be."""
    if is_halfway(out.dtype, len(terms)):
        halves.halfway(out, *terms)
        return all_finite(out)
    if len({tuple(array.shape for array in term) for term in terms}) > 1:
        terms = [[np.concatenate(term, axis=None)] for term in terms]
    return _of_singles(out, *terms) if out.itemsize == 4 else _of_halves(out, terms)


def _of_singles(out: np.ndarray, first: Term, second: Term) -> bool:
    """One addition and a halving round only once."""
    for (total, one), other in zip(laid_on(out, first), second, strict=True):
        np.add(one, other, out=total)
    out *= 0.5
    return all_finite(out)


def _of_halves(out: np.ndarray, terms: Sequence[Term]) -> bool:
    room, spare = scratch_words(2 * (out.size + 16)).reshape(2, -1)[:, : out.size + 1]
    if (inexact := _far_apart(terms, room[:-1])) is None:
        return False
    total = halves.widen_into(terms[0], room)
    for term in terms[1:]:
        total += halves.widen_into(term, spare)
    divide(total, len(terms), total)  # an exact sum's quotient is a tie, or well clear of one
    if inexact.size:
        first, *others = _picked(terms, inexact).astype(np.float64)
        total[inexact] = off_false_ties(sum(others, first) / len(terms), spare[: inexact.size])
    halves.narrow_into(out, total)
    return True


def _far_apart(terms: Sequence[Term], room: np.ndarray) -> np.ndarray | None:
    """The places where the terms' exponents differ by more than float32 has bits to spare.

    None if a term is not finite, or is so large that a sum might not be.
    """
    least, most, exponents, spread = room.view(np.uint8).reshape(4, -1)
    for number, term in enumerate(terms):
        # The byte after the sign: a bfloat16's exponent, or a float16's and three bits more.
        for target, values in laid_on(exponents if number else most, term):
            np.right_shift(values.view(np.uint16), 7, out=target, casting="unsafe")
        if number:
            np.minimum(least if number > 1 else most, exponents, out=least)
            np.maximum(most, exponents, out=most)
    fraction_bits = 10 if terms[0][0].dtype == np.float16 else 7
    doubling, carries = 1 << (fraction_bits - 7), (len(terms) - 1).bit_length()
    if doubling > 1:
        least &= 256 - doubling
        most &= 256 - doubling
    if (highest := most.max(initial=0)) >= 256 - (1 + carries) * doubling:
        return None
    reach = (23 - fraction_bits - carries) * doubling
    # A subnormal's last bit is worth as much as that of a number with an exponent of 1.
    safe = reach + doubling
    if highest <= safe:
        return _NOWHERE
    places = np.flatnonzero(np.subtract(most, least, out=spread) > reach)
    return places[most[places] > safe]


def _picked(terms: Sequence[Term], places: np.ndarray) -> np.ndarray:
    """A row for each of the terms, which are cut alike, with its values at these sorted places."""
    found = []
    for arrays in zip(*terms, strict=True):
        size = arrays[0].size
        within = places[: places.searchsorted(size)]
        found.append([array.flat[within] for array in arrays])
        places = places[within.size :] - size
    return np.concatenate(found, axis=1)
