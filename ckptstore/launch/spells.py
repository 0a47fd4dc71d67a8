"""The recordings that callbacks hold open, and what becomes of each as its fit ends."""

import atexit
import os
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import CkptError
from ckptstore.launch.glimpse import fingerprint_of, glimpse_of_model, is_initialised_anew
from ckptstore.launch.ledger import Entry, Ledger
from ckptstore.recording import Recording
from ckptstore.store import Store
from ckptstore.tensors import hash_text

_MANY_CYCLES = 10
_Position = tuple[str, int | None, int | None]
"""A run's id, an epoch and a step."""


class Departure(NamedTuple):
    """What a fit resumes from. Unlike a position, it outlives the pruning of its checkpoint."""

    glimpse: str | None
    epoch: int | None


class _Owner(Protocol):
    store: Store
    run: str | None
    errors: list[CkptError]


@dataclass(eq=False)
class Spell:
    """An open recording: one call of `fit`, or a loop of them."""

    session: _Owner
    model: weakref.ref[Any]
    recording: Recording
    start: Checkpoint | None
    origin: str | None
    """A glimpse of the weights that the run started from."""
    resumed: Departure | None
    """Where the fit under way began, if that was past the first epoch."""
    paused_at: str | None = None
    """Between two fits, a glimpse of the weights."""

    def __post_init__(self) -> None:
        self._key = f"{time.time_ns()}-{os.getpid()}"
        self._began = self._position
        self._loops = self.start is not None and self.start.cycle >= _MANY_CYCLES

    def end_fit(self, model: Any) -> None:
        """Opening a run reads all its records, so a loop of fits keeps its run open."""
        if self._position != self._began:
            _mark(hash_text(*self._began))
            if self.resumed and self.resumed.glimpse:
                _mark(hash_text(self.recording.id, *self.resumed))
        self.recording.rest()
        if self._loops and not self.recording.lost:
            self.paused_at = glimpse_of_model(model)
        if self.paused_at:
            self.report(closed=True)
        else:
            self.close()

    def takes_up(self, model: Any, resumed: Departure | None) -> bool:
        """Begin another fit, if it plainly goes on from where the last one ended."""
        run = self.recording
        if not (self.paused_at and self._goes_on(model, resumed)):
            return False
        self.start = self.paused_at = run.validated_on = run.validation = None
        self._began, self.resumed = self._position, resumed
        run.new_cycle()
        self.report()
        return True

    def _goes_on(self, model: Any, resumed: Departure | None) -> bool:
        if (last := self.recording.last_weights) is None:
            return False
        if resumed and was_left_by_a_fit(self.recording.id, *resumed):
            return False
        if resumed and resumed.epoch is None:
            return fingerprint_of(model) == last.fingerprint()
        if resumed:
            return resumed.epoch == self.recording.last_epoch
        with suppress(CkptError):
            if (glimpsed := glimpse_of_model(model)) not in (None, self.origin):
                return glimpsed == self.paused_at or not is_initialised_anew(model, last)
        return False

    @property
    def _position(self) -> _Position:
        return self.recording.id, self.recording.last_epoch, self.recording.last_step

    def report(self, closed: bool = False, error: str | None = None) -> None:
        if ledger := Ledger.inherited():
            entry = Entry(self.recording.name, self.recording.exact_name, closed, error)
            ledger.write(self._key, entry)

    def close(self) -> None:
        open_spells.remove(self)
        try:
            self.recording.close()
        except CkptError as error:
            self.session.errors.append(error)
            self.report(closed=True, error=str(error))
        else:
            self.report(closed=True)


# These belong to the process: after an exception, a hand-made callback is told nothing, and it
# may be another session that takes up its run.
open_spells: list[Spell] = []
_left: set[str] = set()


def was_left_by_a_fit(run_id: str, *place: object) -> bool:
    """Whether a finished fit of this run went on from this epoch and step, or this `Departure`."""
    key, ledger = hash_text(run_id, *place), Ledger.inherited()
    return key in _left or bool(ledger and ledger.is_marked(key))


def _mark(key: str) -> None:
    _left.add(key)
    if ledger := Ledger.inherited():
        ledger.mark(key)


@atexit.register
def _close_all() -> None:
    for spell in list(open_spells):
        spell.close()
