"""Validation data, as strategies see it: the predictions and scores of anything they propose."""

import copy
import math
from collections.abc import Iterable
from typing import Any

from ckptstore.history import History
from ckptstore.runtime import Runtime
from ckptstore.scoring.scorer import Member, Scorer


class Holdout:
    """Labelled data on which to try checkpoints and recipes. Nothing is predicted twice.

    A strategy gets one by declaring a parameter of this type. `compare` hands it parts of the
    data in turn, so that what it chose is scored on samples that it has not seen.
    """

    def __init__(self, history: History, data: Any = None, runtime: Runtime | None = None) -> None:
        """Without `data`, it is what the run was recorded with under --save-validation."""
        self.scorer = Scorer(history, data, runtime or Runtime())
        """The machinery, which votes and `compare` use. It is not public API."""

    @property
    def available(self) -> bool:
        """Whether there is any data. Without it, everything else raises `NotApplicableError`."""
        return self.scorer.available

    @property
    def labels(self) -> Any:
        """The labels as they were given, in the order of `predict`."""
        return self.scorer.labels

    def predict(self, member: Member) -> Any:
        """Probabilities, or values for regression: an array, or a dict for several outputs."""
        return self.scorer.predicted(member).plain()

    def scores(self, member: Member) -> dict[str, float]:
        """`log_loss` and `accuracy`, or `mse` and `mae`."""
        return {name: float(terms.mean()) for name, terms in self.scorer.terms(member).items()}

    def loss(self, member: Member) -> float:
        """The one number to lower; infinite for a model whose outputs are not finite.

        It is the log-loss or the squared error, unless the history is ranked by accuracy or by
        mean absolute error: then it is the error rate, or that.
        """
        return self.losses([member])[0]

    def losses(self, members: Iterable[Member]) -> list[float]:
        """The `loss` of each. It is far quicker for soft votes that differ in one member."""
        return [x if math.isfinite(x) else math.inf for x in self.scorer.losses(list(members))]

    def prefetch(self, members: Iterable[Member]) -> None:
        """Predict these now, all at once if there is a cluster, ahead of asking for them."""
        self.scorer.prefetch(members)

    def part(self, rows: Any = slice(None)) -> Holdout:
        """Some of the samples, by any NumPy index. It shares this holdout's predictions."""
        part = copy.copy(self)
        part.scorer = self.scorer.part(rows)
        return part

    def __len__(self) -> int:
        return self.scorer.size

    def __bool__(self) -> bool:
        return self.available
