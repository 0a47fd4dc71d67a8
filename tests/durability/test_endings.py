"""However a script ends, and whatever the disk refuses, nothing is lost in silence."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import ckptstore
from ckptstore import recording
from ckptstore.errors import StorageError
from tests.durability.helpers import (
    add,
    assert_sound,
    contents,
    failing,
    intercepted,
    record,
    seeds,
    size,
)

SCRIPT = """
import os, signal, sys, time
from tests.durability.helpers import add, intercepted

def slowly(name, arguments, proceed):
    time.sleep(0.1)
    return proceed()

store = intercepted(sys.argv[1], slowly, ["put"])
signal.signal(signal.SIGINT, signal.default_int_handler)
run = store.record("run")
add(run, 1)
add(run, 2)
{ending}
"""


@pytest.mark.parametrize(
    ("ending", "code", "state"),
    [
        ("", 0, "finished"),
        ("1 / 0", 1, "finished"),
        ("with run: signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "finished"),
        ("signal.raise_signal(signal.SIGTERM); time.sleep(60)", -signal.SIGTERM, "interrupted"),
    ],
    ids=["end", "exception", "ctrl-c", "sigterm"],
)
def test_what_was_added_is_flushed(store, ending, code, state):
    command = [sys.executable, "-c", SCRIPT.format(ending=ending), store.location]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == code, result.stderr
    assert seeds(store) == [1, 2]
    assert store.runs()[0].state == state


HOLDING_A_LOCK = """
import signal, sys, threading, time
from tests.durability.helpers import add, intercepted

def guarded(name, arguments, proceed):
    with lock:
        time.sleep(0.4)
    return proceed()

lock = threading.Lock()
run = intercepted(sys.argv[1], guarded, ["put"]).record("run")
with lock:
    add(run, 1)
    add(run, 2)
    signal.raise_signal(signal.SIGTERM)
{afterwards}
"""


@pytest.mark.parametrize("afterwards", ["time.sleep(60)", "for n in range(3, 999): add(run, n)"])
def test_sigterm_flushes_and_ends_though_it_interrupts_the_holder_of_a_lock(store, afterwards):
    """Submitting to any thread pool takes such a lock, and Keras does that at every step."""
    command = [sys.executable, "-c", HOLDING_A_LOCK.format(afterwards=afterwards), store.location]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=50)
    assert result.returncode == -signal.SIGTERM, result.stderr
    assert seeds(store)[:2] == [1, 2]


def test_the_scripts_own_sigterm_handler_is_left_alone(store):
    previous = signal.signal(signal.SIGTERM, own := lambda number, frame: None)
    try:
        with store.record("run"):
            assert signal.getsignal(signal.SIGTERM) is own
        assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, previous)


@pytest.mark.parametrize(("room", "in_flight"), [(1 << 20, 2), (4000, 1), (3999, 0)])
def test_arrays_are_copied_and_few_are_in_flight(store, monkeypatch, room, in_flight):
    monkeypatch.setattr(recording, "BUFFER_BYTES", room)
    added, ahead, array = [], [], np.zeros(1000, "f4")

    def hook(name, arguments, proceed):
        if arguments[0].endswith("c.0"):
            threading.Event().wait(0.03)  # let the training run on as far as it may
            ahead.append(len(added) - len(ahead))
        return proceed()

    with intercepted(store.location, hook, ["put"]).record("run") as run:
        for epoch in range(1, 6):
            array[:] = epoch
            run.add({"w": array})
            added.append(epoch)
            array[:] = -1
    assert max(ahead) <= in_flight
    assert [set(c.weights["w"]) for c in store.history()] == [{e} for e in added]


def test_a_failed_write_is_raised_at_the_next_add_or_at_close(new_location):
    def hook(name, arguments, proceed):
        if "/00000002-w" in arguments[0]:
            raise StorageError("refused.")
        return proceed()

    store = intercepted(new_location(), hook, ["put"])
    run = store.record("run")
    add(run, 1)
    add(run, 2)
    run.drain()
    with pytest.raises(StorageError, match="epoch 2 of run 'run' was not recorded: refused"):
        add(run, 3)
    add(run, 4)
    with pytest.raises(StorageError, match="epoch 4"):
        run.close()
    assert (run.lost, seeds(store)) == (2, [1])


def test_a_commit_that_was_reported_as_failed_harms_no_later_one(new_location):
    def hook(name, arguments, proceed):
        result = proceed()
        if arguments[0].endswith("00000002-g0"):
            raise StorageError("no answer.")
        return result

    store = intercepted(new_location(), hook, ["publish"])
    with pytest.raises(StorageError, match="epoch 2"):
        record(store, [1, 2, 3, 4], strict=False, keep="last=3")
    assert seeds(store) == [2, 3, 4]


def test_a_run_that_could_not_be_opened_or_closed_can_be_opened_again(store):
    record(store, [1])
    for after in range(25):
        with suppress(StorageError):
            record(failing(store.location, after), [2], resume=True)
        assert store.runs()[0].state in ("finished", "interrupted")
    assert seeds(store) == [1, 2]


class SmallDisk:
    """A real file system of one megabyte where one can be mounted, or else a pretence of one."""

    def __init__(self, path, monkeypatch, real):
        self.path, self._real, self._refusal = path, real, None
        self.store = ckptstore.open(path / "store")
        if not real:
            for name in ("mkdir", "write", "rename", "unlink", "rmdir"):
                monkeypatch.setattr(os, name, self._guarded(name, getattr(os, name)))

    def fill(self):
        self._refusal = errno.ENOSPC
        if self._real:
            with suppress(OSError), open(self.path / "ballast", "ab", buffering=0) as file:
                while True:
                    file.write(bytes(4096))

    def empty(self):
        self._refusal = None
        (self.path / "ballast").unlink(missing_ok=True)

    def protect(self):
        self._refusal = errno.EROFS
        if self._real:
            subprocess.run(["mount", "-o", "remount,ro", self.path], check=True)

    def _guarded(self, name, real):
        def call(target, *arguments, **options):
            adds = name in ("mkdir", "write", "rename")
            if name == "write" and self._refusal:
                inodes = {file.stat().st_ino for file in self.path.rglob("*")}
                outside = os.fstat(target).st_ino not in inodes
            else:
                outside = name == "mkdir" and (
                    os.path.isdir(target) or "disk" not in Path(target).parts
                )
            if self._refusal and not outside and (adds or self._refusal == errno.EROFS):
                raise OSError(self._refusal, os.strerror(self._refusal))
            return real(target, *arguments, **options)

        return call


@pytest.fixture(params=["tmpfs", "injected"])
def disk(request, tmp_path, monkeypatch):
    path, real = tmp_path / "disk", request.param == "tmpfs"
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", path]
    if real and (
        not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode
    ):
        pytest.skip("a tmpfs cannot be mounted here, so only injected errors are tested")
    with monkeypatch.context() as patch:
        yield SmallDisk(path, patch, real)
    if real:
        subprocess.run(["umount", "--lazy", path], check=True)


def test_a_full_disk_under_a_callback(disk, capfd):
    store = disk.store
    run = store.record("run", strict=False)
    for epoch in (1, 2, 3):
        add(run, epoch)
    run.flush()
    disk.fill()
    add(run, 4)
    run.drain()
    said = capfd.readouterr().err
    assert "epoch 4 of run 'run' was not recorded" in said
    assert "No space left on device" in said and "ckpt prune" in said
    assert seeds(store) == [1, 2, 3]
    assert store.prune("last=1")[0].bytes_freed > 0
    disk.empty()
    add(run, 5)
    with pytest.raises(StorageError, match="epoch 4"):
        run.close()
    assert (run.lost, seeds(store)) == (1, [3, 5])
    assert_sound(store, tidy=True)


def test_a_run_that_ended_on_a_full_disk_can_be_pruned_and_resumed(disk):
    store = disk.store
    with pytest.raises(StorageError, match="No space"), store.record("run") as run:
        for epoch in (1, 2, 3):
            add(run, epoch)
        run.flush()
        disk.fill()
        add(run, 4)
    disk.fill()
    store.prune("last=1")
    disk.empty()
    assert seeds(record(store, [4], resume=True)) == [3, 4]


def test_upkeep_on_a_full_disk(disk, capfd):
    store = record(record(disk.store, [1, 2, 3], "plain"), [1, 2, 3])
    store.compact("run")
    before = size(store)
    disk.fill()
    with pytest.raises(StorageError, match="No space"):
        store.compact("plain")
    assert (size(store), seeds(store, "plain")) == (before, [1, 2, 3])
    disk.fill()
    store.prune("last=1", "run")
    assert "`ckpt compact`" in capfd.readouterr().err
    assert seeds(store) == [3]
    disk.fill()
    store.remove("plain")
    disk.empty()
    store.compact("run")
    assert_sound(store, tidy=True)


@pytest.mark.parametrize("index", ["stale", "missing"])
def test_a_read_only_store(disk, tmp_path, index):
    store = record(disk.store, [1, 2])
    if index == "missing":
        Path(store.location, "index.sqlite").unlink()
    disk.protect()
    before = contents(Path(store.location, "archive.zarr"))
    assert seeds(store) == [1, 2]
    assert_sound(store, tidy=True)
    assert store.ensemble("cs", k=2).save(tmp_path / "mean.npz").exists()
    assert store.prune("last=1", dry_run=True)[0].removed
    checkpoint = store.history()[0]
    checkpoint.contents.cache("key", checkpoint.weights)
    assert checkpoint.contents.cached("key") is None
    for job in (lambda: record(store, [1]), lambda: store.prune("last=1"), store.compact):
        with pytest.raises(StorageError, match="Read-only file system"):
            job()
    assert contents(Path(store.location, "archive.zarr")) == before
