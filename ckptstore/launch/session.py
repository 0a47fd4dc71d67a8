"""Which run each model belongs to, for one `ckpt record`, `autorecord` or hand-made callback."""

import atexit
import itertools
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import CkptError
from ckptstore.launch.ledger import Entry, Ledger
from ckptstore.notices import notice
from ckptstore.recording import Recording
from ckptstore.retention import parse_rules

if TYPE_CHECKING:
    from ckptstore.store import Store


@dataclass
class _Run:
    """A model's run. It outlives sessions, so that a new callback can continue it."""

    model: weakref.ref[Any]
    name: str
    id: str


@dataclass
class _Spell:
    """An open recording: one call of `fit`."""

    model: weakref.ref[Any]
    recording: Recording
    key: str


_runs: dict[tuple[int, str, str | None], _Run] = {}


class Session:
    """A framework's callback calls `recording_for` as training starts, and `finish` as it ends.

    Call both on rank 0 only. The runs that one session makes are siblings with distinct names.
    """

    def __init__(
        self,
        store: "Store",
        run: str | None = None,
        every: int | None = None,
        keep: str | None = None,
        save_validation: bool = False,
        *,
        family: str | None = None,
        command: Sequence[str] | None = None,
    ) -> None:
        """Bad options and a bad store are refused here. `ckpt record` gives the `family`."""
        if every is not None and (not isinstance(every, Integral) or every < 1):
            raise CkptError(f"every must be a whole number of steps from 1 up, not {every!r}.")
        if run is not None and not (isinstance(run, str) and run):
            raise CkptError(f"a run's name must be text that is not empty, not {run!r}.")
        if keep is not None:
            parse_rules(keep)
        self._launched = family is not None
        if not self._launched:
            store.check_writable()
        self.store, self.run, self.every, self.keep = store, run, every, keep
        self.save_validation = save_validation
        self.family = family or uuid.uuid4().hex
        self.names: list[str] = []
        """The runs that this session has recorded into."""
        self._command = command
        self._ledger = Ledger.inherited()
        self._open: dict[int, _Spell] = {}
        self._errors: list[CkptError] = []
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def recording_for(self, model: Any, *, resuming: bool, epoch: int | None = None) -> Recording:
        """The recording for a model that is about to train.

        A model seen before gets a new cycle of its run. One that is `resuming` from the weights
        of a checkpoint continues that checkpoint's run. Any other gets a new run. `epoch` is how
        many epochs the framework counts as done.
        """
        with self._lock:
            self._leave_parents_recordings()
            for key, spell in list(self._open.items()):
                if spell.model() is None or spell.model() is model:
                    self._close(key)
            where = (id(model), self.store.location, self.run)
            known = _runs.get(where)
            recording = self._continue(model, known, resuming, epoch) or self._record(
                known.name if known else self._free_name()
            )
            gone = weakref.ref(model, lambda _: _runs.pop(where, None))
            _runs[where] = _Run(gone, recording.name, recording.id)
            spell = _Spell(weakref.ref(model), recording, f"{time.time_ns()}-{os.getpid()}")
            self._open[id(model)] = spell
            self._claim(recording.name)
            self._report(spell)
            atexit.unregister(self._close_all)
            atexit.register(self._close_all)
            return recording

    def finish(self, model: Any) -> None:
        """Wait for a model's checkpoints, and free its writer and buffers. It never raises."""
        with self._lock:
            self._leave_parents_recordings()
            if id(model) in self._open:
                self._close(id(model))

    def close(self) -> None:
        """Finish every model, then raise if a checkpoint was lost. The session stays usable."""
        self._close_all()
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]

    def _continue(
        self, model: Any, known: _Run | None, resuming: bool, epoch: int | None
    ) -> Recording | None:
        start = self._starting_point(model, known, resuming, epoch)
        if start is None:
            return None
        try:
            recording = self._record(start.run, resume=start)
        except CkptError as error:
            notice(f"{error} Recording a new run instead.")
            return None
        if known:
            recording.new_cycle()
        else:
            notice(f"resuming from {start}.")
        return recording

    def _starting_point(
        self, model: Any, known: _Run | None, resuming: bool, epoch: int | None
    ) -> Checkpoint | None:
        if known:
            history = self._history(known.id)
            match = self.store.locate(model, known.id) if resuming and history else None
            # Weights and epoch must agree to go back: restoring the best weights is no resume.
            if match and epoch in (None, match.epoch):
                return match
            return history[-1] if history else None
        if not resuming:
            return None
        match = self.store.locate(model)
        if match is None or not self._may_continue(match.run):
            notice("training resumes from weights that no checkpoint has, so this is a new run.")
            return None
        # A script may load its best weights and yet count on from its last epoch.
        done = [c for c in self._history(match.run_id) if (c.epoch or 0) <= (epoch or 0)]
        return done[-1] if done and (done[-1].epoch or 0) > (match.epoch or 0) else match

    def _history(self, run_id: str) -> Sequence[Checkpoint]:
        try:
            return self.store.history(run_id)
        except CkptError:  # the run has no checkpoint yet, or has been removed
            return ()

    def _may_continue(self, name: str) -> bool:
        stem, _, number = name.rpartition("-")
        return self.run in (None, name) or (stem == self.run and number.isdigit())

    def _record(self, name: str, resume: Checkpoint | bool = False) -> Recording:
        return self.store.record(
            name,
            resume=resume,
            family=self.family,
            command=self._command,
            keep=self.keep,
            strict=False,
        )

    def _free_name(self) -> str:
        stem = self.run or _script_name()
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in names if self._claim(name))

    def _claim(self, name: str) -> bool:
        if name in self.names:
            return False
        if self._launched and self._ledger and not self._ledger.claim(name):
            return False
        self.names.append(name)
        return True

    def _close(self, key: int) -> None:
        spell = self._open.pop(key)
        try:
            spell.recording.close()
        except CkptError as error:
            self._errors.append(error)
            self._report(spell, closed=True, error=str(error))
        else:
            self._report(spell, closed=True)

    def _close_all(self) -> None:
        with self._lock:
            self._leave_parents_recordings()
            for key in list(self._open):
                self._close(key)
            atexit.unregister(self._close_all)

    def _report(self, spell: _Spell, closed: bool = False, error: str | None = None) -> None:
        if self._ledger:
            entry = Entry(spell.recording.name, self.store.location, closed, error)
            self._ledger.write(spell.key, entry)

    def _leave_parents_recordings(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._open, self._errors = os.getpid(), {}, []


def _script_name() -> str:
    """`train` for train.py or `-m train`; `run` in a notebook or under `-c`."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    if not main or main.startswith("<") or "ipykernel" in sys.modules:
        return "run"
    path = Path(main)
    return path.parent.name if path.stem == "__main__" else path.stem


if hasattr(os, "register_at_fork"):
    # A forked child's copy of a model is another model.
    os.register_at_fork(after_in_child=_runs.clear)
