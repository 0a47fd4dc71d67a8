"""Means of growing sets of checkpoints, reading only the members that each one adds."""

from collections.abc import Sequence

import numpy as np

from ckptstore.checkpoint import Checkpoint
from ckptstore.engine.combined import Averaged
from ckptstore.engine.rounding import round_into
from ckptstore.tensors import Buffered, Overlay, Tensors


class RunningMean:
    """Keeps the float64 sum of the last set that it was asked for, without its final member.

    That serves both a sweep over k and a search that tries one more member and may drop it again.
    """

    def __init__(self) -> None:
        self._summed: set[Checkpoint] = set()
        self._sums: dict[str, np.ndarray] = {}

    def of(self, members: Sequence[Checkpoint], average: Averaged) -> Tensors:
        """The values of `average`, the plain mean of `members`, which keeps the odd cases."""
        views = {c: member.weights for c, member in zip(members, average.members, strict=True)}
        specs = {name: spec for name, spec in average.specs.items() if name in average.varying}
        # Only narrow floats add up in float64 with room to spare, so that order does not matter.
        if len(views) < len(members) or any(spec.dtype.itemsize > 4 for spec in specs.values()):
            return average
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
                    return average
                round_into(mean[name].reshape(-1)[start:stop], total / len(members))
        return Overlay(average, mean)
