"""Honest scores: cross-fitting for what was fitted, and paired intervals for gains."""

from collections.abc import Callable, Sequence

import numpy as np

from ckptstore.comparison.result import Gain
from ckptstore.errors import NotApplicableError
from ckptstore.evaluation.scores import sample_terms
from ckptstore.recipes.base import Recipe
from ckptstore.scoring.holdout import Holdout
from ckptstore.scoring.scorer import Terms

FOLDS = 5
_RESAMPLES = 2000
_MOST_UNITS = 5000  # more samples than this are resampled in small random groups


def cross_fitted(fit: Callable[[Holdout], Recipe], holdout: Holdout) -> Terms:
    """Score each fifth of the samples with a recipe that was fitted on the other four."""
    if len(holdout) < 2 * FOLDS:
        raise NotApplicableError(f"cross-fitting needs {2 * FOLDS} validation samples or more.")
    folds = np.random.default_rng(0).permutation(len(holdout)) % FOLDS
    whole: list[np.ndarray] = []
    for fold in range(FOLDS):
        held = folds == fold
        arrays = holdout.scorer.part(held).predicted(fit(holdout.part(~held))).arrays
        whole = whole or [np.empty((len(folds), *a.shape[1:]), a.dtype) for a in arrays]
        for target, array in zip(whole, arrays, strict=True):
            target[held] = array
    return sample_terms(holdout.scorer.targets, tuple(whole))


def gains(errors: Sequence[np.ndarray], are_rates: bool = False) -> list[Gain]:
    """How much lower each mean error is than the first, with a 95% paired bootstrap interval.

    Paired: each resample of the samples scores every row, so what is hard for all cancels out.
    """
    table = np.stack(errors, 1)
    random = np.random.default_rng(0)
    if len(table) > _MOST_UNITS:
        starts = np.arange(0, len(table), -(-len(table) // _MOST_UNITS))
        table = np.add.reduceat(random.permutation(table), starts)
    size = len(table)
    counts = np.ones((1 + _RESAMPLES, size))  # the first row is the data as it is
    for row in counts[1:]:
        row[:] = np.bincount(random.integers(0, size, size), minlength=size)
    totals = counts @ table
    # Shares of the baseline's error on all the data, since a resample may hold none of it.
    # With weights, the samples' parts of an error rate of 0 cancel only to within rounding.
    is_perfect = abs(totals[0, 0]) <= (1e-12 * len(errors[0]) if are_rates else 0)
    shares = (totals[:, :1] - totals) / (size if is_perfect else totals[0, 0])
    low, high = np.quantile(shares[1:], [0.025, 0.975], axis=0)
    return [Gain(*map(float, row)) for row in zip(shares[0], low, high, strict=True)]
