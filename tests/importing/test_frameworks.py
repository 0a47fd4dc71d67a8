"""Folders left by real training, imported whole."""

import json

import numpy as np
import pytest

from tests.importing.helpers import seen


def test_keras_checkpoints_reproduce_the_losses_joined_to_them(store, tmp_path):
    import keras

    x = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
    data = (x, x.sum(axis=1))
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    folder = tmp_path / "run"
    callbacks = [
        keras.callbacks.ModelCheckpoint(folder / "m-{epoch:02d}.keras"),
        keras.callbacks.ModelCheckpoint(folder / "w-{epoch}.weights.h5", save_weights_only=True),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    model.fit(*data, validation_data=data, epochs=3, callbacks=callbacks, verbose=0)
    store.import_(folder, metrics=tmp_path / "log.csv")

    assert [checkpoint.epoch for checkpoint in store.history()] == [1, 2, 3]
    for checkpoint in store.history():
        loaded = keras.models.load_model(store.export(checkpoint, tmp_path / "out.keras"))
        loss = np.mean((np.asarray(loaded(x)).ravel() - data[1]) ** 2)
        assert checkpoint.metrics["val_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.fixture(scope="module")
def lightning_logs(tmp_path_factory):
    """Three epochs of four steps, validated only after the second. The weight counts the steps."""
    import lightning
    import torch

    class Counter(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            self.log("train_loss", -self.w.sum())
            return -self.w.sum()

        def validation_step(self, batch):
            self.log("val_loss", 1 / self.w.sum(), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        filename="{epoch}-{val_loss:.2f}",
        save_top_k=-1,
        save_last=True,
        save_on_train_epoch_end=True,
    )
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path_factory.mktemp("lightning"))
    trainer = lightning.Trainer(
        max_epochs=3,
        check_val_every_n_epoch=2,
        log_every_n_steps=2,
        callbacks=[saver],
        logger=logger,
        accelerator="cpu",
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Counter(), [0, 1, 2, 3], [0])
    return logger.log_dir


def test_a_zero_in_a_lightning_name_does_not_rank_best(store, lightning_logs):
    imported = store.import_(lightning_logs)
    assert imported.checkpoints[0]["path"].endswith("epoch=0-val_loss=0.00.ckpt")
    assert seen(store)[:2] == [(1, 4, None), (2, 8, 0.12)]
    assert store.history().best()[0].epoch == 2


def test_lightnings_sparse_log(store, lightning_logs):
    store.import_(lightning_logs, metrics=f"{lightning_logs}/metrics.csv")
    assert seen(store, "version_0") == [(1, 4, None), (2, 8, 0.125), (3, 12, None)]
    assert [c.metrics["train_loss"] for c in store.history()] == [-3, -7, -11]


def test_a_hand_written_torch_loop_with_wrappers_and_ties(store, tmp_path):
    import torch

    def network(value):
        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2)))
        model[1].weight = model[0].weight
        torch.nn.init.constant_(model[0].weight, value)
        return model.append(torch.nn.BatchNorm1d(1))

    (tmp_path / "run").mkdir()
    for epoch, model in enumerate([network(1), torch.nn.DataParallel(network(3))]):
        contents = {"epoch": epoch, "model": model.state_dict(), "val_loss": 1.0 - epoch / 2}
        torch.save(contents, tmp_path / "run" / f"{'ab'[epoch]}.pt")
    store.import_(tmp_path / "run")
    assert seen(store) == [(1, 1, 1.0), (2, 3, 0.5)]

    model = network(0)
    model.load_state_dict(torch.load(store.ensemble("cs", k=2).save(tmp_path / "out.pt")))
    assert model[0].weight.item() == model[1].weight.item() == 2
    assert store.history()[1].weights.aliases == {"1.weight": "0.weight"}


def test_a_trainers_output_folder(store, tmp_path):
    from safetensors.numpy import save_file

    entries = [{"step": 5, "epoch": 0.5, "eval_loss": 0.7}, {"step": 10, "eval_loss": 0.6}]
    for name, step in {"checkpoint-5": 5, "checkpoint-10": 10, ".": 10}.items():
        folder = tmp_path / "out" / name
        folder.mkdir(parents=True, exist_ok=True)
        save_file({"w": np.full(1, step, np.float32)}, folder / "model.safetensors")
        state = {"global_step": step, "epoch": step / 10, "log_history": entries}
        (folder / "trainer_state.json").write_text(json.dumps(state))
        (folder / "config.json").write_text("{}")
        (folder / "optimizer.pt").write_text("never opened")
    store.import_(tmp_path / "out")
    assert seen(store, "out", "eval_loss") == [(1, 5, 0.7), (1, 10, 0.6)]
