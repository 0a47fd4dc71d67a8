"""Placing each new checkpoint in its run: epoch, cycle, and what a resume abandons."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from ckptstore.archive.records import Record, current
from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import CkptError

_RESTART = 1.01  # a learning rate that has fallen and then rises by this factor starts a cycle


class Place(NamedTuple):
    epoch: int | None
    step: int | None
    cycle: int
    supersedes: Sequence[Sequence[int]]


class Timeline:
    epoch: int | None
    step: int | None
    _cycle: int
    _rate: float | None
    _rate_has_fallen: bool

    def __init__(self, records: Sequence[Record], start: Checkpoint | None, ordered: bool) -> None:
        """Continue after `records`, or after `start`, which may be pruned or superseded by now."""
        self._ordered = ordered
        self._earlier = current(records)
        self._spans = sorted({(a, b) for record in records for a, b in record.supersedes})
        self._begun = self._cycle_is_due = False
        count = len(self._earlier)
        if start is None:
            self._go_back(count)
        else:
            self._go_back(sum((*r.position, r.sequence) <= start.order[1:] for r in self._earlier))
            self.epoch, self.step = start.epoch, start.step
        self.superseded = count - len(self._earlier)

    def new_cycle(self) -> None:
        self._cycle_is_due = True

    def place(self, epoch: Any, step: Any, rate: float | None, tagged: bool) -> Place:
        epoch, step = _whole("epoch", epoch), _whole("step", step)
        if tagged and epoch in (None, self.epoch) and step in (None, self.step):
            epoch, step = self.epoch, self.step
        if epoch is None and step is None:
            epoch = (self.epoch or 0) + (not tagged)
        position = (epoch or 0, step or 0)
        if self._ordered and not self._begun:
            kept = sum(_precedes(record, epoch, step, tagged) for record in self._earlier)
            if kept and position < self._earlier[kept - 1].position:
                raise CkptError(
                    "this run counts epochs and steps, so a resumed checkpoint must give both."
                )
            self._go_back(kept)
        elif self._ordered:
            last = (self.epoch or 0, self.step or 0)
            if position < last or (position == last and not tagged):
                raise CkptError(
                    f"{_words(epoch, step)} does not come after {_words(self.epoch, self.step)}. "
                    "Keep counting across stages of training, or start another run."
                )
        restarted = False
        if rate is not None and self._rate is not None:
            restarted = self._rate_has_fallen and rate > self._rate * _RESTART
            self._rate_has_fallen |= rate < self._rate
        if restarted or self._cycle_is_due or self._cycle == 0:
            self._cycle += 1
            self._rate_has_fallen = False
        self._rate = self._rate if rate is None else rate
        self.epoch, self.step = epoch, step
        self._begun, self._cycle_is_due = True, False
        return Place(epoch, step, self._cycle, list(self._spans))

    def supersede(self, sequence: int) -> None:
        """Abandon an earlier checkpoint, once the next is committed."""
        if self._spans and self._spans[-1][1] + 1 == sequence:
            self._spans[-1] = (self._spans[-1][0], sequence)
        else:
            self._spans.append((sequence, sequence))

    def _go_back(self, count: int) -> None:
        """Take up from the last of the first `count` earlier checkpoints."""
        if self._ordered:
            for sequence in sorted(record.sequence for record in self._earlier[count:]):
                self.supersede(sequence)
        self._earlier = self._earlier[:count]
        last = self._earlier[-1] if self._earlier else None
        self.epoch, self.step = (last.epoch, last.step) if last else (None, None)
        self._cycle = last.cycle if last else 0
        rates = [r.learning_rate for r in self._earlier if r.cycle == self._cycle]
        known = [rate for rate in rates if rate is not None]
        self._rate = known[-1] if known else None
        self._rate_has_fallen = bool(known) and known[-1] < max(known)


def _precedes(record: Record, epoch: int | None, step: int | None, tagged: bool) -> bool:
    """Compare by what both know: a resumed loop may give steps where the first gave none."""
    pairs = [(a, b) for a, b in ((record.epoch, epoch), (record.step, step)) if None not in (a, b)]
    if not pairs:
        raise CkptError(
            f"this run counts {'steps' if record.epoch is None else 'epochs'}, so a resumed "
            "checkpoint must give them too."
        )
    before, now = zip(*pairs, strict=True)
    return before < now or (tagged and before == now)


def _whole(name: str, value: Any) -> int | None:
    number = value.item() if hasattr(value, "item") else value
    if number is None:
        return None
    if not isinstance(number, Real) or not float(number).is_integer() or number < 0:
        raise CkptError(f"{name} must be a whole number that is not negative, not {value!r}.")
    return int(float(number))


def _words(epoch: int | None, step: int | None) -> str:
    named = (("epoch", epoch), ("step", step))
    return " ".join(f"{name} {value}" for name, value in named if value is not None)
