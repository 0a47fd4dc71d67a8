"""Importing into a run that the store has already."""

import random

import numpy as np
import pytest

from ckptstore import CkptError, StorageError
from ckptstore.archive.writer import Writer
from ckptstore.recording import Recording
from ckptstore.tensors import Arrays
from tests.importing.helpers import KERAS, LOSSES, log, seen, series, write


def values(history):
    return [checkpoint.weights["w"][0] for checkpoint in history]


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "index" not in path.name)
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_importing_again_adds_only_what_is_new(store, tmp_path):
    folder = series(tmp_path / "run", KERAS, [1, 2])
    metrics = log(folder / "log.csv", LOSSES)
    sources = snapshot(folder)
    store.import_(folder, metrics=metrics)
    stored = snapshot(tmp_path / "store")
    assert store.import_(folder, metrics=metrics).count("present") == 2
    assert store.import_(folder / "*.h5").count("present") == 2
    assert (snapshot(folder), snapshot(tmp_path / "store")) == (sources, stored)

    for path in folder.glob("*.h5"):  # rotated away
        path.unlink()
    assert store.import_(series(folder, KERAS, [3]), metrics=metrics).count("new") == 1
    assert seen(store, "run") == [(1, 1, 0.9), (2, 2, 0.5), (3, 3, 0.7)]
    assert len(store.runs()) == 1


def test_a_series_from_zero_keeps_its_numbering_without_its_first_file(store, tmp_path):
    folder = series(tmp_path / "run", "epoch{}.npz", [0, 1])
    store.import_(folder)
    assert store.import_(folder / "epoch1.npz").count("new") == 0
    store.import_(write(folder / "epoch2.npz", 2))
    assert store.import_(folder).count("new") == 0
    assert seen(store, "run") == [(1, 0, None), (2, 1, None), (3, 2, None)]


def test_metrics_that_arrive_later_reach_their_checkpoints(store, tmp_path):
    folder = series(tmp_path / "run", KERAS, [1, 2, 3])
    store.import_(folder)
    store.import_(folder, metrics=log(tmp_path / "log.csv", LOSSES[:1]))
    assert seen(store, "run") == [(1, 1, 0.9), (2, 2, None), (3, 3, None)]
    store.import_(folder / KERAS.format(2), metrics=log(tmp_path / "log.csv", LOSSES))
    assert seen(store, "run") == [(1, 1, 0.9), (2, 2, 0.5), (3, 3, None)]


def test_another_training_in_a_folder_of_the_same_name_is_another_run(store, tmp_path):
    first = series(tmp_path / "a" / "run", KERAS, [1, 2])
    store.import_(first)
    store.import_(write(tmp_path / "b" / "run" / KERAS.format(1), 7))
    store.import_(series(tmp_path / "c" / "run", KERAS, [8]))
    assert store.import_(first).count("new") == 0
    assert [len(run.history) for run in store.runs()] == [2, 1, 1]


@pytest.mark.parametrize("epochs", [(1, 2, 3), (5, 10, 15), (1, 5, 10), (10,)])
def test_training_again_in_the_same_folder_is_another_run(store, tmp_path, epochs):
    for training in (100, 200):
        for epoch in epochs:
            write(tmp_path / "run" / f"epoch_{epoch}.npz", training + epoch)
        store.import_(tmp_path / "run")
    found = [values(run.history) for run in store.runs()]
    assert found == [[training + epoch for epoch in epochs] for training in (100, 200)]


@pytest.mark.parametrize("pattern", ["model-{}.npz", "epoch_{}.npz", "step_{}.npz"])
@pytest.mark.parametrize(
    "numbers",
    [range(7), range(1, 8), range(4, 30, 5), range(100, 800, 100), [500, 1000, 1500, 1563]],
    ids=str,
)
@pytest.mark.parametrize("held", [1, 2, 99])
def test_a_growing_folder_is_stored_once_and_in_order(store, tmp_path, pattern, numbers, held):
    folder, chance = tmp_path / "run", random.Random(held)
    for count, number in enumerate(numbers):
        write(folder / pattern.format(number), number)
        if count >= held:
            (folder / pattern.format(numbers[count - held])).unlink()
        for _ in range(1 if held == 1 else chance.randint(count % 2 == 0, 2)):
            store.import_(folder)
    store.import_(folder)
    assert [values(run.history) for run in store.runs()] == [list(numbers)]


def test_a_log_that_counts_from_zero_gives_metrics_to_the_same_checkpoints(store, tmp_path):
    folder = series(tmp_path / "run", "epoch_{}.npz", [4, 9, 14])
    store.import_(folder)
    store.import_(folder, metrics=log(tmp_path / "log.csv", range(100, 115)), epoch_offset=0)
    assert seen(store, "run") == [(4, 4, 104), (9, 9, 109), (14, 14, 114)]
    assert len(store.runs()) == 1


@pytest.mark.parametrize("rotated", [(1, 3), (2, 3)])
@pytest.mark.parametrize("failing", [1, 2, 3])
@pytest.mark.parametrize("error", [KeyboardInterrupt, StorageError("the disk is full.")])
def test_an_import_that_stops_loses_no_checkpoint(
    store, tmp_path, monkeypatch, rotated, failing, error
):
    folder = series(tmp_path / "run", "epoch_{}.npz", [1, 2, 3, 4])
    store.import_(folder)
    for epoch in rotated:
        (folder / f"epoch_{epoch}.npz").unlink()
    metrics = log(tmp_path / "log.csv", [10, 20, 30, 40], first=1)
    owner, name = (Recording, "stage") if error is KeyboardInterrupt else (Writer, "draft")
    real, calls = getattr(owner, name), []

    def fail(*arguments):
        calls.append(None)
        if len(calls) == failing:
            raise error
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, CkptError)):
        patch.setattr(owner, name, fail)
        store.import_(folder, metrics=metrics)
    assert values(store.history("run")) == [1, 2, 3, 4]
    store.import_(folder, metrics=metrics)
    store.prune("last=9")
    assert seen(store, "run") == [(e, e, None if e in rotated else 10 * e) for e in (1, 2, 3, 4)]
    assert len(store.runs()) == 1 and store.verify().ok


def test_a_recorded_run_keeps_all_that_files_do_not_tell(store, tmp_path):
    def facts():
        return [
            (c.epoch, c.tag, c.cycle, c.learning_rate, c.directions, c.validated_on, *c.validation)
            for c in store.history("run")[:3]
        ]

    with store.record("run") as run:
        run.directions, run.validated_on = {"hits": "max"}, "fold"
        run.validation = Arrays({"x": np.ones(2)})
        for epoch in (1, 2):
            run.new_cycle()
            run.add({"w": np.full(3, epoch, "f4")}, epoch=epoch, learning_rate=0.1)
        run.add({"w": np.full(3, 1.5, "f4")}, tag="ema")
    recorded = facts()
    store.import_(write(tmp_path / "more" / "epoch_3.npz", 3), run="run")
    folder = series(tmp_path / "more", "epoch_{}.npz", [1, 2])
    store.import_(folder, run="run", metrics=log(tmp_path / "log.csv", [7, 8, 9], first=1))
    assert seen(store, "run") == [(1, 1, 7), (2, 2, 8), (2, 1.5, None), (3, 3, 9)]
    assert facts() == recorded
