"""Whole commands, start-up included."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

import ckptstore
from benchmarks.harness import CKPT, Row, against, apart, measured, memory_row, race, run, sync
from benchmarks.inputs import MODELS
from benchmarks.keras_models import build

_COMPARED = 1 << 22  # elements at a time: the comparison takes many times their memory


def rows(scratch: Path, names: list[str]) -> Iterator[Row]:
    for name in names:
        yield from _ensemble(name, scratch / "process")
        shutil.rmtree(scratch / "process")


def _ensemble(name: str, folder: Path) -> Iterator[Row]:
    k = 2 if name == "huge" else 5
    files = [folder / "0.keras", *(folder / f"{number}.weights.h5" for number in range(1, k))]
    apart(_save, name, folder, files)
    ours, theirs = folder / "ours.keras", folder / "theirs.keras"
    command = [*CKPT, "ensemble", "-s", "cs", "--store", folder / "store", "-o", ours]
    script = [sys.executable, "-m", "benchmarks.keras_models", theirs, *files]
    case = f"{MODELS[name]}, k={k}"
    yield memory_row(f"{case}, to .keras", measured(command)[1])
    contenders = {
        "ours": lambda: run(command),
        "a Keras script": lambda: (run(script), sync(theirs)),
    }
    outputs = dict(zip(contenders, (ours, theirs), strict=True))
    times = race(contenders, 3, lambda who: outputs[who].unlink(missing_ok=True), warm_up=False)
    goal = 10 if name == "cifar" else 5
    yield against("`ckpt ensemble -o m.keras`, whole process", case, times, goal)
    apart(_check, ours, theirs)


def _save(name: str, folder: Path, files: list[Path]) -> None:
    model, _ = build(name)
    with ckptstore.open(folder / "store").record("run") as recording:
        for number, path in enumerate(files):
            for variable in model.weights:
                variable.assign(variable + 0.01)
            recording.add(model, metrics={"val_loss": number})
            (model.save_weights if number else model.save)(path)
    sync(folder)


def _check(ours: Path, theirs: Path) -> None:
    model = keras.saving.load_model(ours)
    found = model.get_weights()
    model.load_weights(theirs)
    for a, b in zip(found, model.get_weights(), strict=True):
        for at in range(0, a.size, _COMPARED):
            mine, other = (x.reshape(-1)[at : at + _COMPARED].astype("f4") for x in (a, b))
            np.testing.assert_allclose(mine, other, rtol=0.01 if a.itemsize == 2 else 0)
