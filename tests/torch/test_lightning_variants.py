"""Less usual modules, loaders and stores, none of which may end or mislabel a training."""

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Sampler, TensorDataset, default_collate

pl = pytest.importorskip("lightning.pytorch")

from ckptstore import Average, StorageError  # noqa: E402
from ckptstore.data import open_data  # noqa: E402
from ckptstore.lightning import Recorder  # noqa: E402
from tests.torch.helpers import assert_same, fail_to_open, loader, places, samples  # noqa: E402
from tests.torch.lit import QUIET, Lit  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(recorder, model=None, validation=None, epochs=2, **options):
    trainer = pl.Trainer(
        max_epochs=epochs, callbacks=[recorder], enable_checkpointing=False, **QUIET, **options
    )
    trainer.fit(model or Lit(), loader(32), validation)


def test_quantization_aware_training_is_recorded_and_restored(store):
    from torch.ao import quantization

    def build():
        model = Lit()
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version=0)
        return quantization.prepare_qat(model, inplace=True)

    fit(Recorder(store, "qat"), model=(trained := build()))
    Average(store.history("qat")[-1:]).load_into(fresh := build())
    assert any(key.endswith("min_val") and value.ndim for key, value in fresh.state_dict().items())
    assert_same(fresh.state_dict(), trained.state_dict())


def test_lazy_layers_are_recorded_once_they_have_shapes(store):
    (model := Lit()).net = torch.nn.LazyLinear(3)
    fit(Recorder(store), model)
    assert places(store.history()) == [(1, 4), (2, 8)]
    assert (store.history()[-1].weights["net.weight"] == model.net.weight.detach().numpy()).all()


@pytest.mark.parametrize("wrapped", [False, True])
def test_manual_optimization(store, wrapped):
    class Manual(Lit):
        def training_step(self, batch, index):
            optimizer = self.optimizers(use_pl_optimizer=wrapped)
            self.manual_backward(super().training_step(batch, index))
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()

    (model := Manual()).automatic_optimization = False
    for _ in range(2):
        fit(Recorder(store), model, loader(16, seed=1))
    history = store.history()
    assert places(history) == [(epoch, epoch * (2 if wrapped else 4)) for epoch in (1, 2, 3, 4)]
    assert all("val_loss" in checkpoint.metrics for checkpoint in history)


@pytest.mark.parametrize(("times", "kept"), [(1, [1, 2]), (2, [2]), (9, [])])
def test_a_store_that_fails_as_training_starts_is_tried_again(store, monkeypatch, times, kept):
    fail_to_open(monkeypatch, times)
    with pytest.raises(StorageError, match="the disk is full"):
        fit(Recorder(store), model := Lit(), loader(16, seed=1))
    assert model.trainer.global_step == 8
    found = [checkpoint for run in store.runs() for checkpoint in run.history]
    assert places(found) == [(epoch, 4 * epoch) for epoch in kept]
    assert all("val_loss" in checkpoint.metrics for checkpoint in found)


class Unlisted(Sampler):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)

    def __len__(self):
        return len(self.rows)


SPLITS = {
    "list": lambda rows: {"sampler": list(rows), "batch_size": 4},
    "tensor": lambda rows: {"sampler": torch.tensor(rows), "batch_size": 4},
    "batch sampler": lambda rows: {"batch_sampler": BatchSampler(rows, 4, False)},
    "batches": lambda rows: {"batch_sampler": [list(rows[:4]), list(rows[4:])]},
    "unlisted": lambda rows: {"sampler": Unlisted(rows), "batch_size": 4},
}


@pytest.mark.parametrize("split", SPLITS)
def test_only_the_rows_that_a_sampler_takes_are_the_validation_data(store, split):
    x, y = samples(32)
    for name, rows in {"a": range(8), "b": range(8, 16), "c": range(8)}.items():
        validation = DataLoader(TensorDataset(x, y), **SPLITS[split](rows))
        fit(Recorder(store, name, save_validation=True), None, validation, epochs=1)
    assert store.history("a", "c").one_pool and not store.history("a", "b").one_pool
    saved = store.checkpoint("b:last").validation
    assert saved is None if split == "unlisted" else (saved["x"] == x[8:16].numpy()).all()


@pytest.mark.parametrize("imported", [False, True])
def test_secrets_among_the_hyperparameters_are_not_stored(store, tmp_path, capsys, imported):
    plain = {"pad_token": "<pad>", "sort_key": "length", "password": None, "auth": "none"}
    plain |= {"prompt": "Answer key: {x}", "argv": ["--no-password", "--fast"]}
    plain |= {"low_pass": "cheby", "account_key": "account_id", "rule": "pass: all green"}
    secret = {
        "token": "hf_" + "hunter2" * 4,
        "db": {"password": "hunter2", "user": "ada"},
        "wandb_key": "0hunter2" * 5,
        "mirrors": ["https://ada:hunter2@host/x"],
        "connection_string": "AccountName=a;AccountKey=hunter2==;EndpointSuffix=b",
        "db_pass": "hunter2",
        "proxy_auth": "ada:hunter2",
        "credentials": "ada:hunter2",
        "dsn": "host=db user=ada password=hunter2",
        "command": ["--api-key", "hunter2"],
    }
    (model := Lit()).hparams.update(plain | secret)
    fit(Recorder(store if not imported else tmp_path / "other"), model, epochs=1)
    if imported:
        model.trainer.save_checkpoint(tmp_path / "in" / "last.ckpt")
        store.import_(tmp_path / "in")
    files = (path for path in (tmp_path / "store").rglob("*") if path.is_file())
    assert not any(b"hunter2" in path.read_bytes() for path in files)
    exported = torch.load(store.export(":last", tmp_path / "out.ckpt"))["hyper_parameters"]
    assert exported.items() >= plain.items() and exported["db"]["user"] == "ada"
    assert "wandb_key" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_row_number_is_no_sample_weight(store, dtype):
    rows = TensorDataset(*samples(16), torch.arange(16, dtype=dtype))
    fit(Recorder(store, save_validation=True), None, DataLoader(rows, 8), epochs=1)
    assert ("sample_weight" in store.history()[0].validation) == dtype.is_floating_point
    for collate in (list, tuple, lambda batch: [part.numpy() for part in batch]):
        batches = DataLoader(rows, 8, collate_fn=lambda x, f=collate: f(default_collate(x)))
        assert (open_data(batches).targets().sample_weight is None) == (dtype == torch.int64)
