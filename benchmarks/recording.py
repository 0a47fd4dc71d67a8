"""Saving and restoring a Keras model, beside ModelCheckpoint, Orbax and raw files."""

import gc
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import keras
import numpy as np

import ckptstore
from benchmarks.harness import Row, Times, against, apart, race, seconds, sync
from benchmarks.inputs import MODELS
from benchmarks.keras_models import build
from benchmarks.limits import raw_write, read_through
from ckptstore.alignment import aligned
from ckptstore.keras import Recorder

_EPOCHS = 8
_HOOKS = ("on_epoch_begin", "on_train_batch_begin", "on_train_batch_end", "on_epoch_end")


def orbax(folder: Path, background: bool) -> keras.callbacks.Callback:
    return keras.callbacks.OrbaxCheckpoint(
        str(folder), max_to_keep=1000, save_on_background=background, save_weights_only=True
    )


def rows(scratch: Path, names: list[str]) -> Iterator[Row]:
    for name in names:
        for job in (_training, _saving):
            yield from apart(_measure, job, name, scratch / "recording")


def _measure(job: Callable[..., Iterator[Row]], name: str, folder: Path) -> list[Row]:
    found = list(job(name, folder))
    shutil.rmtree(folder)
    return found


def _is_slow(arrays: list[np.ndarray]) -> bool:
    """Whether the peers take seconds over each checkpoint."""
    return len(arrays) > 1000 or sum(array.nbytes for array in arrays) > 1e9


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    _settle()


def _settle() -> None:
    gc.collect()  # earlier turns leave whole copies of the model in garbage
    os.sync()


def _training(name: str, folder: Path) -> Iterator[Row]:
    """Epochs of one step, and then a pause such as a GPU's work leaves the processor."""
    case, (model, batch) = str(MODELS[name]), build(name)
    callbacks = {
        "nothing": keras.callbacks.Callback,
        "ours": lambda: Recorder(folder / "store"),
        "ModelCheckpoint": lambda: keras.callbacks.ModelCheckpoint(
            str(folder / "{epoch}.weights.h5"), save_weights_only=True
        ),
        "Orbax": lambda: orbax(folder / "orbax", background=True),
    }
    model.fit(*batch, verbose=0)
    arrays = model.get_weights()
    nbytes, copies = sum(array.nbytes for array in arrays), [array.copy() for array in arrays]
    idle, epochs = 0.2 + nbytes / 4e8, 3 if _is_slow(arrays) else _EPOCHS
    least: Times = {"copy": [], "raw write": []}
    pause = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: time.sleep(idle))
    blocked: Times = {name: [] for name in callbacks if name != "nothing"}
    added: Times = {name: [] for name in callbacks}
    for _ in range(3):
        for name in blocked:
            _empty(folder)
            spent = _time_hooks(callback := callbacks[name]())
            model.fit(*batch, epochs=min(4, epochs), callbacks=[pause, callback], verbose=0)
            blocked[name].append(median(spent[1:]))
        least["copy"].append(seconds(lambda: list(map(np.copyto, copies, arrays, strict=True))))
        least["raw write"].append(seconds(lambda: raw_write(folder / "raw", arrays)))
        # No pause here: background work competes with the training for the processor.
        for name, make in callbacks.items():
            _empty(folder)
            start = time.perf_counter()
            model.fit(*batch, epochs=epochs, callbacks=[make()], verbose=0)
            if name in ("ModelCheckpoint", "Orbax"):
                sync(folder)
            added[name].append(time.perf_counter() - start)
    bare = median(added.pop("nothing"))
    added = {name: [(taken - bare) / epochs for taken in times] for name, times in added.items()}
    for peer, goal in (("ModelCheckpoint", 10), ("Orbax", 2)):
        row = against("Training blocked by a checkpoint", case, blocked, goal, peer)
        yield row.beside(blocked | least, "copy", peer)
    row = against("Time added to a whole `fit`, for each checkpoint", case, added, 2)
    yield row.beside(added | least, "raw write", "ModelCheckpoint", "Orbax")


def _time_hooks(callback: keras.callbacks.Callback) -> list[float]:
    """A list that gains, each epoch, the time spent in the callback."""
    spent: list[float] = []

    def timed(name: str, hook):
        def call(*args, **kwargs):
            if name == "on_epoch_begin":
                spent.append(0)
            spent[-1] += seconds(lambda: hook(*args, **kwargs))

        return call

    for name in _HOOKS:
        setattr(callback, name, timed(name, getattr(callback, name)))
    return spent


def _saving(name: str, folder: Path) -> Iterator[Row]:
    case, large = str(MODELS[name]), MODELS[name].nbytes >= 1e8
    model, batch = build(name)
    model.fit(*batch, verbose=0)
    _empty(folder)
    store, saver = ckptstore.open(folder / "store"), orbax(folder / "orbax", background=False)
    saver.set_model(model)
    arrays, steps = model.get_weights(), iter(range(1000))

    def change(contender: str) -> None:
        if contender == "ours":  # or there would be nothing new to store
            for variable in model.weights:
                variable.assign(variable + 1e-3)
            arrays[:] = model.get_weights()
        _settle()

    def with_orbax() -> None:
        saver.on_epoch_end(step := next(steps))
        sync(folder / "orbax" / str(step))

    def raw() -> None:
        raw_write(folder / "raw", arrays)

    with store.record("run") as run:
        contenders = {
            "ours": lambda: (run.add(model), run.flush()),
            "Orbax": with_orbax,
            "raw write and fsync": raw,
        }

        def before(contender: str) -> None:
            (folder / "raw").unlink(missing_ok=True)
            change(contender)

        times = race(contenders, 3 if _is_slow(arrays) else 7, before)
    raw()
    job = "Checkpoint durably on disk"
    yield against(job, case, times, 2, "Orbax")
    yield against(job, case, times, 0.7 if large else None, "raw write and fsync")

    def read_and_assign() -> None:
        with (folder / "raw").open("rb", buffering=0) as file:
            for variable in model.weights:
                # Some AMD processors copy five times slower into memory that starts 16 bytes
                # into a page, as NumPy's large arrays do.
                array = aligned(math.prod(variable.shape), np.dtype(variable.dtype))
                file.readinto(array.view(np.uint8))
                variable.assign(array.reshape(variable.shape))

    model.save_weights(folder / "last.weights.h5")
    contenders = {
        "load_weights": lambda: model.load_weights(folder / "last.weights.h5"),
        "Orbax": lambda: model.load_weights(str(folder / "orbax")),
        "raw read and assign": read_and_assign,
        "ours": lambda: ckptstore.Average(store.history("run").last()).load_into(model),
    }
    store.prune("last=1", "run")
    files = {
        "load_weights": [folder / "last.weights.h5"],
        "Orbax": [folder / "orbax" / str(next(steps) - 1)],
        "raw read and assign": [folder / "raw"],
        "ours": [folder / "store"],
    }
    # Some systems drop idle pages, so each contender's files are read just before its turn.
    rounds = 3 if _is_slow(arrays) else 5
    times = race(contenders, rounds, lambda name: read_through(files[name], direct=False))
    for restore in contenders.values():
        model.set_weights([np.zeros_like(array) for array in arrays])
        restore()
        assert all(map(np.array_equal, model.get_weights(), arrays, strict=True))
    job = "Restore into a Keras model"
    peers = against(job, case, times, 2, "load_weights", "Orbax")
    bare = against(job, case, times, 0.7, "raw read and assign")
    nearer = max(peers, bare, key=lambda row: row.ratio / row.goal)  # either goal will do
    yield from (row if row is nearer else replace(row, goal=None) for row in (peers, bare))
