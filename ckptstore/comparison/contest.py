"""Running a comparison: make the recipes, predict each set of weights once, and score them."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from ckptstore import registry
from ckptstore.checkpoint import Checkpoint
from ckptstore.comparison import sanity
from ckptstore.comparison.estimates import cross_fitted, gains
from ckptstore.comparison.result import Comparison, Gain, Row
from ckptstore.comparison.sweep import DEFAULT_KS, Trial, trials
from ckptstore.errors import CkptError, DamageError, NotApplicableError, StorageError, some
from ckptstore.history import History
from ckptstore.notices import collected, progress
from ckptstore.recipes.base import Recipe
from ckptstore.recipes.vote import Vote, models_of
from ckptstore.recipes.weights import Average
from ckptstore.scoring.holdout import Holdout
from ckptstore.scoring.scorer import Member, Terms

_comparing = ContextVar("comparing", default=False)


class _NestedError(NotApplicableError):
    """A strategy such as `auto` called `compare` from inside one."""


@dataclass
class _Entry:
    """A row in the making."""

    name: str
    options: dict[str, Any]
    recipe: Recipe
    fitted: Trial | None = None
    """How to make it again on each fold, if making it looked at the validation data."""
    pooled: bool = False
    terms: list[Terms] = field(default_factory=list)
    """On the validation data, and on any test data."""


def compare(
    runs: Sequence[History],
    holdout: Holdout,
    *,
    test: Any = None,
    k: int | Iterable[int] = DEFAULT_KS,
    strategies: str | Iterable[str] | None = None,
) -> Comparison:
    """Try every strategy, or those named, for each k. `test` is reported and never chooses."""
    if _comparing.get():
        raise _NestedError("it runs a comparison of its own.")
    ks = list(k) if isinstance(k, Iterable) else [k]
    if not ks or not all(isinstance(value, Integral) and value > 0 for value in ks):
        raise CkptError(f"k must be whole numbers from 1 up, not {k!r}.")
    if strategies is None:
        chosen, broken = registry.available()
    else:
        names = dict.fromkeys([strategies] if isinstance(strategies, str) else strategies)
        chosen, broken = list(map(registry.strategy, names)), {}
    token = _comparing.set(True)
    try:
        contest = _Contest(History.joined(runs).by_run(), holdout, test, broken)
        contest.enter(chosen, list(map(int, ks)))
        contest.score()
        return contest.result()
    finally:
        _comparing.reset(token)


class _Contest:
    def __init__(
        self, runs: list[History], holdout: Holdout, test: Any, skipped: dict[str, str]
    ) -> None:
        self.notes: list[str] = []
        self.skipped = skipped
        runs = list(map(self._latest_stage, runs))
        scorer = holdout.scorer
        if scorer.source is None and not scorer.available and runs[-1][-1].validation is not None:
            runs = self._narrowed(runs, runs[-1:])
            holdout = Holdout(runs[0], None, scorer.runtime)
        self.holdout, self.scorer = holdout, holdout.scorer
        self.tests = [] if test is None else [self.scorer.on(test)]
        picks = [(run.best() if run.can_rank else run.last())[0] for run in runs]
        self.scorer.prefetch(picks[-1:], *self.tests)  # bad data is refused before any long work
        with suppress(CkptError):  # all at once, for an executor; `_fits` meets any fault again
            self.scorer.prefetch(picks, *self.tests)
        checks = {
            pick: sanity.reproduction(pick, self.scorer) for pick in filter(self._fits, picks)
        }
        for far in sanity.of_other_labels(list(checks.values())):
            self.notes.append(f"{far.checkpoint.run} is left out: {checks.pop(far.checkpoint)}")
        runs = [run for run, pick in zip(runs, picks, strict=True) if pick in checks]
        self.runs = self._narrowed(runs, sanity.owners(runs, list(checks.values()), self.scorer))
        picks = [pick for pick, run in zip(checks, runs, strict=True) if run in self.runs]
        failed = [str(check) for pick in picks if (check := checks[pick]) and check.failed]
        if History.joined(self.runs).one_pool:  # folds are judged on new data, so losses differ
            self.notes += failed
        if any(test.open().data.digest == self.scorer.open().data.digest for test in self.tests):
            self.notes.append("the test data is the validation data, so it confirms nothing.")
        self.entries = [self._baseline(picks, trusted=not failed)]

    def enter(self, strategies: Sequence[registry.Strategy], ks: Sequence[int]) -> None:
        """Make every recipe. Those that need predictions come last, when most are cached."""
        leader = next(run for run in self.runs if self.entries[0].recipe.latest in run)
        planned = [t for s in strategies for t in trials(s, self.runs, leader, ks, self.holdout)]
        late = [t for t in planned if t.strategy.needs_data or "vote" in t.options]
        for trial in planned:
            if trial not in late:
                self._enter(trial)
        # One that fails here is met again in `score`, where it costs only its own row.
        with suppress(CkptError):
            self.scorer.prefetch([entry.recipe for entry in self.entries], *self.tests)
        with progress("searching", len(late)) as advance:
            for trial in late:
                self._enter(trial)
                advance(1)

    def score(self) -> None:
        with progress("scoring", len(self.entries)) as advance:
            for entry in self.entries:
                try:
                    entry.terms = self._terms(entry)
                except DamageError, StorageError:
                    raise
                except CkptError as error:
                    if entry is self.entries[0]:
                        raise
                    self.skipped.setdefault(entry.name, str(error))
                advance(1)

    def result(self) -> Comparison:
        entries = [entry for entry in self.entries if entry.terms]
        by_data = list(zip(*(entry.terms for entry in entries), strict=True))
        errors = [[self.scorer.errors(terms) for terms in column] for column in by_data]
        are_rates = self.scorer.criterion(by_data[0][0]) == "accuracy"
        gained = list(zip(*(gains(column, are_rates) for column in errors), strict=True))
        rows = [self._row(*pair) for pair in zip(entries, gained, strict=True)]
        # Of equal scores the cheaper comes first, and rounding noise is no gain.
        ranked = sorted(rows, key=lambda r: (-round(r.gain.value, 6), r.cost, r.checkpoints))
        scored = {row.strategy for row in rows}
        return Comparison(
            results=tuple(ranked),
            baseline=rows[0],
            criterion=self.scorer.criterion(entries[0].terms[0]),
            samples=len(self.holdout),
            runs=tuple(self.runs),
            notes=tuple(self.notes),
            skipped={name: why for name, why in self.skipped.items() if name not in scored},
        )

    def _latest_stage(self, run: History) -> History:
        *earlier, latest = run.by_validation()
        if earlier:
            self.notes.append(
                f"the validation data or the loss of {run[0].run} changed between fits, so only "
                f"the checkpoints validated with the latest are compared, from {latest[0]}."
            )
        return latest

    def _fits(self, pick: Checkpoint) -> bool:
        """One script may train models for several tasks, as an autoencoder before a classifier."""
        try:
            self.scorer.prefetch([pick], *self.tests)
        except DamageError, StorageError:
            raise
        except CkptError as error:
            self.notes.append(f"{pick.run} is left out: {error}")
            return False
        return True

    def _narrowed(self, runs: list[History], kept: list[History]) -> list[History]:
        if len(kept) < len(runs):
            self.notes.append(
                f"this is the validation data of {some(run[0].run for run in kept)}; the other "
                "runs had their own and may have trained on this, so they are left out. "
                "To compare them all, add --data that none of them trained on."
            )
        return kept

    def _baseline(self, picks: list[Checkpoint], trusted: bool) -> _Entry:
        """The best run's pick: by the recorded metrics if they compare, or else by the data."""
        pool = History.joined(self.runs)
        if trusted and pool.can_rank and pool.one_pool and pool.one_loss:
            best = pool.best()[0]
        else:
            best = min(picks, key=self.holdout.loss)
        if not pool.can_rank:
            self.notes.append(
                "there is no validation metric, so the baseline is the last checkpoint."
            )
        elif not pool.one_pool:
            self.notes.append(
                "the runs were validated on different data, so checkpoints are chosen within each."
            )
        return _Entry("best" if pool.can_rank else "last", {}, Average([best]))

    def _enter(self, trial: Trial) -> None:
        name, view = trial.strategy.name, self.holdout.part()
        try:
            with collected() as notices:
                recipe = trial.recipe(view)
            signature = self._signature(recipe)
        except _NestedError:
            return
        except DamageError, StorageError:
            raise
        except CkptError as error:
            self.skipped.setdefault(name, str(error))
            return
        options = dict(trial.options)
        for entry in self.entries:
            same_call = entry.name == name and entry.options.get("vote") == options.get("vote")
            # A strategy that says it lacked something, and falls back on another's recipe, is out.
            if (same_call or notices) and self._signature(self._run_as(entry)) == signature:
                self.skipped.setdefault(name, notices[0] if notices else "it adds nothing.")
                return
        if name == self.entries[0].name and self.scorer.runtime.recalibrate is not None:
            options["recalibrate"] = True
        fitted = trial if view.scorer.consulted else None
        self.entries.append(_Entry(name, options, recipe, fitted, trial.pooled))

    def _run_as(self, entry: _Entry) -> Member:
        """The baseline is the checkpoint as it was recorded, even under --recalibrate."""
        return entry.recipe.latest if entry is self.entries[0] else entry.recipe

    def _signature(self, member: Member) -> Hashable:
        if not isinstance(member, Vote):
            return self.scorer.cache.key(models_of(member)[0])
        if len(member.members) == 1 and member.rule == "soft":
            return self._signature(member.members[0])
        parts = zip(map(self._signature, member.members), member.coefficients, strict=True)
        return member.rule, frozenset(parts)

    def _terms(self, entry: _Entry) -> list[Terms]:
        member = self._run_as(entry)
        self.scorer.prefetch([member], *self.tests)
        with collected():
            fitted = entry.fitted and cross_fitted(entry.fitted.recipe, self.holdout)
        terms = [fitted or self.scorer.terms(member), *(test.terms(member) for test in self.tests)]
        if not np.isfinite(self.scorer.errors(terms[0])).all():
            raise NotApplicableError(f"{member} predicts NaN or infinity. Check the data for them.")
        return terms

    def _row(self, entry: _Entry, gained: Sequence[Gain]) -> Row:
        runtime, recipe = self.scorer.runtime, entry.recipe
        if entry is self.entries[0]:
            runtime = replace(runtime, recalibrate=None)
        if isinstance(recipe, Vote):
            recipe = recipe.knowing(self.scorer)
        scores = [{name: float(v.mean()) for name, v in terms.items()} for terms in entry.terms]
        return Row(
            strategy=entry.name,
            options=entry.options,
            recipe=recipe.using(runtime, entry.name, entry.options),
            validation=scores[0],
            gain=gained[0],
            test=scores[1] if self.tests else None,
            test_gain=gained[1] if self.tests else None,
            cross_fitted=entry.fitted is not None,
            pooled=entry.pooled,
        )
