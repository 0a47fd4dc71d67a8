"""A kill or a power cut at every step of every command that writes, and kills at random."""

import os
import random
import signal
import time
from contextlib import suppress

import numpy as np
import pytest

import ckptstore
from ckptstore.archive.root import open_storage
from ckptstore.errors import StorageError
from tests.durability.disk import Disk
from tests.durability.helpers import (
    add,
    assert_sound,
    exit_code,
    failing,
    fork,
    keys,
    record,
    seeds,
    weights,
)

KILLS = 200 if os.environ.get("CKPT_SOAK") == "1" else 20


@pytest.fixture
def root(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk"


def survivors(disk, tmp_path):
    count = 0
    for folder, promised in disk.images(tmp_path / "images"):
        count += 1
        store = ckptstore.open(folder / "store")
        if store.runs():
            assert_sound(store)
        yield store, promised
    assert count > 5


def assert_resumes(store):
    before = seeds(store)
    with store.record("run", resume=True) as run:
        add(run, (run.last_epoch or 0) + 1, seed=99)
    assert seeds(store) == [*before, 99]


def resumed(store):
    """Epochs 1 to 3, and then 2 and 3 again. Epoch 1 is the best."""
    record(store, [1, 2, 3], losses=[0.1, 0.5, 0.6])
    return record(store, [2, 3], offset=10, resume=True)


def test_writing(root, tmp_path):
    with Disk(root).watching() as disk, ckptstore.open(root / "store").record("run") as run:
        for epoch in (1, 2):
            add(run, epoch)
            run.flush()
            disk.promised = epoch
    for store, promised in survivors(disk, tmp_path):
        assert seeds(store) in ([], [1], [1, 2])[promised or 0 :]
        assert_resumes(store)
        store.prune("last=1", "run")
        assert_sound(store, tidy=True)


def test_resuming_with_keep(root, tmp_path):
    store = record(ckptstore.open(root / "store"), [1, 2, 3])
    with Disk(root).watching() as disk:
        record(store, [2], offset=10, resume=True, keep="last=1")
        disk.promised = "done"
    for store, promised in survivors(disk, tmp_path):
        assert seeds(store) in ([[12]] if promised else [[1, 2, 3], [1, 12], [12]])


def test_pruning(root, tmp_path):
    store = resumed(ckptstore.open(root / "store"))
    with Disk(root).watching() as disk:
        store.prune("best=1,lks=0")
        disk.promised = "done"
    for store, promised in survivors(disk, tmp_path):
        left = seeds(store)
        assert {1} <= set(left) <= ({1} if promised else {1, 12, 13})  # never 2 or 3 again
        store.prune("best=1,lks=0")
        assert seeds(store) == [1]
        assert_sound(store, tidy=True)


def test_removing(root, tmp_path):
    store = record(ckptstore.open(root / "store"), [1], "other")
    record(record(store, [1]), [1], offset=10, resume=True)
    with Disk(root).watching() as disk:
        store.remove("run")
    for store, _ in survivors(disk, tmp_path):
        assert seeds(store) in ([11], [])
        if seeds(store):
            store.remove("run")
        store.prune("last=1", "other")
        assert seeds(store, "other") == [1]
        assert_sound(store, tidy=True)


def test_compacting(root, tmp_path):
    store = record(ckptstore.open(root / "store"), [1, 2])
    with Disk(root).watching() as disk:
        store.compact()
    for store, _ in survivors(disk, tmp_path):
        assert seeds(store) == [1, 2]
        store.compact()
        assert [(run.compacted, run.state) for run in store.runs()] == [(True, "finished")]
        assert not [key for key in keys(store) if "-g0/" in key or "-w1-" in key]
        assert_resumes(store)


def test_pruning_a_compacted_run(root, tmp_path):
    store = record(ckptstore.open(root / "store"), [1, 2, 3])
    store.compact()
    with Disk(root).watching() as disk:
        store.prune("last=1")
    for store, _ in survivors(disk, tmp_path):
        assert {3} <= set(seeds(store)) <= {1, 2, 3}
        store.prune("last=1")
        assert seeds(store) == [3]
        assert_sound(store, tidy=True)


def test_copying(root, tmp_path, store):
    source = record(store, [1, 2])
    with Disk(root).watching() as disk:
        source.copy("run", to=root / "store")
        disk.promised = 2
    for target, promised in survivors(disk, tmp_path):
        there = seeds(target)
        assert there in ([], [1], [1, 2])[promised or 0 :]
        [result] = source.copy("run", to=target)
        assert (result.already_there, result.copied) == (len(there), 2 - len(there))
        assert seeds(target) == [1, 2]
        assert target.runs()[0].state == "finished"
        assert_sound(target, tidy=True)


@pytest.mark.parametrize("ending", [".npz", ".safetensors"])
def test_exporting(root, tmp_path, store, ending):
    from safetensors.numpy import load_file

    record(store, [1, 2])
    store.export("run:1", root / f"model{ending}")
    with Disk(root).watching() as disk:
        store.export("run:2", root / f"model{ending}")
        disk.promised = 2
    outcomes = set()
    for folder, promised in disk.images(tmp_path / "images"):
        head = (np.load if ending == ".npz" else load_file)(folder / f"model{ending}")["head"]
        [seed] = [seed for seed in (1, 2) if np.array_equal(head, weights(seed)["head"])]
        outcomes.add((promised, seed))
    assert outcomes == {(None, 1), (None, 2), (2, 2)}


def test_the_simulation_notices_a_missing_sync(root, tmp_path, monkeypatch):
    monkeypatch.setattr("ckptstore.archive.folder.Folder.sync", lambda self, folder: None)
    with pytest.raises((AssertionError, ckptstore.CkptError)):
        test_writing(root, tmp_path)


@pytest.mark.parametrize("work", ["record", "prune", "compact", "copy"])
def test_storage_that_stops_part_of_the_way(new_location, tmp_path, work):
    """For buckets above all, where each write is all or nothing."""
    source = record(ckptstore.open(tmp_path / "source"), [1, 2])
    files = open_storage(source.location)
    job, outcome = {
        "record": (lambda store: record(store, [3], resume=True), [1, 2, 3]),
        "prune": (lambda store: store.prune("last=1"), [2]),
        "compact": (lambda store: store.compact(), [1, 2]),
        "copy": (lambda store: source.copy("run", to=store), [1, 2]),
    }[work]
    for after in range(0, 200, 2 if "://" in new_location() else 5):
        store = ckptstore.open(new_location())
        if work != "copy":
            storage = open_storage(store.location)
            storage.prepare()
            for key in sorted(keys(source), key=lambda key: key.count("/")):
                storage.put(key, [files.get(key)])
        with suppress(StorageError):
            job(failing(store.location, after))
            break
        assert work == "copy" or 2 in seeds(store)
        job(store)
        assert seeds(store) == outcome
        assert_sound(store)
    assert 0 < after < 195
    assert seeds(store) == outcome


def _work_for_ever(store, mirror, report):
    while True:
        with store.record("run", resume=True) as run:
            for _ in range(3):
                add(run, (run.last_epoch or 0) + 1)
                run.flush()
                os.write(report, b"%d " % run.last_epoch)
        store.compact()
        store.copy("run", to=mirror)
        for each in (store, mirror):
            each.prune("last=3")


def test_kills_at_random_moments(store, tmp_path):
    mirror = ckptstore.open(tmp_path / "mirror")
    record(store, [1]).compact()  # so that every child has its imports
    store.copy("run", to=mirror)
    store.prune("last=1")
    chance, promised = random.Random(0), 1
    for _ in range(KILLS):
        hear, report = os.pipe()
        pid = fork(_work_for_ever, store, mirror, report)
        os.close(report)
        with open(hear, "rb", buffering=0) as pipe:
            heard = pipe.read(64) if chance.random() < 0.8 else b""  # mostly, let it get going
            time.sleep(chance.random() ** 2 * 0.25)
            os.kill(pid, signal.SIGKILL)
            assert exit_code(pid) == -signal.SIGKILL
            promised = max([promised, *map(int, (heard + pipe.readall()).split())])
        found = seeds(store)
        assert found[-1] in (promised, promised + 1)
        assert set(range(max(1, found[-1] - 2), found[-1] + 1)) <= set(found)
        assert seeds(mirror)[-1] <= found[-1]
        assert_sound(store)
        assert_sound(mirror)
        promised = found[-1]
    assert promised > KILLS / 2
    store.prune("last=1")
    store.compact()
    assert_sound(store, tidy=True)
