"""Whether the data and the rebuilt model are the ones that the runs were validated with."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckptstore.checkpoint import Checkpoint
from ckptstore.evaluation.scores import EPSILON, Target
from ckptstore.history import History
from ckptstore.metrics import DEFAULT_METRICS
from ckptstore.scoring.scorer import Scorer

_SCORE_OF_LOSS = {
    "sparse_categorical_crossentropy": "log_loss",
    "categorical_crossentropy": "log_loss",
    "binary_crossentropy": "log_loss",
    "mean_squared_error": "mse",
    "mean_absolute_error": "mae",
}
_CLOSE = 0.02  # half precision, other batch sizes and means of uneven batches stay within this
_EXACT = 2e-4
_LEAKED = 0.9
_FAR = 0.5  # dropout that stays on, or a state that is carried over, moves a loss by less


class Reproduction(NamedTuple):
    checkpoint: Checkpoint
    metric: str
    recorded: float
    found: float
    sure: bool
    """Whether the recorded loss is known to be the one that was computed here."""

    def within(self, tolerance: float) -> bool:
        return math.isclose(self.recorded, self.found, rel_tol=tolerance, abs_tol=1e-5)

    @property
    def failed(self) -> bool:
        return not self.within(_CLOSE)

    def __str__(self) -> str:
        doubt = "" if self.sure else "the run used another loss, or "
        return (
            f"{self.checkpoint} does not reproduce its recorded {self.metric}: "
            f"{self.recorded:.4g} then, {self.found:.4g} now. Either {doubt}this is not the data "
            "it was validated on, or the preprocessing or the model differs."
        )


def reproduction(checkpoint: Checkpoint, scorer: Scorer) -> Reproduction | None:
    """The recorded validation metric beside the one found now, if the two can be compared."""
    (heads, arrays), data = scorer.predicted(checkpoint), scorer.open()
    if data.masked:  # Keras takes a mean of batches' means, which is not the mean over tokens
        return None
    targets = [(target, arrays[i]) for i, target in scorer.targets.items()]
    metric = next((name for name in DEFAULT_METRICS if name in checkpoint.metrics), "")
    losses = [target.head.loss for target, _ in targets]
    recorded, penalty = checkpoint.metrics.get(metric), scorer.cache.penalty(checkpoint)
    known = isinstance(recorded, float) and all(x is None or x in _SCORE_OF_LOSS for x in losses)
    if not known or data.penalised:
        weighted = data.truth.sample_weight is not None
        by_accuracy = None if weighted else _by_accuracy(checkpoint, targets)
        if by_accuracy or not (known and penalty):
            return by_accuracy
    assert recorded is not None
    found = penalty + sum(_as_recorded(*pair) for pair in targets)
    # A framework that works from logits does not clip a hopeless prediction's loss.
    if recorded > found and any(_clipped(*pair) for pair in targets):
        return None
    # The targets go by the first run that was scored, and this one may have had another loss.
    alike = all(
        heads[at] == replace(t.head, name=heads[at].name) for at, t in scorer.targets.items()
    )
    penalised = data.penalised or checkpoint.blueprint.facts.get("penalised")
    sure = alike and None not in losses and not penalised
    return Reproduction(checkpoint, metric, recorded, found, sure)


def owners(
    runs: Sequence[History], checks: Sequence[Reproduction | None], scorer: Scorer
) -> list[History]:
    """The runs that may be judged on this data. In k-fold, one's validation is others' training."""
    hashes = [run[-1].validated_on for run in runs]
    if len(runs) == 1 or (all(hashes) and len(set(hashes)) == 1):
        return list(runs)
    exact = [bool(check and _is_own(check, checks)) for check in checks]
    identities = scorer.open().data.identities() if any(hashes) else ()
    own = {next((found for found in identities if found in hashes), None)} - {None}
    own = own or {found for found, same in zip(hashes, exact, strict=True) if found and same}
    if not own and not any(exact):
        return list(runs)
    return [
        run
        for run, found, check in zip(runs, hashes, checks, strict=True)
        if (found in own if found and own else not (check and check.failed))
    ]


def _is_own(check: Reproduction, checks: Sequence[Reproduction | None]) -> bool:
    """A mean of uneven batches is only close, as a loss on new data may be by chance. But on a
    run's own fold, the others do better than it, and than on their own.
    """
    others = [other for other in checks if other and other is not check]
    leaked = [x.found < _LEAKED * min(x.recorded, check.found) for x in others]
    is_close = not check.failed and check.metric in DEFAULT_METRICS
    return check.within(_EXACT) or (is_close and bool(leaked) and all(leaked))


def of_other_labels(checks: Sequence[Reproduction | None]) -> list[Reproduction]:
    """Those far from their recorded loss, on inputs on which another run reproduces its own.

    Hashes are of inputs alone, and a script may fit a model to each of several targets.
    """
    found = [check for check in checks if check]
    own = {check.checkpoint.validated_on for check in found if check.within(_EXACT)} - {None}
    return [x for x in found if x.sure and not x.within(_FAR) and x.checkpoint.validated_on in own]


def _by_accuracy(
    checkpoint: Checkpoint, targets: Sequence[tuple[Target, np.ndarray]]
) -> Reproduction | None:
    recorded = checkpoint.metrics.get("val_accuracy")
    (target, predictions), *others = targets
    one_class_a_sample = predictions.ndim == 2 and target.head.task == "multiclass"
    if others or not one_class_a_sample or not isinstance(recorded, float):
        return None
    found = float(target.terms(predictions)["accuracy"].mean())
    return Reproduction(checkpoint, "val_accuracy", recorded, found, True)


def _as_recorded(target: Target, predictions: np.ndarray) -> float:
    score = target.terms(predictions)[_SCORE_OF_LOSS.get(target.head.loss or "", target.loss_name)]
    # Keras divides a weighted sum by the number of samples, not by the sum of their weights.
    scale = target.weights.mean() if target.head.loss else 1
    return float(target.head.weight * scale * score.mean())


def _clipped(target: Target, predictions: np.ndarray) -> bool:
    if target.head.task == "regression":
        return False
    truth = target.evidence(predictions)
    if target.y.dtype.kind != "i":
        truth = np.where(target.y > 0, truth, 1 if target.head.task == "multiclass" else 1 - truth)
    return bool(truth.min() < EPSILON)
