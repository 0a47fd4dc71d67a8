"""Means of growing sets of checkpoints, reading only the members that each one adds."""

from collections.abc import Sequence

import numpy as np

from ckptstore.blocks import Block, Spec, length, plan
from ckptstore.checkpoint import Checkpoint
from ckptstore.engine.arithmetic import add, store_quotient
from ckptstore.engine.combined import Averaged
from ckptstore.parallel import REMOTE_THREADS, THREADS, for_each
from ckptstore.tensors import Buffered, Overlay, Tensors


class RunningMean:
    """Keeps the float64 sum of the last set that it was asked for, without its final member.

    That serves both a sweep over k and a search that tries one more member and may drop it again.
    """

    def __init__(self) -> None:
        self._summed: set[Checkpoint] = set()
        self._specs: dict[str, Spec] = {}
        self._sums: list[tuple[Block, np.ndarray]] = []

    def of(self, members: Sequence[Checkpoint], average: Averaged) -> Tensors:
        """The values of `average`, the plain mean of `members`, which keeps the odd cases."""
        views = {c: member.weights for c, member in zip(members, average.members, strict=True)}
        specs = {name: spec for name, spec in average.specs.items() if name in average.varying}
        # The order of adding differs, which hardly shows where float64 has many bits to spare.
        if len(views) < len(members) or any(spec.dtype.itemsize > 4 for spec in specs.values()):
            return average
        *kept, final = members
        summed, self._summed = self._summed, set()  # a read that fails leaves no half-made sum
        if not summed or not summed <= set(kept) or self._specs != specs:
            summed, self._specs = set(), specs
            self._sums = [(block, np.full(length(block), -0.0)) for block in plan(specs)]
        added = [views[member] for member in kept if member not in summed]
        mean, finite = Buffered(self._specs), []

        def fill(job: tuple[Block, np.ndarray]) -> None:
            block, sums = job
            with np.errstate(over="ignore", invalid="ignore"):
                for view in added:
                    add(sums, view.borrow(block))
                add(total := sums.copy(), views[final].borrow(block))
                finite.append(store_quotient(mean.stretch(block), total, len(members)))

        for_each(fill, self._sums, REMOTE_THREADS if average.remote else THREADS)
        self._summed = set(kept)
        return Overlay(average, mean) if all(finite) else average
