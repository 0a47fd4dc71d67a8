"""Validation data, as strategies see it: the predictions and scores of anything they propose."""

import copy
import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import NotApplicableError
from ckptstore.evaluation.cache import PredictionCache
from ckptstore.evaluation.labelled import Labelled
from ckptstore.evaluation.scores import Targets, sample_terms
from ckptstore.evaluation.tasks import Predicted
from ckptstore.history import History
from ckptstore.recipes.base import Recipe
from ckptstore.recipes.vote import Model, Vote, models_of
from ckptstore.runtime import Runtime

Member = Checkpoint | Recipe


class Holdout:
    """Labelled data on which to try checkpoints and recipes. Nothing is predicted twice.

    A strategy gets one by declaring a parameter of this type. `compare` hands it parts of the
    data in turn, so that what it chose is scored on samples that it has not seen.
    """

    def __init__(self, history: History, data: Any = None, runtime: Runtime | None = None) -> None:
        """Without `data`, it is what the run was recorded with under --save-validation."""
        self.runtime = runtime or Runtime()
        self._history, self._source = history, data
        self._cache = PredictionCache(self.runtime)
        self._open: Callable[[], Labelled] = cache(self._opened)
        self._rows: np.ndarray | None = None
        self._evidence: dict[Model, list[np.ndarray]] = {}
        self._consulted = False

    @property
    def available(self) -> bool:
        """Whether there is any data. Without it, everything else raises `NotApplicableError`."""
        return self._source is not None or self._saved is not None

    @property
    def labels(self) -> Any:
        """The labels as they were given, in the order of `predict`."""
        self._consulted = True
        truth = self._open().truth
        return (truth if self._rows is None else truth.rows(self._rows)).y

    def __len__(self) -> int:
        return len(self._open().data) if self._rows is None else len(self._rows)

    def __bool__(self) -> bool:
        return self.available

    def predict(self, member: Member) -> Any:
        """Probabilities, or values for regression: an array, or a dict for several outputs."""
        return self._predicted(member).plain()

    def scores(self, member: Member) -> dict[str, float]:
        """`log_loss` and `accuracy`, or `mse` and `mae`."""
        return {name: float(terms.mean()) for name, terms in self._terms(member).items()}

    def loss(self, member: Member) -> float:
        """The one number to lower; infinite for a model whose outputs are not finite.

        It is the log-loss or the squared error, unless the history is ranked by accuracy or by
        mean absolute error: then it is the error rate, or that.
        """
        if isinstance(member, Vote) and self._is_plain_mean(member) and not self._preferred:
            loss = self._loss_of_mean(member)
        else:
            loss = float(self._errors(self._terms(member)).mean())
        return loss if math.isfinite(loss) else math.inf

    def prefetch(self, members: Iterable[Member]) -> None:
        """Predict these now, all at once if there is a cluster, ahead of asking for them."""
        models = [model for member in members for model in models_of(member)]
        self._cache.fill(models, [self._open()])

    # The rest is for votes and for `compare`.

    def _part(self, rows: np.ndarray | None) -> "Holdout":
        """Some of the samples, sharing this holdout's data, model and cache."""
        part = copy.copy(self)
        part._rows, part._evidence, part._consulted = rows, {}, False
        if rows is None:
            part._rows = self._rows
        elif self._rows is not None:
            part._rows = self._rows[rows]
        vars(part).pop("_targets", None)
        return part

    def _on(self, data: Any) -> "Holdout":
        """Other data, sharing this holdout's model and cache."""
        other = Holdout(self._history, data, self.runtime)
        other._cache = self._cache
        return other

    def _predicted(self, member: Member) -> Predicted:
        self._consulted = True
        if isinstance(member, Vote):
            member = member.fitted(None, self)
            self.prefetch([member])
            return member.tally.combine(map(self._predicted, member.models))
        heads, arrays = self._cache.get(*models_of(member), self._open())
        return Predicted(heads, arrays if self._rows is None else tuple(a[self._rows] for a in arrays))

    def _terms(self, member: Member) -> dict[str, np.ndarray]:
        arrays = self._predicted(member).arrays  # first, since the targets are made on the way
        return sample_terms(self._targets, arrays)

    def _for_fitting(self, members: Sequence[Member]) -> tuple[Targets, list[Predicted]]:
        self.prefetch(members)
        predicted = [self._predicted(member) for member in members]
        for member, (_, arrays) in zip(members, predicted, strict=True):
            if not all(np.isfinite(array).all() for array in arrays):
                raise NotApplicableError(f"{member} predicts NaN or infinity. Leave it out.")
        return self._targets, predicted

    def _criterion(self, names: Iterable[str]) -> str:
        """Which of these scores decides."""
        names = list(names)
        return self._preferred if self._preferred in names else names[0]

    def _errors(self, terms: dict[str, np.ndarray]) -> np.ndarray:
        """Each sample's part of `loss`."""
        name = self._criterion(terms)
        broken = 0 * next(iter(terms.values()))  # NaN where the outputs are
        return 1 - terms[name] + broken if name == "accuracy" else terms[name]

    @cached_property
    def _targets(self) -> Targets:
        targets, rows = self._open().targets, self._rows
        return targets if rows is None else {i: t.take(rows) for i, t in targets.items()}

    @cached_property
    def _preferred(self) -> str | None:
        metric = self._history.metric if self._history.can_rank else ""
        if re.search(r"(\b|_)acc(uracy)?$", metric):
            return "accuracy"
        return "mae" if re.search(r"((\b|_)mae|mean_absolute_error)$", metric) else None

    @cached_property
    def _saved(self) -> Any:
        latest = {c.run_id: c for c in sorted(self._history, key=lambda c: c.order)}.values()
        saved = [validation for c in latest if (validation := c.validation) is not None]
        return saved[-1] if saved and self._history.one_pool else None

    def _opened(self) -> Labelled:
        if self.available:
            return Labelled(self._saved if self._source is None else self._source)
        if not self._history.one_pool:
            raise NotApplicableError(
                "these runs were validated on different data, and each may have trained on the "
                "others'. Add --data that none of them trained on, or choose one with --run."
            )
        raise NotApplicableError(
            "this needs validation data. Add --data val.npz or --data file.py:function, "
            "or record with --save-validation."
        )

    def _is_plain_mean(self, vote: Vote) -> bool:
        return vote.rule == "soft" and not any(isinstance(m, Vote) for m in vote.members)

    def _loss_of_mean(self, vote: Vote) -> float:
        # A search tries thousands of votes, and with one true class a sample, the loss needs
        # only that class's probability from each member.
        parts = [self._evidence_of(model) for model in vote.models]
        shares = [share for share in vote.coefficients if share > 0]
        means = (np.tensordot(shares, evidence, 1) for evidence in zip(*parts, strict=True))
        targets = self._targets.values()
        weights = [t.head.weight if len(targets) > 1 else 1.0 for t in targets]
        losses = [t.losses(mean).mean() for t, mean in zip(targets, means, strict=True)]
        return float(np.dot(weights, losses))

    def _evidence_of(self, model: Model) -> list[np.ndarray]:
        if model in self._evidence:
            return self._evidence[model]
        arrays = self._predicted(model).arrays
        evidence = [target.evidence(arrays[i]) for i, target in self._targets.items()]
        if all(part.size == len(part) for part in evidence):  # the cache bounds what is larger
            self._evidence[model] = evidence
        return evidence
