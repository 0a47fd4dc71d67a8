"""Means of growing sets of checkpoints, reading only the members that each one adds."""

from collections.abc import Sequence

import numpy as np

from ckptstore.checkpoint import Checkpoint
from ckptstore.dtypes import is_inexact
from ckptstore.engine.rounding import round_into
from ckptstore.tensors import Buffered, Overlay, Tensors


class RunningMean:
    """Keeps the float64 sum of the last set that it was asked for, without its final member.

    That serves both a sweep over k and a search that tries one more member and may drop it again.
    """

    def __init__(self) -> None:
        self._summed: set[Checkpoint] = set()
        self._sums: dict[str, np.ndarray] = {}

    def of(self, members: Sequence[Checkpoint]) -> Tensors | None:
        """The engine's mean of members that it has found to match; None leaves it to the engine."""
        views = {member: member.weights for member in members}
        latest = views[max(members, key=lambda member: member.order)]
        specs = {
            name: spec
            for name, spec in latest.specs.items()
            if is_inexact(spec.dtype) and len({view.digest(name) for view in views.values()}) > 1
        }
        # Only narrow floats add up in float64 with room to spare, so that order does not matter.
        if len(views) < len(members) or any(spec.dtype.itemsize > 4 for spec in specs.values()):
            return None
        *kept, final = members
        summed, self._summed = self._summed, set()  # a read that fails leaves no half-made sum
        if not summed or not summed <= set(kept) or self._sums.keys() != specs.keys():
            summed = set()
            self._sums = {name: np.full(spec.size, -0.0) for name, spec in specs.items()}
        with np.errstate(invalid="ignore"):
            for member in kept:
                if member not in summed:
                    for (name, start, stop), values in views[member].pieces(specs):
                        self._sums[name][start:stop] += values.astype(np.float64)
            self._summed = set(kept)
            mean = Buffered(specs)
            for (name, start, stop), values in views[final].pieces(specs):
                total = self._sums[name][start:stop] + values.astype(np.float64)
                if not np.isfinite(total).all():
                    return None
                round_into(total / len(members), mean[name].reshape(-1)[start:stop])
        return Overlay(latest, mean)
