"""Data with labels, which are checked against the first outputs that they meet."""

from functools import cached_property
from typing import Any

import numpy as np

from ckptstore.data import open_data
from ckptstore.errors import CkptError
from ckptstore.evaluation.predict import Outputs
from ckptstore.evaluation.scores import Target, Targets, by_output
from ckptstore.evaluation.tasks import Head, Predicted, find_heads
from ckptstore.runtime import Runtime
from ckptstore.tensors import Arrays


class Labelled:
    """Validation or test data. Labels and predictions alike are in `data.order`."""

    targets: Targets
    """Set, like the next three, by the first `interpret`."""
    first: Predicted | None = None
    penalised = masked = False

    def __init__(self, source: Any) -> None:
        self.data = open_data(source)
        truth = self.data.targets()
        if truth.y is None:
            raise CkptError(
                "expected inputs and labels, and found inputs only. "
                "Give a tuple (x, y), or an .npz that holds x and y."
            )
        self.truth = truth.rows(self.data.order)
        self._known: dict[str, tuple[Head, ...]] = {}

    @cached_property
    def label_digest(self) -> str:
        return Arrays(self.truth._replace(sample_weight=None).flat(), {}).fingerprint()

    def interpret(self, outputs: Outputs, runtime: Runtime, architecture: str) -> Predicted:
        """A model's own outputs as probabilities or values, refused if the labels do not fit."""
        names = list(outputs.arrays)
        if self.first is not None and len(self.first.heads) == len(names):
            names = [head.name for head in self.first.heads]  # Keras numbers a second model's
        labels = by_output("labels", self.truth.y, names)
        # An early checkpoint's logits may all lie between 0 and 1, and pass for probabilities.
        known = self._known.get(architecture, ())
        heads = find_heads(outputs.blueprint, runtime, outputs.arrays, labels, known)
        if not known and all(np.isfinite(raw).all() for raw in outputs.arrays.values()):
            self._known[architecture] = heads
        predicted = Predicted.of(heads, outputs.arrays)
        for array in predicted.arrays:
            array.flags.writeable = False  # strategies share them
        if self.first is None:
            weights = by_output("sample weights", self.truth.sample_weight, names, shared=True)
            self.targets = {
                i: Target.checked(
                    heads[i], predicted.arrays[i].shape, np.asarray(y), weights[i]
                ).without_padding(outputs.masks.get(str(i)))
                for i, y in enumerate(labels)
                if y is not None
            }
            self.first, self.penalised = predicted, bool(outputs.blueprint.facts.get("penalised"))
            self.masked = bool(outputs.masks)
        predicted.require_form(self.first.form)
        return predicted
