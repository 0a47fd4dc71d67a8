"""Predictions and per-sample scores of checkpoints and recipes on one set of labelled data."""

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, cast

import numpy as np

from ckptstore.checkpoint import Checkpoint
from ckptstore.data import open_data
from ckptstore.errors import NotApplicableError
from ckptstore.evaluation.labelled import Labelled
from ckptstore.evaluation.rules import rounded
from ckptstore.evaluation.scores import Targets, sample_terms
from ckptstore.evaluation.tasks import Head, Predicted
from ckptstore.history import History
from ckptstore.recipes.base import Recipe
from ckptstore.recipes.vote import Model, Vote, models_of
from ckptstore.runtime import Runtime
from ckptstore.scoring import mixtures
from ckptstore.scoring.cache import PredictionCache

_EVIDENCE_BYTES = 256 << 20

Member = Checkpoint | Recipe
Terms = dict[str, np.ndarray]
"""Each sample's part of each score, the loss first."""


class Scorer:
    """Opens its data when it is used. Its parts, and its views of other data, share one cache."""

    def __init__(self, history: History, source: Any, runtime: Runtime) -> None:
        if runtime.recalibrate is not None:  # read once, so that what is scored is what is saved
            runtime = replace(runtime, recalibrate=open_data(runtime.recalibrate))
        self.history, self.source, self.runtime = history, source, runtime
        self.cache = PredictionCache(runtime)
        self.open: Callable[[], Labelled] = cache(self._opened)
        self.consulted = False
        """Whether anything was asked of it, and so whether a choice may have been fitted to it."""
        self._wholes: tuple[Scorer, ...] = ()
        self._rows: np.ndarray | slice = slice(None)
        self._evidence: dict[Model, mixtures.Evidence] = {}

    def part(self, rows: Any) -> Scorer:
        part = copy.copy(self)
        part._evidence, part.consulted, part._wholes = {}, False, (*self._wholes, self)
        if not isinstance(rows, slice) or rows != slice(None):
            part._rows = np.arange(len(self.open().data))[self._rows][rows]
            vars(part).pop("targets", None)
        return part

    def on(self, source: Any) -> Scorer:
        other = Scorer(self.history, source, self.runtime)
        other.cache = self.cache
        return other

    @property
    def available(self) -> bool:
        return self.source is not None or self._saved is not None

    @property
    def size(self) -> int:
        return len(self.open().data) if isinstance(self._rows, slice) else len(self._rows)

    @property
    def labels(self) -> Any:
        self._consult()
        return self.open().truth.rows(self._rows).y

    @cached_property
    def targets(self) -> Targets:
        """There are none until something has been predicted."""
        return {i: target.take(self._rows) for i, target in self.open().targets.items()}

    def prefetch(self, members: Iterable[Member], *others: Scorer) -> None:
        models = [model for member in members for model in models_of(member)]
        self.cache.fill(models, [scorer.open() for scorer in (self, *others)])

    def predicted(self, member: Member) -> Predicted:
        self._consult()
        if isinstance(member, Vote):
            member = member.fitted_by(None, self)
            self.prefetch([member])
            return member.tally.combine(map(self.predicted, member.models))
        heads, arrays = self.cache.get(models_of(member)[0], self.open())
        return Predicted(heads, tuple(map(self._own_rows, arrays)))

    def terms(self, member: Member) -> Terms:
        arrays = self.predicted(member).arrays
        return sample_terms(self.targets, arrays)

    def criterion(self, terms: Terms) -> str:
        """Which score decides: the one that ranks the history, if it is here, or else the loss."""
        return self.preferred if self.preferred in terms else next(iter(terms))

    def errors(self, terms: Terms) -> np.ndarray:
        """Each sample's part of the number to lower."""
        name = self.criterion(terms)
        if name != "accuracy":
            return terms[name]
        return np.where(np.isfinite(next(iter(terms.values()))), 1 - terms[name], np.nan)

    def losses(self, members: Sequence[Member]) -> list[float]:
        if members and all(map(mixtures.is_mixture, members)):
            self._consult()
            votes = cast(Sequence[Vote], members)
            return mixtures.scored(votes, self._evidence_of, self._loss_of_evidence)
        if len(members) != 1:
            return [loss for member in members for loss in self.losses([member])]
        return [self._loss_of_evidence(self._evidence_in(self.predicted(members[0])))]

    def for_fitting(self, members: Sequence[Member]) -> tuple[Targets, list[Predicted]]:
        self.prefetch(members)
        predicted = [self.predicted(member) for member in members]
        for member, (_, arrays) in zip(members, predicted, strict=True):
            if not all(np.isfinite(array).all() for array in arrays):
                raise NotApplicableError(f"{member} predicts NaN or infinity. Leave it out.")
        return self.targets, predicted

    def heads(self, models: Sequence[Model]) -> tuple[Head, ...]:
        """What holds for all of them: one run may give logits, and another probabilities."""
        each = [self.cache.heads(model, self.open()) for model in models]
        return tuple(
            first if all(h.outputs == first.outputs for h in rest) else replace(first, outputs=None)
            for first, *rest in zip(*each, strict=True)
        )

    @cached_property
    def preferred(self) -> str:
        metric = self.history.metric if self.history.can_rank else ""
        if re.search(r"(\b|_)acc(uracy)?$", metric):
            return "accuracy"
        return "mae" if re.search(r"((\b|_)mae|mean_absolute_error)$", metric) else ""

    @cached_property
    def _saved(self) -> Any:
        if not self.history.one_pool:
            return None
        ends = (run.last()[0].validation for run in reversed(self.history.by_run()))
        return next((saved for saved in ends if saved is not None), None)

    def _consult(self) -> None:
        for scorer in (self, *self._wholes):
            scorer.consulted = True

    def _opened(self) -> Labelled:
        if self.available:
            return Labelled(self._saved if self.source is None else self.source)
        if not self.history.one_pool:
            raise NotApplicableError(
                "these runs were validated on different data, and each may have trained on the "
                "others'. Add --data that none of them trained on, or choose one with --run."
            )
        raise NotApplicableError(
            "this needs validation data. Add --data val.npz or --data file.py:function, "
            "or record with --save-validation."
        )

    def _loss_of_evidence(self, means: mixtures.Evidence) -> float:
        targets = self.targets
        if self.preferred:
            heads = {i: target.head for i, target in targets.items()}
            found = {i: rounded(heads[i], mean) for i, mean in zip(targets, means, strict=True)}
            return float(self.errors(sample_terms(targets, found)).mean())
        weights = [t.head.weight if len(targets) > 1 else 1.0 for t in targets.values()]
        losses = [t.loss(mean) for t, mean in zip(targets.values(), means, strict=True)]
        return float(np.dot(weights, losses))

    def _own_rows(self, array: np.ndarray) -> np.ndarray:
        return array if isinstance(self._rows, slice) else array.take(self._rows, 0)

    def _evidence_in(self, predicted: Predicted) -> list[np.ndarray]:
        """With one true class a sample, a loss needs only that class's probability."""
        pairs = ((target, predicted.arrays[i]) for i, target in self.targets.items())
        return [array if self.preferred else target.evidence(array) for target, array in pairs]

    def _evidence_of(self, model: Model) -> mixtures.Evidence:
        if model in self._evidence:
            return self._evidence[model]
        if self._wholes:
            evidence = list(map(self._own_rows, self._wholes[0]._evidence_of(model)))
        else:
            evidence = self._evidence_in(self.cache.get(model, self.open()))
        # A search goes round its candidates, so making room would only drop the next one due.
        if (len(self._evidence) + 1) * sum(part.nbytes for part in evidence) <= _EVIDENCE_BYTES:
            self._evidence[model] = evidence
        return evidence
