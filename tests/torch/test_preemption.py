"""A job that saves as it is ended, and resumes from that file, stays one run."""

import pytest

pl = pytest.importorskip("lightning.pytorch")

from tests.torch.helpers import loader, places  # noqa: E402
from tests.torch.hugging_face import assert_losses_reproduce, trainer, transformers  # noqa: E402
from tests.torch.lit import QUIET, Lit  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_after_backward"])
@pytest.mark.parametrize("step", [4, 6])
@pytest.mark.parametrize("saver", ["ModelCheckpoint", "OnExceptionCheckpoint"])
def test_lightning_saves_on_an_exception(store, tmp_path, saver, step, hook):
    def fail(trainer, *_):
        if trainer.global_step == step:
            raise InterruptedError

    def fit(*callbacks, **options):
        with store.autorecord("lit"):
            trainer = pl.Trainer(max_epochs=3, callbacks=list(callbacks), **QUIET)
            trainer.fit(Lit(), loader(32), loader(16, seed=1), **options)

    options = {"save_on_exception": True, "save_last": True} if saver == "ModelCheckpoint" else {}
    saving = getattr(pl.callbacks, saver)(tmp_path, "last" * (not options) or None, **options)
    with pytest.raises(InterruptedError):
        fit(saving, pl.callbacks.LambdaCallback(**{hook: fail}))
    fit(pl.callbacks.ModelCheckpoint(tmp_path / "later"), ckpt_path=tmp_path / "last.ckpt")
    [run] = store.runs()
    assert (places(run.history)[0], run.history[-1].epoch) == ((1, 4), 3)


@pytest.mark.parametrize("hook", ["on_step_begin", "on_optimizer_step", "on_step_end"])
def test_the_trainer_saves_just_in_time(store, tmp_path, hook):
    def preempt(self, args, state, control, **_):
        if state.global_step == 5:
            [jit] = (c for c in first.callback_handler.callbacks if hasattr(c, "jit_manager"))
            jit.jit_manager.is_checkpoint_requested = True

    preempting = type("Preempting", (transformers.TrainerCallback,), {hook: preempt})()
    first = trainer(tmp_path, preempting, enable_jit_checkpoint=True)
    with store.autorecord("gpt"):
        first.train()
    with store.autorecord("gpt"):
        trainer(tmp_path).train(resume_from_checkpoint=True)
    [run] = store.runs()
    assert (places(run.history)[0], places(run.history)[-1]) == ((1, 4), (2, 8))
    assert_losses_reproduce(run.history)
