"""Every other command, at a usual size and at ten times that."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from safetensors.numpy import save_file

import ckptstore
from benchmarks.harness import CKPT, Row, against, measured, race, run, shown, sync
from benchmarks.inputs import MODELS, Model
from ckptstore.keras import Recorder

_JOB = "Ten times the work: the larger against the smaller"


def rows(scratch: Path, names: list[str]) -> Iterator[Row]:
    folder = scratch / "commands"
    for measure in (_upkeep, _prediction):
        results = []
        for scale in (1, 10):
            folder.mkdir()
            results.append(
                {case: measured([*CKPT, *words]) for case, words in measure(folder, scale)}
            )
            shutil.rmtree(folder)
        for case, (taken, peak) in results[1].items():
            usual, usual_peak = results[0][case]
            small = f"{shown(usual)}, {usual_peak:.0f} MiB"
            yield Row(_JOB, case, f"{shown(taken)}, {peak:.0f} MiB", small, 10 * usual / taken, 1)
    for name in (name for name in names if name in ("resnet", "huge", "untuned")):
        yield from _importing(MODELS[name], folder)


def _files(model: Model, folder: Path, count: int) -> Path:
    (folder / "files").mkdir(parents=True)
    for number, weights in enumerate(model.checkpoints(count), 1):
        save_file(weights, folder / "files" / f"epoch-{number}.safetensors")
    sync(folder / "files")
    return folder / "files"


def _upkeep(folder: Path, scale: int) -> Iterator[tuple[str, list]]:
    """Ten checkpoints of 10 MB, and of 100 MB."""
    files = _files(Model("", np.float32, MODELS["cifar"].shapes * scale), folder, 10)
    store = ["--store", folder / "store"]
    yield "import", ["import", files, "--run", "run", *store]
    yield "export", ["export", "run:last", "-o", folder / "out.safetensors", *store]
    yield "verify", ["verify", *store]
    yield "copy", ["copy", "run", "--to", folder / "other", *store]
    yield "prune", ["prune", "--keep", "last=2", "--yes", "--store", folder / "other"]
    yield "compact", ["compact", *store]
    yield "verify, compacted", ["verify", *store]
    yield "ensemble, compacted", ["ensemble", "-s", "swa", "-o", folder / "out.npz", *store]
    yield "copy, compacted", ["copy", "run", "--to", folder / "third", *store]
    yield "prune, compacted", ["prune", "--keep", "last=8", "--yes", *store]


def _prediction(folder: Path, scale: int) -> Iterator[tuple[str, list]]:
    """5,000 samples, and 50,000."""
    store = ["--store", folder / "store"]
    _, (x, y) = trained(folder / "store", 5000 * scale)
    np.savez(folder / "data.npz", x=x, y=y)
    yield (
        "predict",
        ["predict", "-s", "ce", "--input", folder / "data.npz", "-o", folder / "p.npy", *store],
    )
    yield "compare", ["compare", "--data", folder / "data.npz", *store]
    yield "compare, again", ["compare", "--data", folder / "data.npz", *store]


def trained(store: Path, samples: int, width: int = 256) -> tuple[keras.Model, tuple]:
    """Record 15 epochs of a small classifier. Returns it, and validation data."""
    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(2000 + samples, 64)).astype(np.float32)
    y = (x[:, :10] + np.random.normal(size=(len(x), 10))).argmax(axis=1)
    hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.05 / width), "sparse_categorical_crossentropy")
    data = (x[2000:], y[2000:])
    settings = {"batch_size": 200, "validation_batch_size": 1000, "epochs": 15, "verbose": 0}
    model.fit(x[:2000], y[:2000], validation_data=data, callbacks=[Recorder(store)], **settings)
    return model, data


def _importing(model: Model, folder: Path) -> Iterator[Row]:
    count = max(2, int(1e9 // model.nbytes))
    files, target = _files(model, folder, count), folder / "target"
    command = [*CKPT, "import", files, "--store", target]

    def copy() -> None:
        subprocess.run(["cp", "-r", "--reflink=never", files, target], check=True)
        sync(target)

    contenders = {"ours": lambda: run(command), "cp and sync": copy}
    times = race(contenders, 3, lambda _: shutil.rmtree(target, ignore_errors=True), warm_up=False)
    shutil.rmtree(target)
    peak = measured(command)[1]
    assert len(ckptstore.open(target).history()) == count
    yield against("Import", f"{model}, {count} files, in {peak:.0f} MiB", times, 0.5)
    shutil.rmtree(folder)
