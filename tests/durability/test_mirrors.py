"""Stores that are incomplete: copied file by file, copied in part, or written from afar."""

import shutil
from pathlib import Path

import pytest

import ckptstore
from ckptstore import CkptError
from ckptstore.errors import DamageError
from tests.durability.helpers import add, assert_sound, find, flip, interposed, record, seeds


def sync(source, target, folder):
    places = (Path(store.location, "archive.zarr", folder) for store in (source, target))
    shutil.copytree(*places, dirs_exist_ok=True)


@pytest.fixture
def mirror(store, tmp_path):
    record(store, [1, 2, 3])
    return ckptstore.open(shutil.copytree(store.location, tmp_path / "mirror"))


@pytest.mark.parametrize("job", [lambda s: s.prune("last=9"), lambda s: s.compact()])
def test_a_compactions_records_without_its_packs_cost_no_checkpoint(store, mirror, job):
    store.compact()
    sync(store, mirror, "runs")
    job(mirror)
    assert not mirror.verify().ok
    assert mirror.verify(repair=True).ok
    assert seeds(mirror) == [1, 2, 3]
    mirror.compact()
    assert seeds(mirror) == [1, 2, 3]
    assert_sound(mirror, tidy=True)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_checkpoint_whose_packs_arrive_late_comes_back_unless_replaced(store, mirror, resumed):
    record(store, [4], resume=True)
    sync(store, mirror, "runs")
    mirror.verify(repair=True)
    assert seeds(mirror) == [1, 2, 3]
    if resumed:
        record(mirror, [4], offset=10, resume=True)
    sync(store, mirror, "packs")
    for path in sorted(Path(mirror.location).rglob("zarr.json"), reverse=resumed):
        path.touch()  # as `cp -r` does
    mirror.verify(repair=True)
    assert seeds(mirror) == [1, 2, 3, 14 if resumed else 4]


def test_of_two_that_were_set_aside_from_one_place_only_the_later_comes_back(store):
    record(store, [1])
    damaged = []
    for offset in (0, 10):
        record(store, [2], offset=offset, resume=True)
        damaged.append(max(Path(store.location).glob("archive.zarr/packs/*/0*/c.0")))
        flip(damaged[-1])
        store.verify(repair=True)
    for shard in damaged:
        flip(shard)
    store.verify(repair=True)
    assert seeds(store) == [1, 12]


def test_a_run_that_is_wholly_set_aside_is_removed_by_its_name(store):
    record(store, [1])
    flip(find(store, "packs/*/0*/c.0"))
    store.verify(repair=True)
    store.remove("run")
    assert not [*Path(store.location).rglob("c.0")]


def test_a_copy_that_stops_early_does_not_read_as_finished(store, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    record(store, [1, 2, 3])
    target = interposed(tmp_path / "backup", "publish", "2-g0", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.copy(to=target)
    assert [(run.state, len(run.history)) for run in target.runs()] == [("interrupted", 1)]
    store.copy(to=target)
    assert [(run.state, len(run.history)) for run in target.runs()] == [("finished", 3)]


def test_one_damaged_run_does_not_keep_the_others_from_a_backup(store, tmp_path):
    record(store, [1], "a")
    flip(find(store, "packs/*/0*/c.0"))
    record(store, [1, 2], "b")
    backup = ckptstore.open(tmp_path / "backup")
    with pytest.raises(DamageError, match=r"Runs done: 1 of 2\. Not done: 'a'"):
        store.copy("*", to=backup)
    assert seeds(backup, "b") == [1, 2]
    with pytest.raises(DamageError, match="Not done: 'a'"):
        store.compact("*")
    assert [run.compacted for run in store.runs()] == [False, True]


def test_a_run_that_another_machine_records_is_not_removed_unasked(store, ckpt, elsewhere):
    with store.record("run") as run:
        add(run, 1)
        run.flush()
        elsewhere()
        assert "--abandoned" in ckpt("prune", "--all", "--run", "*", "-y", code=1).output
        assert seeds(store) == [1]
        ckpt("prune", "--all", "--run", "*", "-y", "--abandoned")
    assert store.runs() == []


@pytest.mark.parametrize(
    ("location", "cause"),
    [("", "is empty"), ("s3:/bucket/x", "one slash"), (Path("gs://bucket/x"), "a Path drops")],
)
def test_a_mangled_location_is_not_taken_for_a_folder(store, ckpt, tmp_path, location, cause):
    record(store, [1, 2])
    with pytest.raises(CkptError, match=cause):
        ckptstore.open(location)
    assert cause in ckpt("copy", "run", "--to", location, code=1).output
    assert cause in ckpt("prune", "--keep", "last=1", "-y", "--store", location, code=1).output
    assert seeds(store) == [1, 2]
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
