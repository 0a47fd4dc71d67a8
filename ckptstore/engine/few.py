"""The plain mean of a few terms through float32, which is quicker, with the bits of float64."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from ckptstore.engine import halves
from ckptstore.engine.halves import Term
from ckptstore.engine.rounding import all_finite, divide, rounded
from ckptstore.tensors import laid_on

MOST_TERMS = {2: 6, 4: 2}
"""By their width in bytes. Each thread holds them all at once."""

_NOWHERE = np.empty(0, np.intp)


def store_mean(out: np.ndarray, terms: Sequence[Term]) -> bool:
    """On a processor that `keeps_subnormals`. False if the terms or the sums are not finite."""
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
    room, spare = halves.two_rooms(out.size)
    # One inexact addition is harmless: float32 has more than twice the bits.
    inexact = _far_apart(terms, room, spare) if len(terms) > 2 else _NOWHERE
    if inexact is None:
        return False
    # Widening hides an infinite float16, and finite ones cannot overflow.
    is_float16 = out.dtype == np.float16
    if is_float16 and len(terms) == 2 and not all(map(all_finite, chain.from_iterable(terms))):
        return False
    total = halves.widen_into(terms[0], room)
    for term in terms[1:]:
        total += halves.widen_into(term, spare)
    divide(total, len(terms), total)  # an exact sum's quotient is a tie, or well clear of one
    halves.narrow_from(out, room, spare)
    if inexact.size:
        first, *others = _picked(terms, inexact).astype(np.float64)
        out[inexact] = rounded(sum(others, first) / len(terms), out.dtype)
    return is_float16 or all_finite(out)


def _far_apart(terms: Sequence[Term], room: np.ndarray, spare: np.ndarray) -> np.ndarray | None:
    """The places where the terms' exponents differ by more than float32 has bits to spare.

    None if a term is not finite.
    """
    dtype = terms[0][0].dtype
    mask, fraction_bits = halves.exponent_mask(dtype), 10 if dtype == np.float16 else 7
    least, most = room[:-1].view(np.uint16).reshape(2, -1)
    exponents = spare.view(np.uint16)[: least.size]
    for number, term in enumerate(terms):
        for target, values in laid_on(exponents if number else most, term):
            np.bitwise_and(values.view(np.uint16), mask, out=target)
        if number:
            np.minimum(least if number > 1 else most, exponents, out=least)
            np.maximum(most, exponents, out=most)
    if (highest := most.max(initial=0)) == mask:
        return None
    reach = (23 - fraction_bits - (len(terms) - 1).bit_length()) << fraction_bits
    # A subnormal's last bit is worth as much as that of a number with an exponent of 1.
    safe = reach + (1 << fraction_bits)
    if highest <= safe:
        return _NOWHERE
    places = np.flatnonzero(np.subtract(most, least, out=least) > reach)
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
