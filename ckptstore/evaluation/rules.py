"""The four ways to vote. Each is a sum over members, so it holds one member's share at a time."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptstore.errors import CkptError
from ckptstore.evaluation.scores import EPSILON, Predictions, Target, Targets
from ckptstore.evaluation.tasks import Head, Predicted, in_rows

RULES = ("soft", "weighted", "hard", "stacked")
FITTED_RULES = ("weighted", "stacked")

_LARGEST_FIT = 50_000  # elements; a per-pixel task has far more than a meta-learner needs
_DISAGREEMENT = 0.1


@dataclass(frozen=True)
class Stack:
    """A linear meta-learner for one output: squash(sum of features(p) · kernel + bias).

    For multiclass each member has a classes-by-classes kernel. Otherwise it has one number.
    """

    kernels: np.ndarray
    bias: np.ndarray

    def term(self, head: Head, member: int, predictions: np.ndarray) -> np.ndarray:
        return np.dot(_features(head, predictions), self.kernels[member])

    def finish(self, head: Head, total: np.ndarray) -> np.ndarray:
        total = total + self.bias
        if head.task == "multiclass":
            total = np.moveaxis(total, -1, head.axis)
        return Head(head.name, head.task, "logits", head.axis).predictions(total)


@dataclass(frozen=True)
class Tally:
    """A vote's arithmetic, without its members."""

    rule: str
    shares: tuple[float, ...]
    nested: tuple[Tally | None, ...]
    """For each member, its own tally if it is a vote too."""
    stacks: tuple[Stack | None, ...] = ()
    """For each output. One that had no labels to fit is averaged."""

    def combine(self, models: Iterator[Predicted]) -> Predicted:
        """Take each model's predictions in turn, those of nested votes depth first."""
        totals: list[np.ndarray] = []
        for member, inner in enumerate(self.nested):
            given = next(models) if inner is None else inner.combine(models)
            if member == 0:
                heads, form = given.heads, given.form
            given.require_form(form)
            for output, head in enumerate(heads):
                self._add(totals, member, output, head, given.arrays[output])
            del given  # before the next model runs
        return Predicted(
            heads, tuple(map(self._finish, range(len(heads)), heads, totals, strict=True))
        )

    @property
    def tie_break(self) -> float:
        """The mean probability's weight in a hard vote: too little to overturn a majority."""
        counts = np.divide(self.shares, min(self.shares))
        return min(self.shares) if np.allclose(counts, counts.round()) else 1e-5

    def stack(self, output: int) -> Stack | None:
        return self.stacks[output] if self.stacks else None

    def check(self, head: Head) -> None:
        if self.rule == "hard" and head.task == "regression":
            raise CkptError("a hard vote counts classes, and regression has none. Use soft.")

    def _add(
        self, totals: list[np.ndarray], member: int, output: int, head: Head, values: np.ndarray
    ) -> None:
        """A few samples at a time, since a term in float64 is twice a member's whole output."""
        self.check(head)
        for rows in in_rows(values):
            term = self._term(member, output, head, values[rows])
            if output == len(totals):
                totals.append(np.zeros((len(values), *term.shape[1:])))
            totals[output][rows] += term

    def _term(self, member: int, output: int, head: Head, predictions: np.ndarray) -> np.ndarray:
        if stack := self.stack(output):
            return stack.term(head, member, predictions)
        if self.rule == "hard":
            chosen = _ballot(head, predictions)
            predictions = (chosen + self.tie_break * predictions.astype(float)) / (
                1 + self.tie_break
            )
        return np.multiply(predictions, self.shares[member], dtype=np.float64)

    def _finish(self, output: int, head: Head, total: np.ndarray) -> np.ndarray:
        if stack := self.stack(output):
            return stack.finish(head, total)
        return rounded(head, total)


def rounded(head: Head, mean: np.ndarray) -> np.ndarray:
    """To the precision of a member's predictions."""
    return mean if head.task == "regression" else mean.astype(np.float32, copy=False)


def _ballot(head: Head, predictions: np.ndarray) -> np.ndarray:
    if head.task != "multiclass":
        return predictions > 0.5
    chosen = np.zeros(predictions.shape, bool)
    np.put_along_axis(chosen, predictions.argmax(head.axis, keepdims=True), True, head.axis)
    return chosen


def fit_weights(targets: Targets, members: Sequence[Predictions]) -> list[float]:
    """The non-negative weights, summing to 1, whose mean of predictions has the least loss."""
    from scipy.optimize import minimize

    parts = [
        (target, np.stack([target.evidence(member[index]) for member in members], -1))
        for index, target in targets.items()
    ]

    def loss_and_slope(weights: np.ndarray, scale: float = 1.0) -> tuple[float, np.ndarray]:
        loss, slope = 0.0, np.zeros(len(members))
        for target, evidence in parts:
            mixed = evidence @ weights
            loss += target.head.weight * target.losses(mixed).mean()
            slope += target.head.weight * np.tensordot(target.slope(mixed), evidence, mixed.ndim)
        return loss / scale, slope / scale

    equal = np.full(len(members), 1 / len(members))
    with _one_thread():
        fit = minimize(
            loss_and_slope,
            equal,
            args=(loss_and_slope(equal)[0] or 1.0,),  # the tolerance is then relative
            jac=True,
            method="SLSQP",
            bounds=[(0, 1)] * len(members),
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1, "jac": np.ones_like},
            options={"ftol": 1e-10, "maxiter": 300},
        )
    return np.where(fit.x > 1e-6, fit.x, 0).tolist() if fit.fun <= 1 else equal.tolist()


def fit_stack(target: Target, members: Sequence[np.ndarray]) -> Stack:
    """Logistic or ridge regression on the members' log-probabilities, logits or values.

    It sees their mean and, scaled down, how each departs from it. The penalty therefore pulls
    towards an equal vote, which is where members as alike as checkpoints belong.
    """
    head, count = target.head, len(members)
    classes = members[0].shape[head.axis] if head.task == "multiclass" else 1
    elements = np.flatnonzero(target.weights)
    if len(elements) > _LARGEST_FIT:
        elements = np.random.default_rng(0).choice(elements, _LARGEST_FIT, replace=False)
    x = np.stack([_features(head, p).reshape(-1, classes)[elements] for p in members], 1)
    weights = target.weights.ravel()[elements]
    weights = weights / weights.mean()
    mixing = np.vstack([np.full(count, 1 / count), _DISAGREEMENT * (np.eye(count) - 1 / count)])
    x = (mixing @ x).reshape(len(x), -1)
    if head.task == "regression":
        kernel, bias = _ridge(x, target.y.ravel()[elements], weights)
    else:
        kernel, bias = _logistic(x, target.classes.ravel()[elements], weights, classes)
    kernels = np.tensordot(mixing.T, kernel.reshape(count + 1, classes, classes), 1)
    if head.task == "multiclass":
        return Stack(kernels, bias)
    return Stack(kernels.reshape(count), bias.reshape(()))


def _features(head: Head, predictions: np.ndarray) -> np.ndarray:
    if head.task == "regression":
        return predictions
    p = np.clip(predictions, EPSILON, 1 - EPSILON, dtype=np.float64)
    if head.task == "multiclass":
        return np.moveaxis(np.log(p), head.axis, -1)
    return np.log(p) - np.log1p(-p)


def _ridge(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.linear_model import Ridge

    noise = np.var(y - x[:, 0])  # so that the penalty does not depend on the units of y
    fit = Ridge(alpha=noise or 1e-12).fit(x, y, sample_weight=weights)
    return fit.coef_, np.asarray(fit.intercept_)


def _logistic(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    # One made-up sample of each class, which every member gets right: a class that the
    # validation data lacks then stays possible.
    sure: Any = [[-3.0], [3.0]] if classes == 1 else np.log(0.95 * np.eye(classes) + 0.05 / classes)
    extra = np.pad(sure, [(0, 0), (0, x.shape[1] - classes)])
    x = np.vstack([x, extra])
    y, weights = np.r_[y, : len(extra)], np.r_[weights, np.ones(len(extra))]
    centre = x.mean(0)  # the solver needs far fewer steps
    x = (x - centre).astype(np.float32)  # as precise as the predictions, and twice as fast
    if classes > 2:
        from ckptstore.evaluation import multinomial  # first, so that its BLAS is limited too

        with _one_thread():
            kernel, bias = multinomial.fit(x, y, weights, classes)
        return kernel, bias - centre @ kernel
    from sklearn.linear_model import LogisticRegression

    with _one_thread():
        fit = LogisticRegression(solver="newton-cg").fit(x, y, sample_weight=weights)
    kernel, bias = fit.coef_.T, fit.intercept_ - fit.coef_ @ centre
    if classes == 2:  # scikit-learn gives only the second class a logit
        kernel, bias = np.pad(kernel, [(0, 0), (1, 0)]), np.pad(bias, (1, 0))
    return kernel, bias


def _one_thread() -> AbstractContextManager[Any]:
    """Beside a training job, BLAS threads make these small products far slower."""
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1)
