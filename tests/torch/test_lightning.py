import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

pl = pytest.importorskip("lightning.pytorch")

from ckptstore import Average, CkptError, formats, models  # noqa: E402
from ckptstore.functions import load_function  # noqa: E402
from ckptstore.launch import ledger  # noqa: E402
from ckptstore.lightning import Recorder  # noqa: E402
from tests.torch.helpers import assert_same, loader, mean_of, places, samples  # noqa: E402
from tests.torch.lit import QUIET, Lit, Steps  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
Saver = pl.callbacks.ModelCheckpoint


def fit(*callbacks, model=None, epochs=3, resume=None, **options):
    saving = any(isinstance(callback, Saver) for callback in callbacks)
    trainer = pl.Trainer(
        max_epochs=epochs,
        callbacks=list(callbacks),
        enable_checkpointing=saving,
        **QUIET,
        **options,
    )
    trainer.fit(model or Lit(), loader(32), loader(16, seed=1), ckpt_path=resume)
    return trainer


def assert_losses_reproduce(history):
    model, (x, y) = Lit().eval(), samples(16, seed=1)
    validated = [c for c in history if "val_loss" in c.metrics]
    assert validated
    for checkpoint in validated:
        Average([checkpoint]).load_into(model)
        loss = torch.nn.functional.cross_entropy(model(x), y).item()
        assert checkpoint.metrics["val_loss"] == pytest.approx(loss, rel=1e-5)


def test_every_epoch_with_its_metrics_rate_and_directions(store):
    fit(Recorder(store, "lit"), pl.callbacks.EarlyStopping("hits", mode="max", patience=9))
    history = store.history("lit")
    assert places(history) == [(1, 4), (2, 8), (3, 12)]
    assert [c.learning_rate for c in history] == [0.4, 0.2, 0.1]
    assert [c.metrics["late"] for c in history] == [0, 1, 2]
    assert all(set(c.metrics) == {"loss", "val_loss", "hits", "late"} for c in history)
    assert history[-1].directions["hits"] == "max"
    assert history[-1].validated_on
    assert_losses_reproduce(history)


@pytest.mark.parametrize(
    ("every", "options", "validated", "others"),
    [
        (None, {"check_val_every_n_epoch": 2}, [8], [4, 12]),
        (None, {"val_check_interval": 3}, [3, 7, 11], [4, 8, 12]),
        (3, {}, [4, 8, 12], [3, 6, 9]),
        (1, {"accumulate_grad_batches": 2, "val_check_interval": 3}, [1, 3, 5], [1, 2, 3, 4, 5, 6]),
    ],
)
def test_only_validated_weights_have_validation_metrics(store, every, options, validated, others):
    fit(Recorder(store, "lit", every=every), **options)
    history = store.history("lit")
    assert [c.step for c in history if "val_loss" in c.metrics] == validated
    assert [c.step for c in history if "val_loss" not in c.metrics] == others
    assert_losses_reproduce(history)


def test_a_moving_average_is_recorded_as_validated_and_as_it_ends(store):
    model = Lit()
    average = pl.callbacks.EMAWeightAveraging(decay=0.7)
    fit(Recorder(store, "lit"), average, model=model, check_val_every_n_epoch=2)
    history = store.history("lit")
    assert_losses_reproduce(history)
    assert [c.tag for c in history] == [None, None, None, "final"]
    assert history[-1].fingerprint == models.capture(model).weights.fingerprint()


def test_a_second_fit_is_a_cycle_and_a_new_model_a_sibling(store):
    model = Lit()
    with store.autorecord("lit"):
        fit(model=model, epochs=2)
        trainer = fit(model=model, epochs=1)
        trainer.validate(model, loader(8), verbose=False)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, loader(32), loader(16, seed=1))
        fit(epochs=1)
        fit(fast_dev_run=True)
    fit(epochs=1)
    assert trainer.callbacks == []
    history = store.history("lit")
    assert places(history) == [(1, 4), (2, 8), (3, 12), (4, 16)]
    assert [c.cycle for c in history] == [1, 1, 2, 3]
    assert sorted(run.name for run in store.runs()) == ["lit", "lit-2"]


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, [4, 8, 12, 16]), ({"every_n_train_steps": 6}, [4, 6, 8, 12, 16])],
)
def test_a_resume_counts_nothing_twice(store, tmp_path, options, steps):
    fit(Recorder(store, "lit"), Saver(tmp_path, "{step}", save_top_k=-1, **options))
    first = store.history("lit")[0]
    start = tmp_path / f"step={steps[1]}.ckpt"
    saver = Saver(tmp_path, "again-{step}", **options)
    fit(Recorder(store, "lit"), saver, epochs=4, resume=start)
    history = store.history("lit")
    assert len(store.runs()) == 1
    assert history[0] == first
    assert places(history) == [(-(-step // 4), step) for step in steps]
    assert_losses_reproduce(history)


def test_restarts_of_one_short_epoch_are_cycles(store):
    class Restarting(Lit):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.4)
            schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    fit(Recorder(store, "lit"), model=Restarting(), limit_train_batches=2)
    assert [c.cycle for c in store.history("lit")] == [1, 2, 3]


@pytest.mark.parametrize("by_sampler", [True, False])
def test_folds_are_not_ranked_as_one_pool(store, by_sampler):
    whole = TensorDataset(*samples(32, seed=1))
    with store.autorecord("fold"):
        for rows in (range(16), range(16, 32), range(31, 15, -1)):
            if by_sampler:
                validation = DataLoader(whole, 8, sampler=SubsetRandomSampler(rows))
            else:  # a data set of one's own
                validation = DataLoader([whole[row] for row in rows], 8)
            trainer = pl.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
            trainer.fit(Lit(), loader(8), validation)
    assert not store.history("fold", "fold-2").one_pool
    assert store.history("fold-2", "fold-3").one_pool


def test_ckpt_record_is_told_of_a_sharded_model(store, tmp_path, monkeypatch):
    monkeypatch.setenv(ledger.VARIABLE, str(tmp_path))
    model = Lit()
    model.net[0].weight.ds_id = 0  # how DeepSpeed marks a parameter that it has split
    with pytest.raises(CkptError, match="Train without recording") as refusal, store.autorecord():
        fit(model=model)
    assert ledger.Ledger(tmp_path).faults() == [str(refusal.value)]
    assert model.global_step == 0


def test_an_exception_keeps_the_epochs_that_were_done(store):
    class Crash(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 1:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(Crash(), Recorder(store, "lit"))
    assert places(store.history("lit")) == [(1, 4), (2, 8)]
    assert_losses_reproduce(store.history("lit"))


def test_a_lost_checkpoint_lets_training_finish(store):
    class Fails(Lit):
        def state_dict(self, *args, **kwargs):
            if self.global_step == 8:
                raise OSError("no luck")
            return super().state_dict(*args, **kwargs)

    with pytest.raises(CkptError, match=r"step 8 .*no luck"):
        fit(Recorder(store, "lit"), model=Fails(), epochs=5, check_val_every_n_epoch=2)
    history = store.history("lit")
    assert places(history) == [(1, 4), (3, 12), (4, 16), (5, 20)]
    assert_losses_reproduce(history)


def test_recording_leaves_training_as_it_was_and_feeds_compare(store):
    plain = fit().lightning_module.state_dict()
    recorded = fit(Recorder(store, "lit", save_validation=True)).lightning_module.state_dict()
    assert_same(recorded, plain)
    history = store.history("lit")
    np.testing.assert_array_equal(history[-1].validation["x"], samples(16, seed=1)[0])
    baseline = store.compare("lit", model=Lit).baseline
    best = history.best(1)[0].metrics["val_loss"]
    assert baseline.validation["log_loss"] == pytest.approx(best, rel=1e-5)


def test_the_standalone_package(store):
    standalone = pytest.importorskip("pytorch_lightning")

    class Old(Steps, standalone.LightningModule):
        def __init__(self, rate=0.4):
            super().__init__()
            self.save_hyperparameters()
            self.build()

    def train(*callbacks):
        trainer = standalone.Trainer(
            max_epochs=2, callbacks=list(callbacks), enable_checkpointing=False, **QUIET
        )
        trainer.fit(Old(), loader(32), loader(16, seed=1))

    with store.autorecord("added"):
        train()
        train(pickle.loads(pickle.dumps(Recorder(store, "by-hand"))))
    assert sorted(run.name for run in store.runs()) == ["added", "by-hand"]
    for name in ("added", "by-hand"):
        assert places(store.history(name)) == [(1, 4), (2, 8)]
        assert store.history(name)[0].blueprint.framework == "lightning"


@pytest.mark.parametrize("run", ["recorded", "imported"])
def test_an_exported_ckpt_loads_with_its_hyperparameters(store, tmp_path, capsys, run):
    model = Lit(0.3, (5, 6), torch.tensor([1.0, 2.0]), torch.nn.Tanh)
    fit(Recorder(store, "recorded"), Saver(tmp_path / "saved", save_top_k=-1), model=model)
    store.import_(tmp_path / "saved", run="imported")
    path = Average(store.history(run)).save(tmp_path / "m.ckpt")
    assert "(activation): pass them to load_from_checkpoint" in capsys.readouterr().err
    loaded = Lit.load_from_checkpoint(path, activation=torch.nn.Tanh, weights_only=True)
    files = sorted((tmp_path / "saved").iterdir())
    states = [torch.load(file, weights_only=False)["state_dict"] for file in files]
    assert_same(loaded.state_dict(), mean_of(states))
    assert (loaded.hparams.rate, loaded.hparams.sizes) == (0.3, (5, 6))
    assert loaded.hparams.balance.tolist() == [1, 2]
    assert pl.Trainer(**QUIET).validate(Lit(), loader(8), ckpt_path=path, verbose=False)


def test_a_module_that_compiles_its_parts_takes_its_imported_checkpoint(store, tmp_path):
    class Compiled(Lit):
        def build(self):
            super().build()
            self.net = torch.compile(self.net, backend="eager")

    state = {name: value + 1 for name, value in Compiled().state_dict().items()}
    top = {"pytorch-lightning_version": pl.__version__, "state_dict": state, "epoch": 0}
    torch.save(top, tmp_path / "theirs.ckpt")
    store.import_(tmp_path / "theirs.ckpt", run="lit")
    path = store.export("lit:last", tmp_path / "ours.ckpt")
    assert_same(Compiled.load_from_checkpoint(path).state_dict(), state)


def test_files_give_their_epoch_and_only_their_own_scores(store, tmp_path):
    best = Saver(tmp_path / "a", "best", monitor="late", save_last=True)
    worst = Saver(tmp_path / "b", "best", monitor="val_loss")
    trainer = fit(Recorder(store, "lit"), best, worst)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    winner = store.history("lit").best(1)[0]
    expected = {
        "a/best.ckpt": (1, 4, {"late": 0}),
        "b/best.ckpt": (winner.epoch, winner.step, {"val_loss": winner.metrics["val_loss"]}),
        "after.ckpt": (3, 12, {}),
    }
    for name, details in expected.items():
        with formats.read(tmp_path / name) as saved:
            assert (saved.epoch, saved.step, saved.metrics) == details


@pytest.mark.parametrize("name", [None, "{step}-{val_loss:.4f}"])
def test_a_file_saved_between_validations_does_not_get_the_last_ones_score(store, tmp_path, name):
    options = {"monitor": "val_loss", "save_top_k": -1, "every_n_train_steps": 2}
    logger = pl.loggers.CSVLogger(tmp_path / "logs")
    trainer = pl.Trainer(
        max_epochs=3,
        callbacks=[Saver(tmp_path / "in", name, **options)],
        **QUIET | {"logger": logger},
    )
    trainer.fit(Lit(), loader(32), loader(16, seed=1))
    store.import_(tmp_path / "in", metrics=Path(logger.log_dir, "metrics.csv"))
    assert [c.step for c in store.history() if "val_loss" not in c.metrics] == [6, 10]
    assert_losses_reproduce(store.history())


def test_a_file_of_an_epoch_without_validation_does_not_get_the_last_score(store, tmp_path):
    saver = Saver(tmp_path / "in", monitor="val_loss", save_top_k=-1, save_on_train_epoch_end=True)
    fit(saver, epochs=5, check_val_every_n_epoch=2)
    store.import_(tmp_path / "in")
    assert [c.epoch for c in store.history() if "val_loss" in c.metrics] == [2, 4]
    assert_losses_reproduce(store.history())


def test_a_zero_in_a_name_for_a_metric_not_yet_logged_does_not_rank_best(store, tmp_path):
    fit(
        Saver(
            tmp_path / "saved",
            "{epoch}-{val_loss:.3f}",
            save_top_k=-1,
            save_on_train_epoch_end=True,
        ),
        check_val_every_n_epoch=2,
    )
    assert (tmp_path / "saved" / "epoch=0-val_loss=0.000.ckpt").exists()
    store.import_(tmp_path / "saved", run="lit")
    assert store.history("lit").best(1)[0].epoch != 1


@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_ckpt_record_stores_each_checkpoint_of_two_processes_once(store, loopback, strategy):
    root = Path(__file__).parents[2]
    command = [
        sys.executable,
        "-m",
        "ckptstore",
        "record",
        "--store",
        store.location,
        "--save-validation",
        "--",
    ]
    command += [sys.executable, root / "tests/torch/lit.py", strategy]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(root)}, check=True, timeout=600)
    assert [run.name for run in store.runs()] == ["lit"]
    history = store.history("lit")
    assert places(history) == [(1, 2), (2, 4), (3, 6)]
    assert len(history[0].validation["y"]) == 16
    assert_losses_reproduce(history)


SCALED = """
import lightning.pytorch as pl
import torch

class Scaled(pl.LightningModule):
    def __init__(self, width, scale=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, width)

    def forward(self, x):
        return self.layer(x) * self.hparams.scale

class Configured(Scaled):
    def __init__(self, config):
        super(Scaled, self).__init__()
        self.save_hyperparameters(config)
        self.layer = torch.nn.Linear(2, config["width"])

class Annotated(Scaled):
    def __init__(self, width: OnlyForTypeCheckers, scale=1.0):
        super(Scaled, self).__init__()
        self.hparams.update(width=width, scale=scale)
        self.layer = torch.nn.Linear(2, width)
"""


@pytest.mark.parametrize("name", ["Scaled", "Configured", "Annotated"])
def test_a_class_is_built_with_the_recorded_hyperparameters(store, tmp_path, name):
    (tmp_path / "scaled.py").write_text(SCALED)
    factory = f"{tmp_path}/scaled.py:{name}"
    build, x = load_function(factory), np.ones((1, 2), "float32")
    for run, scale in (("number", 5.0), ("object", object())):
        settings = {"width": 3, "scale": scale}
        model = build(settings) if name == "Configured" else build(**settings)
        with store.record(run) as recording:
            recording.add(model)
        recipe = store.ensemble("swa", run, k=1, model=factory)
        if run == "number":
            assert np.array_equal(recipe.predict(x), model(torch.from_numpy(x)).detach())
        else:
            with pytest.raises(CkptError, match="objects that are not stored"):
                recipe.predict(x)
