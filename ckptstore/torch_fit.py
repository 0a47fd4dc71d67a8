"""One call of Lightning's or Hugging Face's trainer, as both of their callbacks record it."""

import functools
import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch

import ckptstore
from ckptstore import data
from ckptstore.errors import CkptError
from ckptstore.launch.session import Session
from ckptstore.models.torch import capture
from ckptstore.notices import notice
from ckptstore.store import Store


class SessionHolder:
    """What the two callbacks share: their options, and who answers for a lost checkpoint."""

    def __init__(
        self,
        store: Store | str | os.PathLike[str] | None = None,
        run: str | None = None,
        *,
        every: int | None = None,
        keep: str | None = None,
        save_validation: bool = False,
    ) -> None:
        store = store if isinstance(store, Store) else ckptstore.open(store)
        self.session = Session(store, run, every, keep, save_validation)
        self._owns_session = True
        self._fit: Fit | None = None

    @classmethod
    def added_to(cls, session: Session) -> Self:
        """A callback for `install` to slip in. The session's owner reports what is lost."""
        holder = cls.__new__(cls)
        holder.session, holder._owns_session, holder._fit = session, False, None
        return holder

    def __getstate__(self) -> tuple[str, str | None, dict[str, Any]]:
        """A trainer that spawns its workers pickles its callbacks."""
        options = {
            name: getattr(self.session, name) for name in ("every", "keep", "save_validation")
        }
        return self.session.store.location, self.session.run, options

    def __setstate__(self, state: tuple[str, str | None, dict[str, Any]]) -> None:
        SessionHolder.__init__(self, state[0], state[1], **state[2])

    def leave(self, *, failing: bool = False) -> None:
        """Write what is left. If an error is on its way out already, raise no other."""
        fit, self._fit = self._fit, None
        if fit:
            fit.commit()
            self.session.finish(fit.model)
            if self._owns_session and not failing:
                self.session.close()


class _Staged(NamedTuple):
    epoch: int
    step: int
    validated: bool


class Fit:
    """Weights are staged where they are validated, and committed once their metrics are in."""

    def __init__(
        self,
        session: Session,
        model: Any,
        *,
        resuming: bool,
        epochs_done: int,
        steps_done: int,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """A model that cannot be recorded is refused here, before any time is spent on it."""
        self.model, self._session, self._files = model, session, files
        capture(model)
        self.recording = run = session.recording_for(model, resuming=resuming)
        self.metrics: dict[str, Any] = {}
        """Those of the next checkpoint."""
        # A new trainer counts from nothing again, while the run keeps counting.
        self._steps_before = max((run.last_step or 0) - steps_done, 0)
        self._epochs_before = (
            max((run.last_epoch or 0) - epochs_done, 0) if self._steps_before else 0
        )
        self._first_step = self._seen_step = self._committed_step = steps_done
        self._committed_validated = True
        self._staged: _Staged | None = None
        self._failed_step: int | None = None
        self._first_rate: float | None = None
        self._latest_rate: float | None = None
        self._restart_above: float | None = None
        self._described = False

    def begin_step(self, optimizer: Any) -> None:
        """A checkpoint carries the rate at the start of the steps that led to it."""
        self.commit()
        groups = getattr(optimizer, "param_groups", None)
        if not groups or groups[0].get("lr") is None:
            return
        self._latest_rate = groups[0]["lr"]  # perhaps a tensor, which is slow to read from a GPU
        if self._first_rate is None:
            self._first_rate = float(groups[0]["lr"])
            # One-epoch cycles all start at the same rate, so only this shows their restarts.
            if self._restart_above is not None and self._first_rate > self._restart_above:
                self.recording.new_cycle()

    def is_due(self, step: int) -> bool:
        """Whether `every` asks for this step. With several optimizers, the count jumps."""
        every, before, self._seen_step = self._session.every, self._seen_step, step
        return bool(
            every and (self._steps_before + step) // every > (self._steps_before + before) // every
        )

    def stage(self, epoch: int, step: int, *, validated: bool = False) -> None:
        """Take the weights, unless this step has its checkpoint. Validated ones take precedence."""
        if self._staged and self._staged.step != step:
            self.commit()
        if self._staged:
            wanted = validated and not self._staged.validated
        else:
            wanted = step > self._committed_step or (validated and not self._committed_validated)
        if not wanted or step == self._failed_step:
            return
        try:
            self.recording.stage(capture(self.model, self._files))
        except Exception as error:  # a module's `state_dict` may do anything
            self._staged, self._failed_step = None, step
            self._session.lose(f"step {step} of run {self.recording.name!r}", error)
        else:
            self._staged = _Staged(epoch, step, validated)

    @property
    def is_staged(self) -> bool:
        return self._staged is not None

    @property
    def is_validated(self) -> bool:
        return self._staged is not None and self._staged.validated

    def commit(self) -> None:
        if (staged := self._staged) is None:
            return
        run, self._staged = self.recording, None
        run.commit(
            epoch=max(self._epochs_before + staged.epoch, run.last_epoch or 0),
            step=self._steps_before + staged.step,
            metrics=self.metrics,
            learning_rate=self._first_rate,
            # While gradients accumulate, validation can come after a step's own checkpoint.
            tag="validated" if staged.step == self._committed_step else None,
        )
        self._committed_step, self._committed_validated = staged.step, staged.validated
        first, latest = self._first_rate, float(self._latest_rate or 0)
        self._restart_above = 2 * latest if first is not None and latest < first else None
        self.metrics, self._first_rate = {}, None

    def add_final(self) -> None:
        """Keep the weights that training ended with, if they are new, as a moving average is."""
        self.commit()
        if self._committed_step == self._first_step:
            return
        run = self.recording
        run.drain()
        try:
            if self._session.store.locate(self.model, run.exact_name) is None:
                run.add(self.model, epoch=run.last_epoch, step=run.last_step, tag="final")
        except CkptError as error:
            self._session.lose(f"the final model of run {run.name!r}", error)

    def describe_validation(self, loader: Any) -> None:
        """Note which data the metrics are of, and keep it if asked. Only the first call counts."""
        if self._described:
            return
        self._described = True
        self.recording.validated_on = data.identify(loader)
        if self._session.save_validation:
            try:
                self.recording.validation = data.open_data(_as_one_batch(loader)).tensors()
            except Exception as error:  # batches may hold anything
                notice(
                    f"the validation data was not saved, so give --data when it is needed: {error}"
                )


def replace_method(
    kind: type, name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Callable[[], None]:
    """Wrap a class's method until the returned function is called."""
    original = getattr(kind, name)
    current = [wrap(original)]

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return current[0](*args, **kwargs)

    def undo() -> None:
        current[0] = original
        if getattr(kind, name) is method:  # or another library has wrapped it since
            setattr(kind, name, original)

    setattr(kind, name, method)
    return undo


def _as_one_batch(loader: Any) -> Any:
    """Every sample, whichever this process validates, and padded to one length by the collator."""
    dataset = getattr(loader, "dataset", None)
    if dataset is None or isinstance(dataset, torch.utils.data.IterableDataset):
        raise CkptError(
            "only one DataLoader, over a data set that can be indexed, can be read twice."
        )
    # Some scripts split one data set with a SubsetRandomSampler, which DDP then wraps.
    sampler = getattr(loader, "sampler", None)
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    rows = sorted(map(int, getattr(sampler, "indices", range(len(dataset)))))
    with _keeping_random_state():
        batch = loader.collate_fn([dataset[row] for row in rows])
    return tuple(batch) if isinstance(batch, list) else batch


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """So that the training goes as it would have, whatever the transforms draw."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
