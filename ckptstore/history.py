"""Queries over checkpoints. None of them reads a weight."""

import math
from bisect import bisect
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any, overload

from ckptstore.blueprint import loss_in
from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import CkptError, DamageError, NotApplicableError, some
from ckptstore.metrics import DEFAULT_METRICS, Mode, direction_by_name
from ckptstore.notices import notice
from ckptstore.tables import html_table


class History(Sequence[Checkpoint]):
    """An immutable sequence of checkpoints, with the metric and direction that rank them.

    It is in training order, except that `best` returns the best first.
    """

    def __init__(
        self, checkpoints: Iterable[Checkpoint], metric: str | None = None, mode: Mode | None = None
    ) -> None:
        if mode not in (None, "min", "max"):
            raise CkptError(f"mode must be 'min' or 'max', not {mode!r}.")
        self._checkpoints = tuple(checkpoints)
        self._metric, self._mode = metric, mode
        self._whole = self  # a selection ranks as the history that it came from does
        self._losses: dict[str, str] = {}

    @classmethod
    def joined(cls, histories: Sequence[History]) -> History:
        """Several histories as one, ranked as the first is."""
        first, *others = histories
        if not others:
            return first
        return cls((c for history in histories for c in history), first._metric, first._mode)

    @cached_property
    def metric_names(self) -> list[str]:
        """Every metric that any checkpoint has."""
        return sorted({name for checkpoint in self for name in checkpoint.metrics})

    @property
    def metric(self) -> str:
        """The ranking metric: as given, or else the first of val_loss, valid_loss and eval_loss."""
        names = self._whole.metric_names
        for name in [self._metric] if self._metric else DEFAULT_METRICS:
            if name in names:
                return name
        has = f"It has: {some(names, 30)}." if names else "It has no metrics at all."
        if self._metric:
            raise CkptError(f"{self._subject} has no metric {self._metric!r}. {has}")
        raise NotApplicableError(
            f"{self._subject} has no validation loss to rank by. {has} "
            "Choose one with --metric, or use a strategy that needs none, such as swa."
        )

    @property
    def mode(self) -> Mode:
        """Whether the metric's lowest or highest value is best."""
        metric = self.metric
        recorded = (c.directions[metric] for c in self._whole if metric in c.directions)
        if mode := self._mode or next(recorded, None) or direction_by_name(metric):
            return mode
        raise CkptError(f"is a lower or a higher {metric!r} better? Add --mode min or --mode max.")

    @property
    def can_rank(self) -> bool:
        """Whether any checkpoint has a value of the metric."""
        try:
            return bool(self._scored())
        except NotApplicableError:
            return False

    @property
    def one_pool(self) -> bool:
        """Whether the runs share their validation data, so that their metrics are comparable."""
        latest = {c.run_id: c.validated_on for c in self if c.validated_on}
        return len(set(latest.values())) <= 1

    @property
    def one_loss(self) -> bool:
        """False if the metric is a loss, and the runs were last trained with different ones."""
        return len(self._by_loss([max(run, key=lambda c: c.order) for run in self.by_run()])) < 2

    def best(self, k: int = 1) -> History:
        """The k best, best first; the earlier wins a tie. NaN and missing values never rank."""
        scored = self._scored()
        if not scored:
            raise NotApplicableError(
                f"no checkpoint of {self._subject} has a finite number for {self.metric!r}. "
                "Choose another metric with --metric."
            )
        if len(latest := self._on_latest_validation()) < len(self):
            notice(
                f"the validation data or the loss of {self._subject} changed between fits, so only "
                "the checkpoints that were validated with the latest are ranked."
            )
            return latest.best(k)
        if not self.one_pool:
            raise NotApplicableError(
                f"{self._subject} were validated on different data, so their scores cannot be "
                "ranked together. Choose one with --run, or use rie, which selects within each."
            )
        if not self.one_loss:
            raise NotApplicableError(
                f"{self._subject} have different losses, so {self.metric} cannot rank them "
                "together. Choose another --metric, or use rie, which selects within each."
            )
        sign = 1 if self.mode == "min" else -1
        scored.sort(key=lambda pair: (sign * pair[0], pair[1].order))
        count = self._available(k, len(scored), f" with {self.metric}")
        return self._select(checkpoint for _, checkpoint in scored[:count])

    def last(self, k: int = 1) -> History:
        """The last k, in training order."""
        count = self._available(k, len(self), "")
        return self._select(sorted(self, key=lambda c: c.order)[len(self) - count :])

    def where(
        self,
        predicate: Callable[[Checkpoint], object] | None = None,
        *,
        epoch: int | Container[int] | None = None,
        step: int | Container[int] | None = None,
        cycle: int | Container[int] | None = None,
    ) -> History:
        """Those that pass every test: `where(epoch=range(10, 21))`, `where(lambda c: ...)`."""
        kept = filter(predicate, self)
        for field, wanted in {"epoch": epoch, "step": step, "cycle": cycle}.items():
            if wanted is not None:
                values = wanted if isinstance(wanted, Container) else [wanted]
                kept = filter(None, [c for c in kept if getattr(c, field) in values])
        return self._select(kept)

    def by_run(self) -> list[History]:
        """One history for each run."""
        return self._group(lambda checkpoint: checkpoint.run_id)

    def by_cycle(self) -> list[History]:
        """One history for each cycle of each run."""
        return self._group(lambda checkpoint: (checkpoint.run_id, checkpoint.cycle))

    def by_validation(self) -> list[History]:
        """Each run, split where a later fit took other validation data or, if the metric is a loss,
        another loss. The latest comes last.
        """
        return [part for run in self.by_run() for part in run._by_validation()]

    def rows(self) -> list[dict[str, Any]]:
        """One flat dict a checkpoint, for `pandas.DataFrame`."""
        rows = [checkpoint.row() for checkpoint in self]
        for row in rows:
            row.update({k: v for k, v in row.pop("metrics").items() if row.get(k) is None})
        return rows

    def _by_validation(self) -> list[History]:
        parts = [part for stage in self._by_data() for part in stage._by_loss(stage)]
        return sorted(parts, key=lambda part: max(c.order for c in part))

    def _by_data(self) -> list[History]:
        # Data that is sampled or augmented at random hashes anew each time that it is opened.
        # So a change counts only as a cycle starts, and not if every checkpoint brings one.
        hashed = sorted((c for c in self if c.validated_on), key=lambda c: c.order)
        if len({c.validated_on for c in hashed}) in (1, len(hashed)):
            return [self]
        changes = [
            b for a, b in pairwise(hashed) if a.validated_on != b.validated_on and a.cycle < b.cycle
        ]
        cycles, data = [c.cycle for c in changes], [c.validated_on for c in (hashed[0], *changes)]
        return self._group(lambda checkpoint: data[bisect(cycles, checkpoint.cycle)])

    def _by_loss(self, checkpoints: Sequence[Checkpoint]) -> list[History]:
        selection = self._select(checkpoints)
        blueprints = {c.contents.identity("blueprint") for c in checkpoints}
        if len(blueprints) < 2 or not self.can_rank or "loss" not in self.metric:
            return [selection]
        known = all(map(self._loss_of, checkpoints))  # an imported file may not tell
        return selection._group(self._loss_of) if known else [selection]

    def _loss_of(self, checkpoint: Checkpoint) -> str:
        known, key = self._whole._losses, checkpoint.contents.identity("blueprint")
        if key not in known:
            with suppress(DamageError):  # whatever needs the blueprint will report it
                if (stored := checkpoint.contents.part("blueprint")) is not None:
                    known[key] = loss_in(stored, self.metric)
        return known.setdefault(key, "")

    def _on_latest_validation(self) -> History:
        kept: list[Checkpoint] = []
        for run in self.by_run():
            kept += next((part for part in run._by_validation()[::-1] if part.can_rank), run)
        return self._select(kept)

    def _scored(self) -> list[tuple[float, Checkpoint]]:
        metric = self.metric
        pairs = ((checkpoint.metrics.get(metric), checkpoint) for checkpoint in self)
        return [(v, c) for v, c in pairs if isinstance(v, float) and math.isfinite(v)]

    def _available(self, k: int, count: int, which: str) -> int:
        if not isinstance(k, Integral) or k < 1:
            raise CkptError(f"k must be a whole number from 1 up, not {k!r}.")
        if 0 < count < k:
            notice(f"asked for {k} checkpoints{which} and found {count}; using those.")
        return min(k, count)

    def _select(self, checkpoints: Iterable[Checkpoint]) -> History:
        selection = History(checkpoints, self._metric, self._mode)
        selection._whole = self._whole
        return selection

    def _group(self, key: Callable[[Checkpoint], Hashable]) -> list[History]:
        groups: dict[Hashable, list[Checkpoint]] = {}
        for checkpoint in self:
            groups.setdefault(key(checkpoint), []).append(checkpoint)
        return [self._select(group) for group in groups.values()]

    @property
    def _subject(self) -> str:
        runs = list(dict.fromkeys(repr(checkpoint.run) for checkpoint in self or self._whole))
        return f"run{'s' * (len(runs) > 1)} {some(runs, 5)}" if runs else "this history"

    @overload
    def __getitem__(self, index: int) -> Checkpoint: ...
    @overload
    def __getitem__(self, index: slice) -> History: ...
    def __getitem__(self, index: int | slice) -> Checkpoint | History:
        if isinstance(index, slice):
            return self._select(self._checkpoints[index])
        return self._checkpoints[index]

    def __iter__(self) -> Iterator[Checkpoint]:
        return iter(self._checkpoints)

    def __len__(self) -> int:
        return len(self._checkpoints)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._checkpoints == tuple(other)

    def __hash__(self) -> int:
        return hash(self._checkpoints)

    def __repr__(self) -> str:
        return f"<History of {len(self)}: {some(self, 8)}>"

    def _repr_html_(self) -> str:
        return html_table([{k: v for k, v in row.items() if k != "time"} for row in self.rows()])
