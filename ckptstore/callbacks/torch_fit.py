"""One call of Lightning's or Hugging Face's trainer, as both of their callbacks record it."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch

from ckptstore.batches import collated
from ckptstore.callbacks.holder import SessionHolder
from ckptstore.callbacks.rates import Rates
from ckptstore.callbacks.validation import keeping_random_state, save_validation
from ckptstore.errors import CkptError, StorageError
from ckptstore.launch.glimpse import fingerprint_of
from ckptstore.launch.session import Session
from ckptstore.models.torch.capturing import capture, refuse_sharding, whole_module
from ckptstore.samples import identify, identify_rows, sampled_rows


class TorchRecorder(SessionHolder):
    """Holds the `Fit` under way, on the process that records."""

    _fit: Fit | None = None
    _training: tuple[Any, Callable[[], Fit]] | None = None
    """The model, and what opens its run."""
    _failed_step: int | None = None

    def __getstate__(self) -> tuple[str, str | None, dict[str, Any]]:
        """A trainer that spawns its workers pickles its callbacks."""
        options = {
            name: getattr(self.session, name) for name in ("every", "keep", "save_validation")
        }
        return self.session.store.location, self.session.run, options

    def __setstate__(self, state: tuple[str, str | None, dict[str, Any]]) -> None:
        SessionHolder.__init__(self, state[0], state[1], **state[2])

    def leave(self, *, failing: bool = False) -> None:
        """Write what is left."""
        fit, training = self._fit, self._training
        self._fit = self._training = self._failed_step = None
        if fit:
            fit.commit()
        if training:
            self._finish(training[0], failing=failing)

    def _opened(self, step: int) -> Fit | None:
        """If the store fails as training starts, each checkpoint tries it again."""
        if self._training and not self._fit and step != self._failed_step:
            try:
                self._fit = self._training[1]()
            except (StorageError, OSError) as error:
                self._failed_step = step
                self.session.lose(f"step {step}", error)
        return self._fit

    def _require_whole(self, model: Any, *, fsdp: bool = False) -> None:
        """Every process refuses a sharded model, so that none is left waiting for the others."""
        try:
            if fsdp:
                refuse_sharding("FSDP")
            whole_module(model)
        except CkptError as error:
            self.session.report_fault(str(error))  # or it would drown in every rank's traceback
            raise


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
        if not any(map(torch.nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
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
        self._rates = Rates(run)
        self._latest_rate: Any = None
        self._described = False

    def begin_step(self, optimizer: Any) -> None:
        self.commit()
        groups = getattr(optimizer, "param_groups", None)
        if not groups or groups[0].get("lr") is None:
            return
        self._latest_rate = groups[0]["lr"]  # perhaps a tensor, which is slow to read from a GPU
        if self._rates.is_due:
            self._rates.begin(float(self._latest_rate))

    def is_due(self, step: int) -> bool:
        before, self._seen_step = self._seen_step, step
        return self._session.is_due(self._steps_before + before, self._steps_before + step)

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
            learning_rate=self._rates.first,
            # While gradients accumulate, validation can come after a step's own checkpoint.
            tag="validated" if staged.step == self._committed_step else None,
        )
        self._committed_step, self._committed_validated = staged.step, staged.validated
        self._rates.end(None if self._latest_rate is None else float(self._latest_rate))
        self.metrics = {}

    def add_final(self, tag: str = "final") -> None:
        """Keep the weights that training ended with, if they are new, as a moving average is."""
        self.commit()
        if self._committed_step == self._first_step:
            return
        run = self.recording
        try:
            if (last := run.last_weights) and last.fingerprint() == fingerprint_of(self.model):
                return
            if self._session.store.locate(self.model, run.exact_name) is None:
                run.add(self.model, epoch=run.last_epoch, step=run.last_step, tag=tag)
        except Exception as error:  # as in `stage`
            self._session.lose(f"the {tag} model of run {run.name!r}", error)

    def describe_validation(self, loader: Any, *, read_rows: bool = False) -> None:
        """Note which data the metrics are of, and keep it if asked. Only the first call counts.

        `read_rows` is for a trainer that does not show its batches to callbacks.
        """
        if self._described:
            return
        self._described = True
        self.recording.validated_on = identify(loader)
        if read_rows and self.recording.validated_on is None:
            with keeping_random_state():
                self.recording.validated_on = identify_rows(getattr(loader, "dataset", None))
        if self._session.save_validation:
            save_validation(self.recording, lambda: _as_one_batch(loader))


def _as_one_batch(loader: Any) -> Any:
    """Every sample, whichever this process validates, and padded to one length by the collator."""
    dataset = getattr(loader, "dataset", None)
    if dataset is None or isinstance(dataset, torch.utils.data.IterableDataset):
        raise CkptError(
            "only one DataLoader, over a data set that can be indexed, can be read twice."
        )
    batch = loader.collate_fn([dataset[row] for row in sampled_rows(loader) or range(len(dataset))])
    return collated(batch) if isinstance(batch, list | tuple) else batch
