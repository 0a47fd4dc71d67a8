"""Labels, checked against a model's outputs, and the scores of predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ckptstore.errors import CkptError, some
from ckptstore.evaluation.tasks import Head, in_rows

EPSILON = float(np.finfo(np.float32).eps)  # where scikit-learn clips float32 probabilities

Predictions = tuple[np.ndarray, ...]
"""Probabilities or regression values, one array for each of a model's outputs."""


@dataclass(frozen=True)
class Target:
    """The truth for one output. An element is one position for multiclass, else one value."""

    head: Head
    y: np.ndarray
    """Class indices with an axis of length 1 for the class, or else shaped as the output."""
    weights: np.ndarray
    """One for each element."""

    @classmethod
    def checked(
        cls, head: Head, shape: tuple[int, ...], y: np.ndarray, weights: np.ndarray | None
    ) -> Target:
        if y.dtype.kind not in "biuf" or not np.isfinite(y).all():
            found = "NaN or infinity" if y.dtype.kind == "f" else f"values such as {y.flat[0]!s}"
            raise CkptError(f"expected finite numbers as labels for {head.name!r}; found {found}.")
        if head.task == "multiclass":
            y, scored = _classes(head, shape, y)
        else:
            y = _values(head, shape, y)
            scored = np.ones(shape, bool)
        return cls(head, y, _weights(scored, weights))

    @property
    def loss_name(self) -> str:
        return "mse" if self.head.task == "regression" else "log_loss"

    def without_padding(self, mask: np.ndarray | None) -> Target:
        return self if mask is None else replace(self, weights=_weights(self.weights, mask))

    def take(self, rows: np.ndarray | slice) -> Target:
        return replace(self, y=self.y[rows], weights=self.weights[rows])

    def evidence(self, predictions: np.ndarray) -> np.ndarray:
        """The part of the predictions that the loss depends on. It mixes as they do."""
        if self.y.dtype.kind == "i":
            predictions = np.take_along_axis(predictions, self.y, self.head.axis)
        return predictions

    def losses(self, evidence: np.ndarray) -> np.ndarray:
        """Each sample's part of the log-loss or the squared error: their mean is the score."""
        return self._by_sample(self._loss, evidence)

    def loss(self, evidence: np.ndarray) -> float:
        """The mean of `losses`, with the quicker logarithms of float32, for a search's trials."""
        parts = ((self._loss(evidence[r], r, "f4"), self._shares[r]) for r in in_rows(evidence))
        return sum(np.einsum("i,i", a.ravel(), b.ravel()) for a, b in parts) / len(evidence)

    def slope(self, evidence: np.ndarray) -> np.ndarray:
        """The gradient of the mean of `losses`."""
        if self.head.task == "regression":
            slope = 2 * (evidence - self.y)
        else:
            p = np.clip(evidence, EPSILON, 1 - EPSILON, dtype=np.float64)
            slope = -(1 if self.y.dtype.kind == "i" else self.y) / p
            if self.head.task != "multiclass":
                slope += (1 - self.y) / (1 - p)
            slope *= p == evidence  # flat where it was clipped
        return slope * self._shares / len(slope)

    def terms(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        """Each sample's part of each score."""
        losses = self.losses(self.evidence(predictions))
        name = "mae" if self.head.task == "regression" else "accuracy"
        return {self.loss_name: losses, name: self._by_sample(self._second, predictions)}

    @cached_property
    def classes(self) -> np.ndarray:
        """The true class of each element."""
        if self.head.task != "multiclass":
            return self.y > 0.5
        return self.y if self.y.dtype.kind == "i" else self.y.argmax(self.head.axis, keepdims=True)

    @cached_property
    def _shares(self) -> np.ndarray:
        return self.weights * (len(self.weights) / (self.weights.sum() or 1))

    @cached_property
    def _is_yes_or_no(self) -> bool:
        return bool((self.y == self.classes).all())

    def _loss(self, evidence: np.ndarray, rows: slice, dtype: str = "f8") -> np.ndarray:
        y = self.y[rows]
        if self.head.task == "regression":
            return np.square(evidence - y)
        p = np.clip(evidence, EPSILON, 1 - EPSILON, dtype=dtype)
        if y.dtype.kind == "i":
            return np.negative(np.log(p, out=p), out=p)
        if self.head.task == "multiclass":
            return -y * np.log(p)
        if self._is_yes_or_no:  # one logarithm will do
            p -= 1 - y
            return np.negative(np.log(np.abs(p, out=p), out=p), out=p)
        return -y * np.log(p) - (1 - y) * np.log1p(-p)

    def _second(self, predictions: np.ndarray, rows: slice) -> np.ndarray:
        if self.head.task == "regression":
            return np.abs(predictions - self.y[rows])
        if self.head.task == "multiclass":
            return predictions.argmax(self.head.axis, keepdims=True) == self.classes[rows]
        return (predictions > 0.5) == self.classes[rows]

    def _by_sample(
        self, score: Callable[[np.ndarray, slice], np.ndarray], values: np.ndarray
    ) -> np.ndarray:
        found = np.empty(len(values))
        for rows in in_rows(values):
            parts = score(values[rows], rows) * self._shares[rows]
            parts.reshape(len(parts), -1).sum(1, out=found[rows])
        return found


Targets = Mapping[int, Target]
"""The outputs that have labels, by position."""


def sample_terms(
    targets: Targets, predictions: Predictions | Mapping[int, np.ndarray]
) -> dict[str, np.ndarray]:
    """Each sample's part of each score of a whole model.

    Over several outputs, losses add up by their loss weights and accuracies are averaged.
    """
    parts = [(target.head, target.terms(predictions[i])) for i, target in targets.items()]
    if len(parts) == 1:
        return parts[0][1]
    terms = {}
    for name in ("log_loss", "accuracy", "mse", "mae"):
        if having := [(head.weight, part[name]) for head, part in parts if name in part]:
            shares = [1 / len(having) if name == "accuracy" else w for w, _ in having]
            terms[name] = np.dot(shares, [values for _, values in having])
    if {"log_loss", "mse"} <= terms.keys():
        terms = {"loss": terms["log_loss"] + terms["mse"]} | terms
    return terms | {
        f"{head.name}_{n}": values for head, part in parts for n, values in part.items()
    }


def by_output(
    what: str, given: Any, names: Sequence[str], shared: bool = False
) -> list[np.ndarray | None]:
    """Line labels or sample weights up with a model's outputs."""
    if given is None or (shared and isinstance(given, np.ndarray)):
        return [given] * len(names)
    if isinstance(given, dict) and given.keys() <= set(names):
        return [given.get(name) for name in names]
    if isinstance(given, dict) and len(given) == len(names) == 1:
        return list(given.values())
    if isinstance(given, list) and len(given) == len(names):
        return given
    if isinstance(given, np.ndarray) and (len(names) == 1 or "logits" in names):
        return [given if len(names) == 1 or name == "logits" else None for name in names]
    count = len(given) if isinstance(given, list) else 1
    found = some(given) if isinstance(given, dict) else f"{count} array{'s' * (count > 1)}"
    raise CkptError(f"expected {what} for each of the outputs {some(names)}, and found {found}.")


def _classes(head: Head, shape: tuple[int, ...], y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    axis = head.axis % len(shape)
    count, positions = shape[axis], shape[:axis] + shape[axis + 1 :]
    if axis == 0 or count == 1:
        raise CkptError(f"output {head.name!r} has one value a sample: add --task binary.")
    if y.shape == shape:
        totals = y.sum(axis, keepdims=True)
        if y.min() < 0 or not np.all((totals == 0) | np.isclose(totals, 1, atol=0.01)):
            raise CkptError(
                f"expected one-hot labels for {head.name!r}, and found rows that sum to as much "
                f"as {totals.max():g}. If a sample can have several, add --task multilabel."
            )
        one_hot = np.isin(y, (0, 1)).all()
        return y.argmax(axis, keepdims=True) if one_hot else y.astype(np.float64), totals > 0
    if y.shape not in (positions, (*shape[:axis], 1, *shape[axis + 1 :])):
        raise CkptError(
            f"expected labels for {head.name!r} of shape {positions}, or {shape} if one-hot, "
            f"and found {y.shape}."
        )
    y = np.expand_dims(y.reshape(positions), axis).astype(np.float64)
    if head.shifted:
        y = np.concatenate([y[:, 1:], np.full_like(y[:, :1], head.ignored)], 1)
    scored = y != head.ignored
    if not np.isin(y[scored], np.arange(count)).all():
        raise CkptError(
            f"expected labels for {head.name!r} to be whole numbers from 0 to {count - 1}, "
            f"and found values from {y[scored].min():g} to {y[scored].max():g}."
        )
    return np.where(scored, y, 0).astype(np.intp), scored


def _values(head: Head, shape: tuple[int, ...], y: np.ndarray) -> np.ndarray:
    if [n for n in y.shape if n != 1] != [n for n in shape if n != 1]:
        raise CkptError(f"expected labels for {head.name!r} of shape {shape}, and found {y.shape}.")
    y = y.reshape(shape).astype(np.float64)
    if head.task != "regression" and (y.min() < 0 or y.max() > 1):
        raise CkptError(
            f"expected labels for {head.name!r} from 0 to 1, "
            f"and found values from {y.min():g} to {y.max():g}."
        )
    return y


def _weights(scored: np.ndarray, given: np.ndarray | None) -> np.ndarray:
    weights = scored.astype(np.float64, order="C")  # or the reshape below would be a copy
    if given is not None:
        sizes = [[n for n in array.shape[1:] if n != 1] for array in (given, scored)]
        if given.dtype.kind not in "biuf" or sizes[0] != sizes[1][: len(sizes[0])]:
            raise CkptError(
                f"expected sample weights of shape {scored.shape[:1]} or one for each position "
                f"in {scored.shape}, and found {given.dtype.name} of shape {given.shape}."
            )
        weights.reshape(given.size, -1)[:] *= given.reshape(-1, 1)
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise CkptError(
            "expected sample weights from 0 up, and some sample that counts; "
            f"found weights from {weights.min():g} to {weights.max():g}."
        )
    return weights
