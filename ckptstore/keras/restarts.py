"""The learning-rate schedule of snapshot ensembles."""

import math
from numbers import Integral
from typing import Any

import keras

from ckptstore.errors import CkptError


class CosineRestarts(keras.callbacks.Callback):
    """Anneal the learning rate to zero and restart it, `cycles` times (Huang et al., 2017).

    For a `fit` of T steps in all, with L = ceil(T / cycles), step t (from 1) trains at

        learning_rate / 2 * (cos(pi * ((t - 1) mod L) / L) + 1)

    Steps count from epoch 0, so a resumed `fit` takes up the schedule where it left off.
    """

    def __init__(self, learning_rate: float, cycles: int = 5) -> None:
        super().__init__()
        if not isinstance(cycles, Integral) or cycles < 1:
            raise CkptError(f"cycles must be a whole number from 1 up, not {cycles!r}.")
        if not learning_rate > 0:
            raise CkptError(f"the learning rate must be above 0, not {learning_rate!r}.")
        self.learning_rate: float = learning_rate
        self.cycles: int = cycles

    def on_train_begin(self, logs: Any = None) -> None:
        require_settable_rate(self.model, "CosineRestarts")
        if not self.params.get("steps"):
            raise CkptError(
                "CosineRestarts needs to know how long an epoch is. Give fit steps_per_epoch."
            )
        self._length = math.ceil(self.params["epochs"] * self.params["steps"] / self.cycles)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._steps_before = epoch * self.params["steps"]
        self.on_train_batch_begin(0)  # for callbacks that read the rate before this one's turn

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        phase = (self._steps_before + batch) % self._length / self._length
        self.model.optimizer.learning_rate = (
            self.learning_rate / 2 * (math.cos(math.pi * phase) + 1)
        )


def require_settable_rate(model: keras.Model, user: str) -> None:
    optimizer = getattr(model, "optimizer", None)
    if not isinstance(getattr(optimizer, "learning_rate", None), keras.Variable):
        raise CkptError(
            f"{user} sets the learning rate, so compile the model with an optimizer whose "
            "learning rate is a number, not a schedule."
        )
