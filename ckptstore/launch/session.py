"""Which run each model belongs to, for one `ckpt record`, `autorecord` or hand-made callback."""

import itertools
import os
import re
import sys
import threading
import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import CkptError, StorageError
from ckptstore.launch.glimpse import glimpse, glimpse_of_model, is_initialised_anew
from ckptstore.launch.ledger import Ledger
from ckptstore.launch.spells import Departure, Spell, open_spells, was_left_by_a_fit
from ckptstore.notices import notice
from ckptstore.recording import Recording
from ckptstore.retention import parse_rules
from ckptstore.runs import require_name
from ckptstore.store import Store


@dataclass(frozen=True, eq=False)
class _Run:
    """A model's run. It outlives sessions, so that a new callback can continue it."""

    model: weakref.ref[Any]
    name: str
    exact_name: str | None
    """None until a recording has been opened."""
    origin: str | None
    """A glimpse of the weights that the run started from."""


_runs: dict[tuple[int, str, str | None], _Run] = {}
_lock = threading.RLock()


class Session:
    """A framework's callback calls `recording_for` as training starts, and `finish` as it ends.

    Call both on rank 0 only. The runs that one session makes are siblings with distinct names.
    """

    spells_started = 0
    """By every session of this process."""

    def __init__(
        self,
        store: Store,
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
        if run is not None:
            require_name(run)
        if keep is not None:
            parse_rules(keep)
        if family is None:
            store.check_writable()
        self.store, self.run, self.every, self.keep = store, run, every, keep
        self.save_validation = save_validation
        self.family = family or uuid.uuid4().hex
        self.names: list[str] = []
        """The runs that this session has recorded into."""
        self._shared_names = Ledger.inherited() if family else None
        self._command = command
        self.errors: list[CkptError] = []

    def recording_for(self, model: Any, *, resuming: bool, epoch: int | None = None) -> Recording:
        """The recording for a model that is about to train.

        A model seen before gets a new cycle of its run, unless it has been reset. One that is
        `resuming` from the weights of a checkpoint continues that checkpoint's run. Any other gets
        a new run. `epoch` is how many epochs the framework counts as done.
        """
        resumed = Departure(glimpse_of_model(model), epoch) if resuming else None
        with _lock:
            for spell in list(open_spells):
                is_ours = spell.session is self and spell.model() is model
                if is_ours and spell.takes_up(model, resumed):
                    return spell.recording
                if spell.model() is None or (spell.model() is model and self._rivals(spell)):
                    spell.close()
            where = (id(model), self.store.location, self.run)
            gone = weakref.ref(model, lambda _: _runs.pop(where, None))
            known, origin = _runs.get(where), None if resuming else glimpse_of_model(model)
            history = self._history(known.exact_name) if known and known.exact_name else ()
            if known and origin and history and self._starts_over(model, origin, known, history):
                known = None
            origin = known.origin if known else origin
            if known and known.exact_name:
                start = self._going_on(model, history, resuming, epoch)
            else:
                start = self._resumed(model, epoch) if resuming else None
            if start and self._is_a_fork(start, resumed):
                notice("a finished fit went on from these weights already, so this is a new run.")
                start = known = None
            recording = self._continue(start) if start else None
            if recording is None:
                # If this fails, the next try takes the same name.
                run = _runs[where] = known or _Run(gone, self._free_name(), None, origin)
                start, recording = None, self._record(run.name)
            elif recording.superseded:
                notice(f"resuming from {start}, superseding the {recording.superseded} after it.")
            elif not known:
                notice(f"resuming from {start}.")
            if start and known:
                recording.new_cycle()
            _runs[where] = _Run(gone, recording.name, recording.exact_name, origin)
            self._claim(recording.name)
            open_spells.append(Spell(self, weakref.ref(model), recording, start, origin, resumed))
            open_spells[-1].report()
            Session.spells_started += 1
            return recording

    def start_of(self, recording: Recording) -> Checkpoint | None:
        """The checkpoint that an open recording continues from."""
        return next(spell.start for spell in list(open_spells) if spell.recording is recording)

    def is_due(self, before: int, step: int) -> bool:
        """Whether `every` asks for a checkpoint, now that the steps have moved on, or jumped."""
        return self.every is not None and step // self.every > before // self.every

    def report_fault(self, message: str) -> None:
        """Have `ckpt record` say this as it ends, and fail."""
        if ledger := Ledger.inherited():
            ledger.add_fault(message)

    def lose(self, what: str, error: Exception) -> None:
        """Own up to a checkpoint that never reached a recording: now, and again at the end."""
        message = (
            f"{what} was not recorded: {error if isinstance(error, CkptError) else repr(error)}"
        )
        notice(f"{message} Training goes on; the next checkpoint will be tried.")
        if not self.errors:
            self.report_fault(message)
        self.errors.append(StorageError(message))

    def finish(self, model: Any, *, failing: bool = False) -> None:
        """Wait for a model's checkpoints as its fit ends. It never raises."""
        with _lock:
            for spell in list(open_spells):
                if spell.session is self and spell.model() is model:
                    if failing:
                        spell.close()
                    else:
                        spell.end_fit(model)

    def close(self) -> None:
        """Finish every model, then raise if a checkpoint was lost. The session stays usable."""
        with _lock:
            for spell in list(open_spells):
                if spell.session is self:
                    spell.close()
            errors, self.errors = self.errors, []
        if errors:
            raise errors[0]

    def _rivals(self, spell: Spell) -> bool:
        return (spell.session.store.location, spell.session.run) == (self.store.location, self.run)

    def _starts_over(
        self, model: Any, glimpsed: str, run: _Run, history: Sequence[Checkpoint]
    ) -> bool:
        """Whether a model that has trained is back at its first weights, or has fresh ones."""
        with suppress(CkptError):
            is_back = glimpsed == run.origin
            if is_back and glimpse(history[-1].weights) != run.origin:
                return True
            is_new = is_back or is_initialised_anew(model, history[-1].weights)
            return is_new and self.store.locate(model, run.exact_name) is None
        return False

    def _is_a_fork(self, start: Checkpoint, resumed: Departure | None) -> bool:
        """Whether the run holds a finished fit from these weights, which a second must not join."""
        is_repeat = resumed is not None and was_left_by_a_fit(start.run_id, *resumed)
        with suppress(CkptError):
            if resumed and is_repeat and resumed.glimpse != glimpse(start.weights):
                return True
        if not (is_repeat or was_left_by_a_fit(start.run_id, start.epoch, start.step)):
            return False
        return any(checkpoint.order > start.order for checkpoint in self._history(start.exact_run))

    def _going_on(
        self, model: Any, history: Sequence[Checkpoint], resuming: bool, epoch: int | None
    ) -> Checkpoint | None:
        """Where the run of a model that was seen before goes on from."""
        match = self.store.locate(model, history[-1].exact_run) if resuming and history else None
        # Weights and epoch must agree to go back: restoring the best weights is no resume.
        if match and epoch in (None, match.epoch):
            return match
        return history[-1] if history else None

    def _resumed(self, model: Any, epoch: int | None) -> Checkpoint | None:
        """Where a new model takes up an earlier run, if it does."""
        for spell in open_spells:
            spell.recording.drain()
        match = self.store.locate(model)
        if match is None or not self._may_continue(match.run):
            notice("training resumes from weights that no checkpoint has, so this is a new run.")
            return None
        # A script may load its best weights and yet count on from its last epoch.
        done = [c for c in self._history(match.exact_run) if (c.epoch or 0) <= (epoch or 0)]
        return done[-1] if done and (done[-1].epoch or 0) > (match.epoch or 0) else match

    def _continue(self, start: Checkpoint) -> Recording | None:
        for spell in list(open_spells):
            if spell.recording.exact_name == start.exact_run:
                spell.close()
        try:
            return self._record(start.run, resume=start)
        except StorageError:
            raise
        except CkptError as error:
            notice(f"{error} Recording a new run instead.")
            return None

    def _history(self, run: str) -> Sequence[Checkpoint]:
        try:
            return self.store.history(run)
        except StorageError:
            raise
        except CkptError:  # the run has no checkpoint yet, or has been removed
            return ()

    def _may_continue(self, name: str) -> bool:
        """Whether a run is this session's or a sibling's, by `NAME`, `NAME-2` or `NAME@ID`."""
        if self.run is None:
            return True
        return re.fullmatch(rf"{re.escape(self.run)}(-\d+)?(@\w+)?", name) is not None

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
        stem = self.run or _script_name(self._command or ())
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in names if self._claim(name))

    def _claim(self, name: str) -> bool:
        if name in self.names or (self._shared_names and not self._shared_names.claim(name)):
            return False
        self.names.append(name)
        return True


def _script_name(command: Sequence[str]) -> str:
    """`train` for train.py or `-m train`; `run` in a notebook or under `-c`."""
    main = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    if main.suffix == ".py" and not {"site-packages", "dist-packages"} & set(main.parts):
        return main.parent.name if main.stem == "__main__" else main.stem
    # This is a library's worker, such as joblib's.
    return next((Path(word).stem for word in command if word.endswith(".py")), "run")


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.RLock()
    _runs.clear()
    open_spells.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents)
