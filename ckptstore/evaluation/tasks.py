"""What each output of a model means, and how it becomes probabilities."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError, NotApplicableError, some
from ckptstore.notices import notice
from ckptstore.runtime import Runtime

TASKS = ("multiclass", "binary", "multilabel", "regression")
OUTPUTS = ("probabilities", "logits", "log-probabilities")

_UNDESCRIBED = ("torch", "lightning")
_VALUES_AT_ONCE = 1 << 16
_ROUNDING = 0.02  # how far a bfloat16 softmax strays from a sum of 1
_TASK_BY_WORD = {
    "categorical_crossentropy": "multiclass",
    "categorical_focal": "multiclass",
    "kl_divergence": "multiclass",
    "binary_crossentropy": "binary",
    "binary_focal": "binary",
} | dict.fromkeys(("mean_squared", "mean_absolute", "huber", "log_cosh", "poisson"), "regression")


@dataclass(frozen=True)
class Head:
    """One output of a model. Binary and multi-label outputs are alike: a yes or no an element."""

    name: str
    task: str
    outputs: str | None = None
    """One of `OUTPUTS`, or None for regression."""
    axis: int = -1
    """Where a multiclass output has its classes."""
    weight: float = 1.0
    loss: str | None = None
    ignored: int = -100
    """The label of a position that is not scored."""
    shifted: bool = False
    """Whether each position predicts the next label, as in a causal language model."""

    def predictions(self, raw: np.ndarray) -> np.ndarray:
        """Probabilities, or for regression the values as they are."""
        if self.task == "regression":
            return raw.astype(np.float64)
        if self.outputs == "probabilities" and not _within_unit(raw):
            raise CkptError(
                f"expected output {self.name!r} to be probabilities, and found values from "
                f"{raw.min():.3g} to {raw.max():.3g}. Add --outputs logits."
            )
        probabilities = np.empty(raw.shape, np.float32)
        for rows in in_rows(raw) if raw.ndim > 1 else [slice(None)]:
            probabilities[rows] = self._probabilities(raw[rows])
        return probabilities

    def _probabilities(self, raw: np.ndarray) -> np.ndarray:
        values = raw.astype(np.result_type(raw.dtype, np.float32), copy=False)
        if self.task == "multiclass":
            if self.outputs != "probabilities":
                values = np.exp(values - values.max(self.axis, keepdims=True))
            return np.divide(values, values.sum(self.axis, keepdims=True))
        if self.outputs == "probabilities":
            return values
        return np.exp(-np.logaddexp(0, -values) if self.outputs == "logits" else values)


def in_rows(array: np.ndarray) -> Iterator[slice]:
    """So few samples at a time that the temporaries of arithmetic stay in the processor's cache."""
    step = max(1, _VALUES_AT_ONCE // max(1, array[:1].size))
    return (slice(start, start + step) for start in range(0, len(array), step))


class Predicted(NamedTuple):
    """Probabilities or regression values, one array for each of a model's outputs."""

    heads: tuple[Head, ...]
    arrays: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, heads: tuple[Head, ...], outputs: Mapping[str, np.ndarray]) -> Predicted:
        """From a model's own outputs."""
        with np.errstate(all="ignore"):
            return cls(heads, tuple(map(Head.predictions, heads, outputs.values(), strict=True)))

    def require_form(self, form: str) -> None:
        if self.form != form:
            raise NotApplicableError(
                f"members must predict the same thing, but one gives {self.form} "
                f"and another {form}. Choose runs of one task with --run."
            )

    def plain(self) -> Any:
        """An array, or a dict of them if there are several outputs."""
        return unwrap({head.name: a for head, a in zip(self.heads, self.arrays, strict=True)})

    @property
    def form(self) -> str:
        return some(f"{h.task} {a.shape}" for h, a in zip(self.heads, self.arrays, strict=True))


def unwrap(arrays: Mapping[str, Any]) -> Any:
    return next(iter(arrays.values())) if len(arrays) == 1 else dict(arrays)


def find_heads(
    blueprint: Blueprint,
    runtime: Runtime,
    outputs: Mapping[str, np.ndarray | None],
    labels: Sequence[np.ndarray | None] = (),
    known: Sequence[Head] = (),
) -> tuple[Head, ...]:
    """Go by the user's options, the recorded loss, heads `known` from before, and then the data."""
    count = len(outputs)
    tasks = _for_each_output("task", runtime.task, TASKS, count)
    kinds = _for_each_output("outputs", runtime.outputs, OUTPUTS, count)
    recorded = blueprint.facts.get("outputs") or []
    heads = []
    for index, (name, raw) in enumerate(outputs.items()):
        facts = recorded[index] if len(recorded) == count else {}
        y = labels[index] if labels else None
        before = known[index] if len(known) == count else None
        by_loss = _task_of_loss(facts.get("loss"))
        axis = before.axis if before else _class_axis(blueprint, raw, y)
        task = tasks[index] or by_loss or (before and before.task) or _task_of_data(raw, y, axis)
        if task is None and (count == 1 or not (any(map(_loss_of, recorded)) or labels)):
            raise NotApplicableError(
                f"the recorded loss does not tell what output {name!r} predicts. "
                f"Add --task with one of {some(TASKS)}."
            )
        task = task or "regression"  # an extra output that was never trained is simply averaged
        is_sequence = raw is not None and raw.ndim == 3 and blueprint.framework in _UNDESCRIBED
        if task == "multiclass" and is_sequence and axis == -1 and y is None and not before:
            notice(f"taking the last axis of {name!r} for its classes. Labelled --data would tell.")
        kind = None
        if task != "regression":
            kind = kinds[index]
            if kind is None and by_loss not in (None, "regression"):
                kind = "logits" if facts.get("from_logits") else "probabilities"
            kind = kind or (before and before.outputs) or _kind_of_data(name, task, raw, y, axis)
        weight = 1.0 if facts.get("weight") is None else float(facts["weight"])
        ignored = Head.ignored if facts.get("ignore_class") is None else facts["ignore_class"]
        shifted = bool(facts.get("shifted"))
        heads.append(Head(name, task, kind, axis, weight, facts.get("loss"), ignored, shifted))
    return tuple(heads)


def _for_each_output(
    option: str, given: str | None, choices: Sequence[str], count: int
) -> Sequence[str | None]:
    if given is None:
        return [None] * count
    words = [word.strip().replace("_", "-") for word in given.split(",")]
    if len(words) not in (1, count) or not set(words) <= set(choices):
        several = f", or {count} of them with commas between" if count > 1 else ""
        raise CkptError(f"--{option} is one of {some(choices)}{several}; not {given!r}.")
    return words * (count // len(words))


def _loss_of(facts: Mapping[str, Any]) -> str | None:
    return facts.get("loss")


def _task_of_loss(loss: str | None) -> str | None:
    return next((task for word, task in _TASK_BY_WORD.items() if word in (loss or "")), None)


def _class_axis(blueprint: Blueprint, raw: np.ndarray | None, y: np.ndarray | None) -> int:
    """Keras puts classes last. Torch puts them first in images, and either way in sequences."""
    if blueprint.framework == "keras" or raw is None or raw.ndim < 3:
        return -1
    if y is not None:
        first, last = y.shape[1:] == raw.shape[2:], y.shape[1:] == raw.shape[1:-1]
        if first != last:
            return 1 if first else -1
    if raw.ndim == 3 and blueprint.framework == "transformers":
        return -1
    is_first = raw.ndim > 3 or (_is_distribution(raw, 1) and not _is_distribution(raw, -1))
    return 1 if is_first else -1


def _task_of_data(raw: np.ndarray | None, y: np.ndarray | None, axis: int) -> str | None:
    if raw is None:
        return None
    classes = raw.shape[axis] if raw.ndim > 1 else 1
    if classes > 1 and _is_distribution(raw, axis):
        return "multiclass"
    if y is None or y.dtype.kind not in "biuf":
        return None
    if classes > 1 and (y.shape != raw.shape or _sums_to_one(y, axis)):
        return "multiclass"
    if np.isin(y, (0, 1)).all():
        return "binary" if classes == 1 else "multilabel"
    return "regression"


def _kind_of_data(
    name: str, task: str, raw: np.ndarray | None, y: np.ndarray | None, axis: int
) -> str:
    # A softmax turns log-probabilities into probabilities, just as it does logits.
    if raw is not None and task == "multiclass":
        return "probabilities" if _sums_to_one(raw, axis) else "logits"
    if raw is not None and not _within_unit(raw):
        return "logits"
    if y is not None:  # a whole validation set of logits would not stay between 0 and 1
        return "probabilities"
    raise NotApplicableError(
        f"the recorded loss does not tell what output {name!r} holds. "
        f"Add --outputs with one of {some(OUTPUTS)}."
    )


def _is_distribution(raw: np.ndarray, axis: int) -> bool:
    """Of probabilities, or of their logarithms."""
    return _sums_to_one(raw, axis) or _sums_to_one(np.exp(np.minimum(raw, 1)), axis)


def _within_unit(values: np.ndarray) -> bool:
    return not (values.min() < 0 or values.max() > 1)


def _sums_to_one(values: np.ndarray, axis: int) -> bool:
    return _within_unit(values) and bool(np.allclose(values.sum(axis), 1, atol=_ROUNDING))
