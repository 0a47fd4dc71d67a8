"""The callback that records a Keras model as it trains."""

from typing import Any

import keras

from ckptstore.callbacks.holder import SessionHolder
from ckptstore.callbacks.rates import Rates
from ckptstore.errors import CkptError
from ckptstore.keras import trainer, validation
from ckptstore.launch.session import Session
from ckptstore.recording import Recording

Logs = dict[str, Any] | None


class Recorder(SessionHolder, keras.callbacks.Callback):
    """Keep a checkpoint of every epoch, with its metrics, written in the background.

        model.fit(x, y, validation_data=val, callbacks=[Recorder(store, run="cnn")])

    `store` is a store or its location. `every` adds a checkpoint each so many steps, `keep`
    prunes as training goes (such as "best=5,last=2"), and `save_validation` stores the
    validation data too. A failed write never ends the training: `fit` raises once it is over.
    """

    def _attach(self, session: Session, owned: bool) -> None:
        super()._attach(session, owned)
        self._fit: _Fit | None = None
        self._training = False
        # Counting steps is safe on Keras's callback threads, which any batch hook would turn off.
        self.async_safe = session.every is None

    def on_train_begin(self, logs: Logs = None) -> None:
        self._fit, self._training = None, trainer.is_first_rank(self.model)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        # Only now has every callback had its turn to restore weights and the epoch.
        if self._training and self._fit is None:
            try:
                recording = self.session.recording_for(self.model, resuming=epoch > 0, epoch=epoch)
                self._fit = _Fit(self, recording, epoch)
            except CkptError as error:
                self.session.lose(f"epoch {epoch + 1}", error)
        if self._fit:
            self._fit.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._fit:
            self._fit.begin_step(batch)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._fit:
            self._fit.steps_ended.add(batch + 1)

    def on_test_begin(self, logs: Logs = None) -> None:
        # Not later: a data set that is cached in a file takes one reader at a time.
        if self._fit:
            self._fit.describe_validation()

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # By now SwapEMAWeights has swapped, wherever it stands among the callbacks.
        if self._fit and batch == 0:
            self._fit.begin_validation()

    def on_test_end(self, logs: Logs = None) -> None:
        if self._fit:
            self._fit.end_validation(logs or {})

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._fit:
            self._fit.end_epoch(logs or {})

    def on_train_end(self, logs: Logs = None) -> None:
        if self._fit:
            self._fit.end_training()
        self._fit, self._training = None, False
        self._finish(self._model)

    def leave(self) -> None:
        """Keras calls no hook after an exception, so the wrapper of `fit` calls this."""
        if self._fit:
            try:
                self._fit.salvage()
            finally:
                self._fit = None
                self._finish(self._model, failing=True)


class _Fit:
    """One call of `fit`, from its first epoch on."""

    def __init__(self, recorder: Recorder, recording: Recording, first_epoch: int) -> None:
        self._recorder, self._recording = recorder, recording
        self._steps_an_epoch: int | None = (recorder.params or {}).get("steps")
        # Epochs and steps keep counting across calls; the optimizer's count restarts at `compile`.
        start = recorder.session.start_of(recording)
        within_an_epoch = start is not None and not (start.metrics or start.tag)
        self._epochs_before = max((recording.last_epoch or 0) - within_an_epoch - first_epoch, 0)
        self._steps_before = recording.last_step or first_epoch * (self._steps_an_epoch or 0)
        self._last_step = self._steps_before
        self._epoch: int | None = None
        self._rates = Rates(recording)
        self._staged_step: int | None = None
        self._rate_after_staged: float | None = None
        self._staged_epoch: bool | None = None
        self._described = self._identified = self._directed = False
        self.steps_ended: set[int] = set()
        self._validated: dict[str, Any] = {}

    @property
    def _model(self) -> keras.Model:
        return self._recorder.model  # on JAX, reading this brings the variables up to date

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = self._epochs_before + epoch + 1
        self.steps_ended, self._validated, self._staged_epoch = set(), {}, None

    def begin_step(self, done: int) -> None:
        """Unlike the end of a step, this always runs on the training thread."""
        self._commit_step(ran=True)
        if self._rates.is_due:
            self._rates.begin(trainer.learning_rate(self._model))
        step = self._steps_before + done
        if self._recorder.session.is_due(self._last_step, step):
            self._last_step = step
            self._staged_step = step if self._stage() else None
            self._rate_after_staged = trainer.learning_rate(self._model)

    def describe_validation(self) -> None:
        if self._epoch is not None and not self._described:
            self._described = True
            save = self._recorder.session.save_validation
            validation.before_first_validation(self._model, self._recording, save)

    def begin_validation(self) -> None:
        if self._epoch is None or self._staged_epoch is not None:
            return
        self._commit_step(ran=self._step > (self._staged_step or 0))
        self._staged_epoch = self._stage()

    def end_validation(self, logs: dict[str, Any]) -> None:
        self._validated = {f"val_{name}": value for name, value in logs.items()}
        if self._described and not self._identified:
            self._identified = True
            validation.after_first_validation(self._model, self._recording)

    def end_epoch(self, metrics: dict[str, Any]) -> None:
        model, step = self._model, self._step
        self._commit_step(ran=step > (self._staged_step or 0))
        if not self._directed:
            self._directed = True
            self._recording.directions.update(trainer.directions(model))
        rate = self._rates.first if trainer.optimizer_is_used(model) else None
        # Validated weights that could not be taken then may be others by now.
        staged = self._stage() if self._staged_epoch is None else self._staged_epoch
        epoch, self._epoch = self._epoch, None
        if staged:
            self._recording.commit(epoch=epoch, step=step, metrics=metrics, learning_rate=rate)
        self._steps_before = self._last_step = step
        self._rates.end(trainer.last_learning_rate(model))

    def end_training(self) -> None:
        """Keras puts the optimizer's moving average into the model only as training ends."""
        run = self._recording
        if trainer.uses_ema(self._model) and run.last_epoch and self._stage():
            run.commit(epoch=run.last_epoch, step=run.last_step, tag="final")

    def salvage(self) -> None:
        """Keep an epoch that was over when another callback raised: a backup may start there."""
        if self._epoch is None:
            return
        trained = self._step - self._steps_before == self._steps_an_epoch
        if self._validated or (trained and self._staged_epoch is None):
            self.end_epoch(self._validated or self._model.get_metrics_result())
        else:
            self._commit_step(ran=True)

    @property
    def _step(self) -> int:
        done = max(self.steps_ended.copy(), default=0)
        # With `steps_per_execution`, Keras counts the last group of steps as a full one.
        return self._steps_before + min(done, self._steps_an_epoch or done)

    def _stage(self) -> bool:
        try:
            self._recording.stage(self._model)
        except Exception as error:  # a custom layer may save itself in any way, or fail to
            self._recorder.session.lose(f"a checkpoint of run {self._recording.name!r}", error)
            return False
        return True

    def _commit_step(self, ran: bool) -> None:
        """Keras begins one step more than the data has: weights staged there are the epoch's."""
        if self._staged_step is not None and ran:
            self._recording.commit(
                epoch=self._epoch, step=self._staged_step, learning_rate=self._rates.first
            )
            self._rates.begin(self._rate_after_staged)
        self._staged_step = None
