"""Damage gives the right answer or a named error, and never other numbers."""

import json
import os
import random
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

import ckptstore
from ckptstore import CkptError
from ckptstore.archive import packing
from ckptstore.archive.root import open_storage
from ckptstore.errors import DamageError
from tests.durability.helpers import (
    WRITES,
    add,
    assert_sound,
    contents,
    find,
    flip,
    intercepted,
    keys,
    record,
    seed_of,
    seeds,
)

EPOCHS = [1, 2, 3]


def harms(files, how):
    """Each way of doing this harm, as new contents by path. None deletes."""
    chance = random.Random(0)
    for name, data in files.items():
        if how == "deleted":
            yield {name: None}
        elif how == "truncated":
            yield {name: data[: chance.choice([0, len(data) // 2, len(data) - 1])]}
        elif how == "flipped":
            for at in (chance.randrange(len(data)), len(data) - 6):
                flipped = data[at] ^ (1 << chance.randrange(8))
                yield {name: data[:at] + bytes([flipped]) + data[at + 1 :]}
        else:  # with the most alike, which is the hardest to notice
            others = [other for other in files if files[other] != data]
            other = min(others, key=lambda other: abs(len(files[other]) - len(data)))
            yield {name: files[other], other: data}


def leaves_no_trace(name):
    """Whether the store is as it would be had the file not been written yet."""
    return "/writer-" in name or "/cache/" in name


def readable(store):
    """The seeds that can be read, each checked; None if the history itself is refused."""
    try:
        history = ckptstore.open(store.location).history("run")
    except CkptError as error:
        assert "verify --repair" in str(error) or "format version" in str(error)
        return None
    found = []
    for checkpoint in history:
        try:
            found.append(seed_of(checkpoint))
        except DamageError as error:
            assert f"run:{checkpoint.epoch} is damaged" in str(error)
            found.append(None)
    return found


@pytest.mark.parametrize("compacted", [False, True], ids=["plain", "compacted"])
@pytest.mark.parametrize("how", ["deleted", "truncated", "flipped", "swapped"])
def test_any_one_file(store, tmp_path, how, compacted):
    record(store, EPOCHS)
    if compacted:
        store.compact()
    store.history()  # the index knows the undamaged records
    files = {name: data for name, data in sorted(contents(store.location).items()) if data}
    assert len(files) > 15
    for harm in harms(files, how):
        folder = shutil.copytree(store.location, tmp_path / "harmed")
        for name, data in harm.items():
            (folder / name).unlink() if data is None else (folder / name).write_bytes(data)
        harmed, [name, *_] = ckptstore.open(folder), harm
        lost_record = how == "deleted" and "-g" in name
        found = readable(harmed)
        if found is not None:
            assert len(found) == len(EPOCHS) - lost_record, name
        before = contents(folder / "archive.zarr")
        report = harmed.verify()
        if lost_record:  # the first leaves nothing over: the others name its pack too
            assert any("has packs" in note for note in report.notes) or "0001-g" in name
        elif list(harm) != ["index.sqlite"] and not (how == "deleted" and leaves_no_trace(name)):
            assert not report.ok, name
        assert contents(folder / "archive.zarr") == before
        assert harmed.verify(repair=True).ok
        assert set(before) <= set(contents(folder / "archive.zarr"))
        assert_sound(harmed)
        assert len(seeds(harmed)) >= len(EPOCHS) - lost_record - len(report.damage)
        shutil.rmtree(folder)


def test_verify_names_the_checkpoint_and_the_tensor(store, ckpt):
    with store.record("run") as run:
        for epoch in EPOCHS:
            run.add({name: np.full(100_000, epoch, "f4") for name in "abc"}, epoch=epoch)
    assert "3 checkpoints: no damage" in ckpt("verify").stdout
    flip(find(store, "packs/*/00000002-*/c.0"))
    assert "checkpoint run:2, tensors b:" in ckpt("verify", code=1).stdout
    [damage] = json.loads(ckpt("verify", "--json", code=1).stdout)["damage"]
    assert (damage["checkpoint"], damage["tensors"]) == ("run:2", ["b"])
    assert "Set aside: checkpoint run:2" in ckpt("verify", "--repair").stdout
    assert [checkpoint.epoch for checkpoint in store.history()] == [1, 3]


def test_values_that_pass_their_crcs_are_held_to_their_digests(store, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # memory that fails between hashing and writing
        patch.setattr(packing, "as_bytes", lambda values: (values + 1).view(np.uint8).data)
        record(store, [1])
    assert store.verify().damage[0].tensors == ["frozen", "head"]
    for job in (store.compact, lambda: store.copy("run", to=tmp_path / "copy")):
        with pytest.raises(DamageError, match="does not match its digests"):
            job()


def test_a_damaged_record_stops_whatever_it_might_have_changed(new_location, tmp_path):
    store = record(record(ckptstore.open(new_location()), [1], "other"), EPOCHS)
    [key] = [key for key in keys(store) if "/run-" in key and "00000002-g0" in key]
    open_storage(store.location).put(key, [b"{}"])
    before = keys(store)
    for job in (
        lambda: store.history("run"),
        lambda: store.history("*"),
        lambda: store.record("run", resume=True),
        lambda: store.prune("last=1", "run"),
        lambda: store.compact("run"),
        lambda: store.copy("run", to=tmp_path / "copy"),
    ):
        with pytest.raises(DamageError, match="verify --repair"):
            job()
    assert keys(store) == before
    assert seed_of(store.history("other")[0]) == 1
    store.verify(repair=True)
    store.prune("last=1", "run")
    assert seeds(store) == [3]
    assert [key for key in keys(store) if "00000002-w1" in key]  # set aside, and so not deleted


def test_a_run_whose_name_cannot_be_read_is_not_left_out_of_a_glob(store):
    record(record(store, [1], "Fold 1"), [1], "Fold 2")
    flip(find(store, "runs/fold-1-*/*/00000001-g0/zarr.json"))
    with pytest.raises(DamageError):
        store.history("Fold *")


def test_pruning_trusts_the_records_and_not_the_index(store, monkeypatch):
    record(store, EPOCHS).history()
    path = find(store, "runs/*/*/00000003-g0/zarr.json")
    info, stat = path.stat(), os.stat
    flip(path)  # as a failing disk does it: the file's times do not change
    monkeypatch.setattr(os, "stat", lambda p, **kw: info if p == str(path) else stat(p, **kw))
    assert len(store.history()) == 3
    with pytest.raises(DamageError):
        store.prune("last=1")
    assert not store.verify().ok


def test_verify_reports_the_packs_of_a_deleted_record_of_an_open_run(store, elsewhere):
    with store.record("run") as run:
        add(run, 1)
        add(run, 2)
        run.flush()
        elsewhere()
        shutil.rmtree(find(store, "runs/*/*/00000002-g0"))
        assert "00000002-w1" in store.verify().notes[0]


def test_a_wholly_set_aside_run_can_be_removed_by_its_exact_name(store):
    [run] = record(store, EPOCHS).runs()
    flip(find(store, "packs/*/00000001-*/c.0"))
    assert run.exact_name in store.verify(repair=True).notes[0]
    assert store.runs() == []
    store.remove(run.exact_name)
    assert not [key for key in keys(store) if run.id in key]


@pytest.mark.parametrize("harm", ["deleted", "garbage", "scrambled", "stale", "forged", "locked"])
def test_the_index_changes_no_answer(new_location, harm):
    store = record(ckptstore.open(new_location()), EPOCHS)
    store.history()
    path = open_storage(store.location).index_path
    old = path.read_bytes()
    record(store, [3, 4], offset=10, resume=True).prune("last=3")
    store.history()
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT count(*) FROM documents").fetchone()[0] >= 3
        if harm == "deleted":
            path.unlink()
        elif harm == "garbage":
            path.write_bytes(b"not a database" * 500)
        elif harm == "scrambled":
            whole, chance = path.read_bytes(), random.Random(0)
            for _ in range(4 if "://" in store.location else 100):
                path.write_bytes(whole)
                for _ in range(3):  # the headers of pages, and anywhere else
                    page = chance.randrange(len(whole) // 4096) * 4096
                    flip(path, page + chance.randrange(chance.choice([120, 4096])))
                assert [c.metrics["seed"] for c in store.history("run")] == [2, 13, 14]
        elif harm == "stale":
            path.write_bytes(old)
        elif harm == "forged":
            with database:
                database.execute("UPDATE documents SET body = (SELECT min(body) FROM documents)")
        else:
            database.execute("BEGIN EXCLUSIVE")
        assert seeds(store) == [2, 13, 14]
        record(store, [5], resume=True).prune("last=2")
        assert seeds(store) == [14, 5]
        assert_sound(store, tidy=True)


def test_a_store_copied_while_it_is_written(store, tmp_path):
    """A copier takes the files in its own order, each as it is when it gets there."""
    states = []

    def hook(name, arguments, proceed):
        result = proceed()
        states.append({k: v for k, v in contents(store.location).items() if v is not None})
        return result

    record(store, [1])
    with intercepted(store.location, hook, WRITES).record(resume=True, keep="last=2") as run:
        for epoch in (2, 3, 4):
            add(run, epoch)
            run.flush()
    chance, damaged = random.Random(0), 0
    for trial in range(30):
        names = sorted({name for state in states for name in state}, reverse=trial % 2)
        moments = sorted(chance.choices(range(len(states)), k=2))
        for name, moment in zip(names, np.linspace(*moments, len(names), dtype=int), strict=True):
            if name in states[moment]:
                path = Path(tmp_path, str(trial), name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(states[moment][name])
        copy, found = ckptstore.open(tmp_path / str(trial)), None
        with suppress(CkptError):
            copy.history("run")
            found = readable(copy)
        report = copy.verify(repair=True)
        damaged += bool(report.damage)
        assert seeds(copy) == list(filter(None, found or []))
        record(copy, [9], resume=True)
        assert seeds(copy)[-1] == 9
    assert 0 < damaged < 30


def test_damage_to_a_replaced_tensor_does_not_stop_reads_on_either_side_of_it(store):
    chunk = 128 << 10
    a, b, c, newer = np.random.default_rng(0).random((4, chunk // 4), np.float32)
    with store.record("run") as run:
        run.add({"a": a, "b": b, "c": c})
        run.add(expected := {"a": a, "b": newer, "c": c})
    [shard] = Path(store.location).glob("archive.zarr/packs/*/00000001-*/c.0")
    data = bytearray(shard.read_bytes())
    data[chunk + 1000] ^= 1
    shard.write_bytes(data)
    store.verify(repair=True)
    [left] = store.history("run")
    np.testing.assert_equal(dict(left.weights.load()), expected)
