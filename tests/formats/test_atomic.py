"""Whatever stops an export, the destination is the old file or the new one."""

import errno
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from ckptstore import formats
from ckptstore.blocks import Spec
from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError, StorageError
from ckptstore.formats import atomic
from ckptstore.formats.base import SavedModel
from ckptstore.tensors import Tensors
from tests.formats.helpers import ENDINGS, load, save

KERAS = Blueprint("keras", {"config.json": b"{}"})


class Generated(Tensors):
    def __init__(self, megabytes=12, fail=None):
        self.specs = {"w": Spec((megabytes << 18,), np.dtype("float32"))}
        self.fail, self.reads = fail, 0

    def read_into(self, block, out):
        self.reads += 1
        if self.fail and block[0].start:
            raise self.fail
        out[:] = 1


@pytest.mark.parametrize("ending", [*ENDINGS, ".keras"])
@pytest.mark.parametrize("error", [CkptError("diverged"), KeyboardInterrupt()])
def test_a_refusal_in_mid_stream_leaves_the_old_file(tmp_path, ending, error):
    path = tmp_path / f"m{ending}"
    path.write_text("old")
    with pytest.raises(type(error)):
        formats.write(path, SavedModel(Generated(fail=error), KERAS))
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("ending", [*ENDINGS, ".keras"])
def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch, ending):
    write = os.write

    def fill_up(descriptor, data):
        if os.fstat(descriptor).st_size + len(data) > 1 << 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", fill_up)
    path = tmp_path / f"m{ending}"
    path.write_text("old")
    with pytest.raises(StorageError, match="No space left"):
        formats.write(path, SavedModel(Generated(), KERAS))
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_kill_leaves_the_old_file_and_the_next_export_tidies_up(tmp_path):
    path = tmp_path / "m.npz"
    path.write_text("old")
    script = (
        "import os; from ckptstore.formats.atomic import replacing\n"
        "with replacing('m.npz') as temporary: temporary.write_text('half'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    assert path.read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2
    save(path, {"w": np.ones(1)})
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform != "linux", reason="others sync by other calls")
def test_the_file_is_synced_then_renamed_then_its_folder_is_synced(tmp_path, monkeypatch):
    path, syncs = tmp_path / "m.npz", []
    monkeypatch.setattr(os, "fsync", lambda fd: syncs.append((os.fstat(fd).st_ino, path.exists())))
    save(path, {"w": np.ones(1)})
    assert syncs == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.mark.parametrize(
    ("name", "message"),
    [("m.onnx", "which format"), ("no/m.npz", "no folder"), ("folder.npz", "is a folder")],
)
def test_a_bad_destination_is_refused_before_anything_is_computed(tmp_path, name, message):
    (tmp_path / "folder.npz").mkdir()
    weights = Generated()
    with pytest.raises(CkptError, match=message):
        formats.write(tmp_path / name, SavedModel(weights))
    assert weights.reads == 0


def test_replacing_keeps_a_link_and_private_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "m.npz"
    target.touch(0o600)
    link.symlink_to(target)
    assert load(save(link, {"w": np.ones(1)}))["w"] == 1
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_folder_is_replaced_only_if_an_export_wrote_all_of_it(tmp_path):
    folder = tmp_path / "model"
    for name in ("first", "second"):
        with atomic.replacing_folder(folder) as temporary:
            (temporary / name).touch()
    assert {entry.name for entry in folder.iterdir()} == {"second", atomic.MANIFEST}
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(CkptError, match=r"notes\.txt"), atomic.replacing_folder(folder):
        pass
    assert (folder / "notes.txt").read_text() == "mine"
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("ending", [*ENDINGS, ".keras"])
def test_writing_and_reading_take_bounded_memory(tmp_path, ending):
    path, weights = tmp_path / f"m{ending}", Generated(96)
    tracemalloc.start()
    try:
        formats.write(path, SavedModel(weights, KERAS))
        with formats.read(path) as saved:
            found = saved.weights.fingerprint()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    path.unlink()
    assert found == weights.fingerprint()
    assert peak < 48 << 20
