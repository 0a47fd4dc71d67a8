"""Recording Lightning's `Trainer`, from either `lightning.pytorch` or `pytorch_lightning`."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ckptstore.errors import require
from ckptstore.launch.patching import Method, Undo, wrap_method
from ckptstore.launch.session import Session
from ckptstore.metrics import Mode
from ckptstore.samples import Identity

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _imported() -> list[Any]:
    return [sys.modules[name] for name in _PACKAGES if sys.modules.get(name)]


def _callback_class() -> Any:
    """The two packages are copies of each other, and each one's trainer calls either's hooks."""
    if packages := _imported():
        return packages[0].Callback
    standalone = not find_spec("lightning") and find_spec("pytorch_lightning")
    return require("pytorch_lightning" if standalone else "lightning.pytorch", "lightning").Callback


Callback = object if TYPE_CHECKING else _callback_class()

# Only now is torch known to be installed.
from ckptstore.callbacks.torch_fit import Fit, TorchRecorder  # noqa: E402


class Recorder(TorchRecorder, Callback):  # type: ignore[valid-type, misc]
    """Keep a checkpoint of every epoch and every validation, written in the background.

        Trainer(callbacks=[Recorder(store, run="cnn")]).fit(module, train, validation)

    `store` is a store or its location. `every` adds a checkpoint each so many steps, `keep`
    prunes as training goes (such as "best=5,last=2"), and `save_validation` stores the
    validation data too. A failed write never ends the training: `fit` raises once it is over.
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.leave(failing=True)
        self._require_whole(trainer.strategy.model)
        if not trainer.is_global_zero or trainer.fast_dev_run:
            return
        epochs, steps = trainer.current_epoch, trainer.global_step
        resuming = trainer.ckpt_path is not None

        def open_fit() -> Fit:
            fit = Fit(self.session, module, resuming=resuming, epochs_done=epochs, steps_done=steps)
            fit.recording.directions.update(_directions(trainer, module))
            return fit

        self._training = (module, open_fit)
        self._batches, self._counts_batches = 0, False
        self._taken, self._validated = dict(_logged(trainer)), False
        self._identity: Identity | None = Identity()
        self._opened(steps)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._commit(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._fit:
            self._commit(trainer)
            self._fit.begin_step(next(iter(trainer.optimizers), None))

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._training:
            self._batches += 1
        if self._fit and self._fit.is_due(self._step(trainer)):
            self._stage(trainer)

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        # By now a moving average has been swapped in, wherever its callback stands.
        if not trainer.sanity_checking and (fit := self._opened(trainer.global_step)):
            fit.describe_validation(trainer.val_dataloaders)
            self._stage(trainer, validated=True)
            self._validated = True
            if self._identity and fit.recording.validated_on is None:
                self._identity.add(batch)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        """A loader that does not show which samples it has is known by its first pass."""
        if self._fit and self._identity and self._identity.batches:
            self._fit.recording.validated_on, self._identity = self._identity.value, None

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._stage(trainer)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        # A resume from that file continues the run only if the run has these weights.
        if trainer.training:
            self._stage(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._commit(trainer)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if self._fit:
            self._fit.add_final()
        self.leave()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._commit(trainer)
        # Such a callback runs after this one, and its file is what a preempted job resumes from.
        if self._fit and any(map(_saves_on_exception, trainer.callbacks)):
            self._stage(trainer)
            self._fit.add_final("interrupted")  # a forward pass may have changed its buffers
        self.leave(failing=True)

    def _stage(self, trainer: Any, validated: bool = False) -> None:
        if fit := self._opened(trainer.global_step):
            # Lightning counts no step of an optimizer that a module calls without its wrapper.
            if not (trainer.global_step or trainer.lightning_module.automatic_optimization):
                self._counts_batches |= self._batches > 0
            fit.stage(trainer.current_epoch + 1, self._step(trainer), validated=validated)

    def _step(self, trainer: Any) -> int:
        return int(self._batches if self._counts_batches else trainer.global_step)

    def _commit(self, trainer: Any) -> None:
        """Called as the next thing starts, since a module logs after the callbacks have run."""
        if self._fit and (self._fit.is_staged or self._validated):
            # A metric stays until it is logged again: one seen before is of other weights.
            logged = dict(_logged(trainer))
            self._fit.metrics = {n: v for n, v in logged.items() if v is not self._taken.get(n)}
            self._taken, self._validated = logged, False
            self._fit.commit()


def install(session: Session) -> Undo:
    """Record every `fit` into this session, until the returned function is called."""

    def recorded(run: Method, trainer: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.state.fn != "fit" or any(isinstance(c, Recorder) for c in trainer.callbacks):
            return run(trainer, model, *args, **kwargs)
        recorder = Recorder.added_to(session)
        trainer.callbacks = [*trainer.callbacks, recorder]
        try:
            return run(trainer, model, *args, **kwargs)
        except BaseException as error:
            recorder.on_exception(trainer, model, error)
            raise
        finally:
            trainer.callbacks = [c for c in trainer.callbacks if c is not recorder]

    # Not `fit`: under ddp_spawn and ddp_fork only `_run` runs in the processes that train.
    undoing = [wrap_method(package.Trainer, "_run", recorded) for package in _imported()]

    def undo() -> None:
        for step in undoing:
            step()

    return undo


def _logged(trainer: Any) -> dict[str, Any]:
    # The public property computes what is pending, which under DDP waits for the other processes.
    return trainer._logger_connector._callback_metrics


def _saves_on_exception(callback: Any) -> bool:
    kinds = {kind.__name__ for kind in type(callback).__mro__}
    return "OnExceptionCheckpoint" in kinds or getattr(callback, "save_on_exception", False)


def _directions(trainer: Any, module: Any) -> dict[str, Mode]:
    """From torchmetrics that are named as they are logged, and from callbacks that monitor."""
    directions: dict[str, Mode] = {
        name: "max" if metric.higher_is_better else "min"
        for name, metric in module.named_children()
        if isinstance(getattr(metric, "higher_is_better", None), bool)
    }
    for callback in trainer.callbacks:
        monitor, mode = getattr(callback, "monitor", None), getattr(callback, "mode", None)
        if isinstance(monitor, str) and mode in ("min", "max"):
            directions[monitor] = mode
    return directions
