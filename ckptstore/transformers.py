"""Recording the Hugging Face `Trainer`."""

# ruff: noqa: E402

from typing import Any

from ckptstore.errors import require

require("transformers", "transformers")
require("torch", "transformers")

from transformers import TrainerCallback

from ckptstore.callbacks.torch_fit import Fit, TorchRecorder
from ckptstore.formats.huggingface import epoch_under_way, logged_metrics
from ckptstore.launch.patching import Method, Undo, wrap_method
from ckptstore.launch.session import Session
from ckptstore.models.torch.pretrained import processor_files


class Recorder(TorchRecorder, TrainerCallback):
    """Keep a checkpoint of every epoch, evaluation and save, written in the background.

        Trainer(model, args, callbacks=[Recorder(store, run="gpt")]).train()

    `store` is a store or its location. `every` adds a checkpoint each so many steps, `keep`
    prunes as training goes (such as "best=5,last=2"), and `save_validation` stores the
    evaluation data too. A failed write never ends the training: `train` raises once it is over.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **given: Any) -> None:
        self.leave(failing=True)
        self._require_whole(model, fsdp=bool(getattr(args, "fsdp", None)))
        if not state.is_world_process_zero:
            return
        processor = given.get("processing_class") or _collators_tokenizer(given)
        epochs, steps = int(state.epoch or 0), state.global_step

        def open_fit() -> Fit:
            fit = Fit(
                self.session,
                model,
                resuming=steps > 0,
                epochs_done=epochs,
                steps_done=steps,
                files=processor_files(processor) if hasattr(processor, "save_pretrained") else None,
            )
            if (name := args.metric_for_best_model) and args.greater_is_better is not None:
                metric = f"eval_{name.removeprefix('eval_')}"
                fit.recording.directions[metric] = "max" if args.greater_is_better else "min"
            return fit

        self._training = (model, open_fit)
        self._opened(steps)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._keep_if_preempted(args, state, control)
        if self._fit:
            self._fit.begin_step(given.get("optimizer"))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keep_if_preempted(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit and self._fit.is_due(state.global_step) and not control.should_evaluate:
            self._stage(state)
        self._keep_if_preempted(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not control.should_evaluate:
            self._stage(state)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if self._fit and not any(name.startswith("eval_") for name in logs):
            self._fit.metrics |= logged_metrics(logs)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **given: Any) -> None:
        """With several evaluation sets, this is called once for each."""
        self._stage(state, validated=True)
        # Not for eval_on_start, whose weights are yet to be trained.
        if self._fit and self._fit.is_staged:
            self._fit.metrics |= logged_metrics(metrics)
            if any(name.startswith(("eval", "val")) for name in metrics):  # not train_ or test_
                self._fit.describe_validation(given.get("eval_dataloader"), read_rows=True)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A resume from that folder continues the run only if the run has these weights."""
        self._stage(state)
        if not self._fit:
            return
        ending = float(state.epoch).is_integer() or control.should_training_stop
        if self._fit.is_validated or not (ending and args.eval_strategy == "epoch"):
            self._fit.commit()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.leave()

    def _keep_if_preempted(self, args: Any, state: Any, control: Any) -> None:
        """A just-in-time save calls no hook. It shows only as an early request to stop."""
        early = control.should_training_stop and state.global_step < state.max_steps
        if early and args.enable_jit_checkpoint and self._fit:
            self._stage(state)
            self._fit.commit()

    def _stage(self, state: Any, validated: bool = False) -> None:
        if fit := self._opened(state.global_step):
            fit.stage(epoch_under_way(state.epoch or 0), state.global_step, validated=validated)


def install(session: Session) -> Undo:
    """Record every `train` into this session, until the returned function is called."""
    from transformers.trainer import Trainer

    def recorded(train: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(c, Recorder) for c in trainer.callback_handler.callbacks):
            return train(trainer, *args, **kwargs)
        recorder = Recorder.added_to(session)
        trainer.add_callback(recorder)
        try:
            return train(trainer, *args, **kwargs)
        finally:
            trainer.remove_callback(recorder)
            recorder.leave(failing=True)  # the Trainer calls no hook after an exception

    return wrap_method(Trainer, "train", recorded)


def _collators_tokenizer(given: dict[str, Any]) -> Any:
    """The Trainer saves this one if it was given no other."""
    collator = getattr(given.get("train_dataloader"), "collate_fn", None)
    return getattr(getattr(collator, "data_collator", collator), "tokenizer", None)
