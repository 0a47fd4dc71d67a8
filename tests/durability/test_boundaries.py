"""Names stay text, and nothing is touched that is not the store's."""

import json
import pickle
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import ckptstore
from ckptstore import CkptError
from ckptstore.archive import documents
from tests.durability.helpers import assert_sound, contents, find, keys, record, seeds

NAMES = [
    *("..", ".", "../../escape", "/escape", "a/b", "a\\b", "a-b", "zarr.json", "CON", " ", "-rf"),
    *("Model", "model", "é", "e\u0301", "模型", 'it\'s "quoted"; DROP TABLE documents', "*", "[a]"),
    *("a:1", "a@b", "%2e%2e", "new\nline", "nul\0", "lone\udcff", "checksum", "x" * 256),
]
READERS = [
    ["ls"],
    ["ls", "run"],
    ["show", "run:1"],
    ["verify"],
    ["prune", "--keep", "last=1", "--dry-run"],
    ["ensemble", "--strategy", "cs", "--dry-run"],
]
WRITERS = [["verify", "--repair"], ["prune", "--keep", "last=1", "--yes"], ["compact"]]


def test_any_text_is_a_name(new_location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, target = ckptstore.open(new_location()), ckptstore.open(tmp_path / "a" / "b" / "copy")
    names = NAMES[::6] if "://" in store.location else NAMES
    for number, name in enumerate(names):
        with store.record(name) as run:
            tensors = {name: np.full(2, 100 * number + n) for n, name in enumerate(NAMES)}
            run.add(tensors, metrics={name: n for n, name in enumerate(NAMES)}, tag=name)
    store.compact(names[:3])
    store.copy(*names, to=target)
    for each in (store, target):
        assert [run.name for run in each.runs()] == names
        for number, name in enumerate(names):
            [checkpoint] = each.history(name)
            assert checkpoint.metrics == {name: n for n, name in enumerate(NAMES)}
            found = {name: array[0] for name, array in checkpoint.weights.load().items()}
            assert found == {name: 100 * number + n for n, name in enumerate(NAMES)}
        assert_sound(each, tidy=True)
        # Safe on any file system, and distinct on one that ignores case.
        assert all(key.isascii() and key.islower() and ".." not in key for key in keys(each))
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert [path.name for path in (tmp_path / "a").glob("*/*")] == ["copy"]
    if "://" not in store.location:
        assert [path.name for path in Path(store.location).parent.iterdir()] == ["store"]


def test_the_commands_print_any_name(store, ckpt):
    for name in ("lone\udcff", "\x1b[2Jclear"):
        record(store, [1, 2], name)
    flags = ["--run", "*"]
    for command in (["ls"], ["compact", *flags], ["prune", "--keep", "last=1", "-y", *flags]):
        assert "\x1b" not in ckpt(*command).output
        assert len(json.loads(ckpt(*command, "--json").stdout)) == 2


def test_a_link_does_not_lead_the_index_out_of_the_store(store, tmp_path):
    record(store, [1])
    outside, index = tmp_path / "precious", Path(store.location, "index.sqlite")
    outside.write_bytes(b"")
    index.unlink()
    index.symlink_to(outside)
    assert seeds(record(store, [2], resume=True)) == [1, 2]
    assert outside.read_bytes() == b""


def test_pickles_in_a_store_are_never_loaded(store, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    record(store, [1]).history()
    with closing(sqlite3.connect(Path(store.location, "index.sqlite"))) as database, database:
        database.execute("UPDATE documents SET body = ?", [pickle.dumps(Touch())])
    assert seeds(store) == [1]
    for key in keys(store):
        path = Path(store.location, key)
        original = path.read_bytes()
        path.write_bytes(pickle.dumps(Touch()))
        assert not ckptstore.open(store.location).verify().ok
        path.write_bytes(original)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(CkptError), store.record("objects") as run:
        run.add({"w": np.array([Touch()])})


@pytest.mark.parametrize(
    "name", ["notes.txt", "index.sqlite", "archive.zarr/zarr.json", "archive.zarr/runs/a/zarr.json"]
)
def test_a_folder_that_is_not_a_store_is_never_altered(store, ckpt, tmp_path, name):
    path = Path(store.location, name)
    path.parent.mkdir(parents=True)
    path.write_text('{"zarr_format": 3}')
    source = record(ckptstore.open(tmp_path / "source"), [1])
    before = contents(store.location)
    copy = ["copy", "run", "--store", source.location, "--to", store.location]
    for command in (*READERS, *WRITERS, copy):
        assert "is not a ckptstore store" in ckpt(*command, code=1).stderr
    with pytest.raises(CkptError, match="is not a ckptstore store"):
        store.record("run")
    assert contents(store.location) == before


def test_commands_create_no_store(ckpt, tmp_path):
    for command in (*READERS, *WRITERS, ["copy", "run", "--to", "copy"]):
        assert "there is no store" in ckpt(*command, code=1).stderr
    assert contents(tmp_path) == {}


def test_reading_creates_nothing_in_a_store(store, ckpt, tmp_path):
    record(store, [1, 2])
    Path(store.location, "index.sqlite").unlink()
    before = contents(tmp_path)
    for command in READERS:
        ckpt(*command)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("pattern", ["zarr.json", "runs/*/*/00000001-g0/zarr.json"])
def test_a_newer_format_is_refused(store, ckpt, monkeypatch, pattern):
    record(store, [1, 2])
    path = find(store, pattern)
    with monkeypatch.context() as patch:
        patch.setattr(documents, "FORMAT", 2)
        path.write_bytes(documents.seal(path.parent.relative_to(store.location).as_posix(), {}))
    before = contents(find(store, "runs").parent)
    for command in (*READERS, *WRITERS):
        assert "format version 2" in ckpt(*command, code=1).stderr
    with pytest.raises(CkptError, match="Upgrade ckptstore"):
        store.record("run", resume=True)
    assert contents(find(store, "runs").parent) == before
