"""Soft votes by the hundred, as a search tries them: what they share is summed once."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from ckptstore.parallel import THREADS, ordered_map
from ckptstore.recipes.vote import Model, Vote

Evidence = Sequence[np.ndarray]
"""One model's predictions, or the part of them that a score depends on."""

_WORTH_A_THREAD = 1 << 16  # values


def is_mixture(member: object) -> bool:
    if not isinstance(member, Vote) or member.rule != "soft":
        return False
    return not any(isinstance(inner, Vote) for inner in member.members)


def scored(
    votes: Sequence[Vote],
    arrays_of: Callable[[Model], Evidence],
    score: Callable[[Evidence], float],
) -> list[float]:
    """The score of each vote's mean. `arrays_of` may run a model, so only this thread calls it."""

    def terms(shares: Counter[Model]) -> Iterator[tuple[float, Evidence]]:
        return ((share, arrays_of(model)) for model, share in shares.items())

    each = list(map(_shares, votes))
    common = reduce(operator.and_, each)
    base: Evidence = reduce(_plus, terms(common), [])
    own = [shares - common for shares in each]
    if max(map(len, own)) > 1:  # hold one member at a time
        return [score(reduce(_plus, terms(shares), base)) for shares in own]
    threads = THREADS if sum(array.size for array in base) >= _WORTH_A_THREAD else 1
    ready = (list(terms(shares)) for shares in own)
    return list(ordered_map(lambda extra: score(reduce(_plus, extra, base)), ready, threads))


def _shares(vote: Vote) -> Counter[Model]:
    shares: Counter[Model] = Counter()
    for model, share in zip(vote.models, filter(None, vote.coefficients), strict=True):
        shares[model] += share  # type: ignore[assignment]
    return shares


def _plus(totals: Evidence, term: tuple[float, Evidence]) -> Evidence:
    share, arrays = term
    parts = [np.multiply(array, share, dtype=np.float64) for array in arrays]
    for part, total in zip(parts, totals, strict=False):
        part += total
    return parts
