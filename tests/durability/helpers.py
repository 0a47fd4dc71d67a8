"""Checkpoints that say what they should hold, and ways to get between a store and its storage."""

import os
import traceback
from functools import cache
from pathlib import Path

import numpy as np

import ckptstore
from ckptstore.archive.root import open_storage
from ckptstore.errors import StorageError

WRITES = ("prepare", "put", "publish", "sync", "delete")
OPERATIONS = ("get", "read", "read_into", "exists", "children", "documents", "walk", *WRITES)


@cache
def weights(seed):
    """The first tensor never changes, so that later checkpoints lean on an earlier pack."""
    return {
        "frozen": np.random.default_rng(0).normal(size=300).astype("f4"),
        "head": np.random.default_rng([1, seed]).normal(size=(10, 8)).astype("f4"),
    }


def add(run, epoch, seed=None, loss=None):
    seed = epoch if seed is None else seed
    loss = 1 / epoch if loss is None else loss
    run.add(weights(seed), epoch=epoch, metrics={"val_loss": loss, "seed": seed})


def record(store, epochs, name="run", offset=0, losses=None, **options):
    """Each checkpoint's seed is its epoch plus `offset`."""
    with store.record(name, **options) as run:
        for number, epoch in enumerate(epochs):
            add(run, epoch, epoch + offset, losses and losses[number])
    return store


def seed_of(checkpoint):
    """Its seed, once its weights have proved to be those of that seed, bit for bit."""
    seed = int(checkpoint.metrics["seed"])
    found = checkpoint.weights.load()
    assert {n: (a.shape, a.tobytes()) for n, a in found.items()} == {
        n: (a.shape, a.tobytes()) for n, a in weights(seed).items()
    }
    return seed


def seeds(store, name="run"):
    """The run's checked history, seen afresh. Empty if there is no such run."""
    runs = [run for run in ckptstore.open(store.location).runs() if run.name == name]
    assert all(run.state != "damaged" for run in runs)
    return [seed_of(checkpoint) for run in runs for checkpoint in run.history]


def assert_sound(store, tidy=False):
    report = store.verify()
    assert not report.damage
    assert not (tidy and report.notes)


def keys(store, folder="archive.zarr"):
    return sorted(entry.key for entry in open_storage(store.location).walk(folder))


def size(store, folder="archive.zarr"):
    return sum(entry.size for entry in open_storage(store.location).walk(folder))


def contents(folder):
    """Every file's bytes, and None for every folder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


def find(store, pattern):
    [path] = Path(store.location, "archive.zarr").glob(pattern)
    return path


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 4
    path.write_bytes(data)


def intercepted(location, hook, operations=OPERATIONS):
    """The store, with `hook(operation, arguments, proceed)` standing in for each operation."""
    store = ckptstore.open(location)
    storage = store._archive.storage

    def wrap(name, real):
        return lambda *arguments: hook(name, arguments, lambda: real(*arguments))

    for name in operations:
        setattr(storage, name, wrap(name, getattr(storage, name)))
    return store


def interposed(location, operation, ending, action):
    """The store, with `action` run just before the first such operation on a key so ending."""
    pending = [action]

    def hook(name, arguments, proceed):
        if pending and arguments[0].endswith(ending):
            pending.pop()()
        return proceed()

    return intercepted(location, hook, [operation])


def failing(location, after):
    """The store, with storage that takes `after` writes and then no more."""
    left = [after]

    def hook(name, arguments, proceed):
        left[0] -= 1
        if left[0] < 0:
            raise StorageError("the storage has gone.")
        return proceed()

    return intercepted(location, hook, WRITES)


def fork(function, *arguments):
    """Run a function in a child process, which exits with 0 only if it returns."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        function(*arguments)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
