"""Finding files, placing them, and joining the log."""

import json

import numpy as np
import pytest
import safetensors.numpy

from ckptstore.errors import CkptError
from ckptstore.importing.names import read_name
from tests.importing.helpers import KERAS, LOSSES, log, seen, series, write


@pytest.mark.parametrize(
    ("name", "epoch", "step", "metrics", "counters"),
    [
        ("epoch=3-step=400-val_loss=0.12-v1.ckpt", 3, 400, {"val_loss": "0.12"}, (1,)),
        ("m_epoch=03_val_acc=0.9_lr=1e-05.ckpt", 3, None, {"val_acc": "0.9", "lr": "1e-05"}, ()),
        ("epoch=1-val_loss=-1.50.ckpt", 1, None, {"val_loss": "-1.50"}, ()),
        ("ep004-loss1.250-val_loss0.310.h5", 4, None, {"loss": "1.250", "val_loss": "0.310"}, ()),
        ("cnn_epoch_07_val_accuracy_0.91.keras", 7, None, {"val_accuracy": "0.91"}, ()),
        ("e5-val-loss-0.25.npz", 5, None, {"val_loss": "0.25"}, ()),
        ("weights.04-0.31.hdf5", None, None, {}, (4,)),
        ("resnet50_global_step1000.safetensors", None, 1000, {}, (50,)),
        ("deep5_vit16.pt", None, None, {}, (5, 16)),
        ("epoch_9/model.pt", 9, None, {}, ()),
        ("epoch_9_val_loss_0.682/model.pt", 9, None, {"val_loss": "0.682"}, ()),
        ("checkpoint-500/unet/model.safetensors", None, None, {}, (500,)),
        ("best_model_12_val_acc=0.9.pt", None, None, {"val_acc": "0.9"}, (12,)),
        ("epoch=1-val_top_5_acc=0.9.ckpt", 1, None, {"val_top_5_acc": "0.9"}, ()),
    ],
)
def test_what_a_name_tells(tmp_path, name, epoch, step, metrics, counters):
    found = read_name(tmp_path / name)
    assert (found.epoch, found.step, found.metrics) == (epoch, step, metrics)
    assert (found.counters, found.home) == (counters, tmp_path)


@pytest.mark.parametrize(
    ("pattern", "numbers", "first", "expected"),
    [
        (KERAS, [2, 3], 0, [(2, 2, 0.5), (3, 3, 0.7)]),
        (KERAS, [1, 2, 3, 4], 1, [(1, 1, 0.9), (2, 2, 0.5), (3, 3, 0.7), (4, 4, 0.8)]),
        (KERAS, [0, 1, 2, 3], 0, [(1, 0, 0.9), (2, 1, 0.5), (3, 2, 0.7), (4, 3, 0.8)]),
        (KERAS, [0, 2, 4], 0, [(0, 0, None), (2, 2, 0.5), (4, 4, 0.8)]),
        (KERAS, [11, 12], 10, [(11, 11, 0.9), (12, 12, 0.5)]),
        ("resnet50_{}.npz", [0, 2], 0, [(1, 0, 0.9), (3, 2, 0.7)]),
        ("epoch{}.npz", [2, 4], 0, [(2, 2, 0.5), (4, 4, 0.8)]),
        ("epoch{}.npz", [2, 3], 1, [(2, 2, 0.5), (3, 3, 0.7)]),
        ("epoch{}-val_loss=0.70.npz", [2], 0, [(3, 2, 0.7)]),
        ("w.{}-0.50.npz", [2], 0, [(2, 2, 0.5)]),
    ],
)
def test_epoch_numbering(store, tmp_path, pattern, numbers, first, expected):
    folder = series(tmp_path / "run", pattern, numbers)
    store.import_(folder, metrics=log(folder / "log.csv", LOSSES, first))
    assert seen(store, "run") == expected


def test_an_unclear_numbering_is_refused_until_it_is_settled(store, tmp_path):
    folder = series(tmp_path / "run", "epoch{}.npz", [1, 2])
    metrics = log(tmp_path / "log.csv", LOSSES)
    with pytest.raises(CkptError, match="--epoch-offset 1 if it is epoch 1"):
        store.import_(folder, metrics=metrics)
    assert not (tmp_path / "store").exists()
    store.import_(folder, metrics=metrics, epoch_offset=0)
    assert seen(store) == [(2, 1, 0.5), (3, 2, 0.7)]


@pytest.mark.parametrize(
    ("names", "text", "message"),
    [
        (["m-01"], "epoch,val_loss\n0,0.5\n1,0.4\n0,0.7", "both line 2 of log.csv and line 4"),
        (["m-01"], "epoch,step,test_loss\n0,9,0.5\n0,9,0.7", "differ in test_loss"),
        (["m-01-val_loss=0.10"], "epoch,val_loss\n0,0.5", "0.10 in its name, but 0.5"),
        (["m-09"], "epoch,val_loss\n0,0.5", "no row of the log"),
        (["a", "b"], "epoch,val_loss\n0,0.5", "no row of the log"),
        (["ep1_batch5", "ep1_batch9"], "epoch,val_loss\n0,0.5", "from one epoch"),
        (["g-01", "g-02", "d-01", "d-02"], None, "both epoch 1, and their weights differ"),
        (["m-1-7", "m-2-8"], None, "several numbers vary"),
        (["fold0-epoch1", "fold1-epoch2"], None, "several trainings: fold0, fold1"),
        (["a/epoch1", "b/epoch2"], None, "several trainings"),
    ],
)
def test_an_ambiguous_join_stores_nothing(store, tmp_path, names, text, message):
    for value, name in enumerate(names):
        write(tmp_path / "run" / f"{name}.weights.h5", value)
    (tmp_path / "log.csv").write_text(text or "")
    with pytest.raises(CkptError, match=message):
        store.import_(tmp_path / "run", metrics=text and tmp_path / "log.csv")
    assert not (tmp_path / "store").exists()


def test_one_bad_file_stores_nothing(store, tmp_path):
    folder = series(tmp_path / "run", KERAS, [1, 2])
    (folder / KERAS.format(3)).write_bytes(b"half")
    with pytest.raises(CkptError, match=r"cannot read .*model-03"):
        store.import_(folder)
    assert store.runs() == []


def test_different_models_are_not_one_run(store, tmp_path):
    paths = [write(tmp_path / f"m{n}.npz", n, key=f"part{n}") for n in (1, 2)]
    with pytest.raises(CkptError, match="hold different tensors"):
        store.import_(*paths)


def test_a_folder_named_for_a_stage_of_a_pipeline_is_no_step(store, tmp_path):
    for value, name in enumerate(("best", "last")):
        write(tmp_path / "step1_pretraining" / f"{name}.npz", value)
    assert store.import_(tmp_path / "step1_pretraining").count("new") == 2


def test_files_without_numbers(store, tmp_path, capsys):
    paths = [write(tmp_path / "soup" / f"{name}.npz", v) for v, name in enumerate("cab")]
    store.import_(*paths[:2])
    store.import_(*paths)
    assert seen(store, "soup") == [(1, 0, None), (2, 1, None), (3, 2, None)]

    folder = series(tmp_path / "run", KERAS, [1])
    write(folder / "best.weights.h5", 1)
    assert len(store.import_(folder).checkpoints) == 1
    assert "left out best.weights.h5" in capsys.readouterr().err


def test_wrapper_prefixes_on_some_files(store, tmp_path):
    keys = ["a.w", "module.a.w", "_orig_mod.module.a.w", "module._orig_mod.a.w", "a._orig_mod.w"]
    for number, key in enumerate(keys, 1):
        write(tmp_path / "run" / f"epoch{number}.npz", number, key)
    store.import_(tmp_path / "run")
    assert [list(c.weights) for c in store.history()] == [["a.w"]] * 5


def test_a_glob_of_shards_is_one_checkpoint(store, tmp_path):
    names = {key: f"step5-0000{n}-of-00002.safetensors" for n, key in enumerate("ab", 1)}
    for key, name in names.items():
        safetensors.numpy.save_file({key: np.ones(2)}, tmp_path / name)
    with pytest.raises(CkptError, match="one shard"):
        store.import_(tmp_path / "*.safetensors")
    (tmp_path / "step5.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    store.import_(tmp_path / "*.safetensors")
    assert [(c.step, list(c.weights)) for c in store.history()] == [(5, ["a", "b"])]


def test_a_trainer_state_joins_by_step(store, tmp_path):
    folder = series(tmp_path / "run", "step-{}.npz", [10, 20])
    entries = [{"step": 10, "epoch": 0.5, "loss": 2}, {"step": 10, "eval_loss": 0.4}]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": entries}))
    store.import_(folder, metrics=folder / "trainer_state.json")
    assert [c.metrics for c in store.history()] == [{"loss": 2, "eval_loss": 0.4}, {}]


def test_the_command_prints_the_join(ckpt, store, tmp_path):
    log(series(tmp_path / "run", KERAS, [1, 2]) / "log.csv", LOSSES)
    assert "--metrics run/log.csv" in ckpt("import", "run", "--dry-run").stderr
    assert store.runs() == []
    lines = ckpt("import", "run/*", "--metrics", "run/log.csv", "--run", "cnn").stdout.splitlines()
    assert lines[2].split() == ["model-02.weights.h5", "2", "0.5000", "new"]
    assert lines[-1] == "Added 2 checkpoints to run 'cnn'."
    assert json.loads(ckpt("import", "run", "--run", "cnn", "--json").stdout)["added"] == 0
    assert "nothing matches" in ckpt("import", "nowhere", code=1).stderr
    assert "no format" in ckpt("import", "run/log.csv", code=1).stderr
