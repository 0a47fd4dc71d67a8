"""The recordings that callbacks hold open, and what becomes of each as its fit ends."""

import atexit
import os
import time
import weakref
from dataclasses import dataclass
from typing import Any, Protocol

from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import CkptError
from ckptstore.launch.glimpse import glimpse_of_model
from ckptstore.launch.ledger import Entry, Ledger
from ckptstore.recording import Recording
from ckptstore.store import Store

_MANY_CYCLES = 10
_Position = tuple[str, int | None, int | None]
"""A run's id, an epoch and a step."""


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
    paused_at: str | None = None
    """Between two fits, a glimpse of the weights."""

    def __post_init__(self) -> None:
        self._key = f"{time.time_ns()}-{os.getpid()}"
        self._began = self._position
        self._loops = self.start is not None and self.start.cycle >= _MANY_CYCLES

    def end_fit(self, model: Any) -> None:
        """Opening a run reads all its records, so a loop of fits keeps its run open."""
        if self._position != self._began:
            _forks.add(self._began)
        self.recording.drain()
        if self._loops and not self.recording.lost:
            self.paused_at = glimpse_of_model(model)
        if self.paused_at:
            self.report(closed=True)
        else:
            self.close()

    def takes_up(self, model: Any, resuming: bool, epoch: int | None) -> bool:
        """Begin another fit, if it goes on from where the last one ended."""
        run = self.recording
        if not self.paused_at or (resuming and epoch != run.last_epoch):
            return False
        if glimpse_of_model(model) != self.paused_at:
            return False
        self.start = self.paused_at = run.validated_on = run.validation = None
        self._began = self._position
        run.new_cycle()
        self.report()
        return True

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
_forks: set[_Position] = set()


def was_left_by_a_fit(start: Checkpoint) -> bool:
    """Whether a finished fit went on from here. Another fit from here must not supersede it."""
    return (start.run_id, start.epoch, start.step) in _forks


@atexit.register
def _close_all() -> None:
    for spell in list(open_spells):
        spell.close()
