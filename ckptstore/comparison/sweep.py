"""Which strategies `compare` tries, with which options, on which runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptstore.history import History
from ckptstore.recipes.base import Recipe
from ckptstore.recipes.vote import Vote
from ckptstore.registry import Strategy
from ckptstore.scoring.holdout import Holdout

DEFAULT_KS = (2, 3, 5, 10, 20)

_USUAL_K = 5
# A soup runs the model for each candidate, and again in each fold that takes another path.
_SOUP_CANDIDATES = 8
# A stack has a weight for each pair of classes. With more it is slow, and tends to overfit.
_MOST_CLASSES_TO_STACK = 32


@dataclass(frozen=True)
class Trial:
    """One way to call one strategy."""

    strategy: Strategy
    options: Mapping[str, Any]
    source: Sequence[History]
    pooled: bool = False
    """Whether several runs are taken as one history."""

    def recipe(self, holdout: Holdout) -> Recipe:
        options = dict(self.options)
        rule = options.pop("vote", None)
        recipe = self.strategy(self.source, holdout, **options)
        recipe.check()
        return recipe.fitted(rule, holdout) if isinstance(recipe, Vote) else recipe


def trials(
    strategy: Strategy,
    runs: Sequence[History],
    leader: History,
    ks: Sequence[int],
    holdout: Holdout,
) -> Iterator[Trial]:
    """A strategy of one history is tried on the leading run, and on all if they can be pooled."""
    if strategy.takes_runs:
        scopes = [(runs, False)]
    else:
        scopes = [([leader], False)]
        if len(runs) > 1 and (pool := History.joined(runs)).one_pool and pool.one_loss:
            scopes.append((runs, True))
    for source, pooled in scopes:
        count = sum(map(len, source))
        for options in _settings(strategy, sorted({min(k, count) for k in ks}), holdout):
            yield Trial(strategy, options, source, pooled)


def _settings(strategy: Strategy, ks: Sequence[int], holdout: Holdout) -> list[dict[str, Any]]:
    usual = min(ks, key=lambda k: abs(k - _USUAL_K))
    if strategy.name == "rie":
        smoothed = dict.fromkeys([usual, min(ks, key=lambda k: abs(k - 2 * _USUAL_K))])
        return [{}, *({"each": "cs", "k": k} for k in smoothed)]
    if strategy.name == "soup":
        return [{"k": min(ks[-1], _SOUP_CANDIDATES)}]
    if strategy.name == "median" and ks[-1] > 2:  # of two it is their mean, which cs has run
        ks = [k for k in ks if k > 2]
    if "k" not in strategy.options:
        return [{}]
    if strategy.needs_data:  # a search finds its own size
        return [{"k": ks[-1]}]
    sweep: list[dict[str, Any]] = [{"k": k} for k in ks]
    if strategy.name == "ce":
        sweep += [{"k": usual, "vote": rule} for rule in _rules(holdout)]
    return sweep


def _rules(holdout: Holdout) -> Iterator[str]:
    yield "weighted"
    first = holdout.scorer.open().first
    assert first is not None
    classes = [a.shape[h.axis] for h, a in zip(*first, strict=True) if h.task == "multiclass"]
    if max(classes, default=0) <= _MOST_CLASSES_TO_STACK:
        yield "stacked"
    if holdout.scorer.preferred == "accuracy":  # a hard vote's log-loss means little
        yield "hard"
