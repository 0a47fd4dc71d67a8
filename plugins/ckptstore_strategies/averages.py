"""Strategies that make one model from the weights of several checkpoints."""

from itertools import pairwise

import numpy as np

from ckptstore import Average, CkptError, History, Merge, NotApplicableError, notice


def best(history: History) -> Average:
    """Take the best single checkpoint: the baseline."""
    return Average(history.best())


def cs(history: History, *, k: int = 5) -> Average:
    """Average the weights of the k best checkpoints (Chen et al., 2017)."""
    return Average(history.best(k))


def lks(history: History, *, k: int = 5) -> Average:
    """Average the best checkpoint and the k-1 before it (Chen et al., 2017)."""
    [top] = history.best()
    return Average(history.where(lambda c: c.run_id == top.run_id and c.order <= top.order).last(k))


def swa(history: History, *, k: int = 5, start: int | None = None) -> Average:
    """Average the last k checkpoints, or all from epoch --start on (Izmailov et al., 2018).

    It needs no metric. Given several runs, it takes those checkpoints from each.
    """
    if start is not None:
        return Average(history.where(lambda c: (c.epoch or 0) >= start))
    return Average(checkpoint for run in history.by_run() for checkpoint in run.last(k))


def ema(history: History, *, decay: float | None = None, power: float | None = None) -> Average:
    """Average all checkpoints, favouring the later ones (Karras et al., 2023).

    With --decay d (0.8 unless given), checkpoint i of n weighs d^(n-i). With --power γ, the one
    at time t(i) weighs t(i)^(γ+1) - t(i-1)^(γ+1), where time is the step, or else the epoch.
    It needs no metric.
    """
    if len(history.by_run()) > 1:
        raise NotApplicableError(
            "ema follows one run. Choose it with --run, or use rie --each ema."
        )
    if power is None:
        decay = 0.8 if decay is None else decay
        if not 0 <= decay <= 1:
            raise CkptError(f"--decay must be from 0 to 1, not {decay}.")
        shares = [decay**age for age in reversed(range(len(history)))]
    elif decay is not None:
        raise CkptError("ema takes --decay or --power, not both.")
    elif not power >= 0:
        raise CkptError(f"--power must not be negative, and is {power}.")
    else:
        times = _times(history)
        shares = [b - a for a, b in pairwise((t / times[-1]) ** (power + 1) for t in [0, *times])]
    least = max(shares) * 2**-53  # float64 would lose the others in rounding
    members = [(c, share) for c, share in zip(history, shares, strict=True) if share > least]
    return Average([c for c, _ in members], [share for _, share in members])


def median(history: History, *, k: int = 5) -> Merge:
    """Take the element-wise median of the k best checkpoints' weights."""
    return Merge(history.best(k), _median)


def _median(block: np.ndarray) -> np.ndarray:
    # On short columns, sorting is several times faster than np.median.
    ordered = _lower_half(block) if len(block) <= 8 else np.sort(block, axis=0)
    return np.add(ordered[(len(block) - 1) // 2], ordered[len(block) // 2]) / 2


def _lower_half(block: np.ndarray) -> list[np.ndarray]:
    """The sorted rows up to the middle one. For a few, inserting whole rows beats `np.sort`."""
    lowest: list[np.ndarray] = []
    for row in block:
        for at, kept in enumerate(lowest):
            lowest[at], row = np.minimum(kept, row), np.maximum(kept, row)
        if len(lowest) <= len(block) // 2:
            lowest.append(row)
    return lowest


def _times(history: History) -> list[int]:
    for clock in ([c.step or 0 for c in history], [c.epoch or 0 for c in history]):
        if clock[0] > 0 and clock == sorted(clock):
            return clock
    notice(
        "neither steps nor epochs count up from 1, so ema takes the checkpoints as evenly spaced."
    )
    return list(range(1, len(history) + 1))
