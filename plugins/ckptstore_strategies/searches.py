"""Strategies that choose their members by trying them on validation data."""

from collections import Counter

from ckptstore import (
    Average,
    Checkpoint,
    CkptError,
    History,
    Holdout,
    Recipe,
    Vote,
    compare,
    notice,
)


def greedy(history: History, holdout: Holdout, *, k: int | None = None, rounds: int = 20) -> Vote:
    """Build a vote by adding, again and again, whichever checkpoint helps most.

    Each round adds the one of the k best (by default, of all) that gives the lowest validation
    loss, even one that is in already. The best round's vote is kept, weighted by counts.
    Ensemble selection: Caruana et al., 2004.
    """
    if rounds < 1:
        raise CkptError(f"rounds must be 1 or more, not {rounds}.")
    candidates = _best_first(history, k)
    holdout.prefetch(candidates)
    counts: Counter[Checkpoint] = Counter()
    votes = []
    for _ in range(rounds):
        trials = [counts + Counter([candidate]) for candidate in candidates]
        losses = holdout.losses(Vote(trial, trial.values()) for trial in trials)
        counts = trials[losses.index(min(losses))]
        votes.append(Vote(counts, counts.values()))
    return min(votes, key=holdout.loss)


def soup(history: History, holdout: Holdout, *, k: int | None = None) -> Average:
    """Average checkpoints best first, keeping each only if the average improves.

    It tries the k best (by default, all), and scores on validation data. The greedy soup of
    Wortsman et al., 2022.
    """
    first, *others = _best_first(history, k)
    kept = Average([first])
    for candidate in others:
        kept = min(kept, Average([*kept.members, candidate]), key=holdout.loss)
    return kept


def auto(runs: list[History], holdout: Holdout) -> Recipe:
    """Try every strategy, as `ckpt compare` does, and take the winner."""
    comparison = compare(runs, holdout)
    for line in [*comparison.notes, comparison.verdict[0]]:
        notice(line)
    return comparison.winner.recipe


def _best_first(history: History, k: int | None) -> History:
    """The k best, or all that rank. Where none has a metric, the latest come first."""
    if not history.can_rank:
        return history.last(len(history) if k is None else k)[::-1]
    ranked = sum(history[i : i + 1].can_rank for i in range(len(history)))
    return history.best(ranked if k is None else k)
