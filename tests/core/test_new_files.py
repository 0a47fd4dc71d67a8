"""A file that goes to the disk while it is written holds every byte, and hides no failure."""

import errno
import io
import os
import random
import subprocess
import sys
import threading
import time
from collections import defaultdict

import numpy as np
import pytest

from ckptstore import direct, new_files
from ckptstore.errors import StorageError
from ckptstore.new_files import new_file

PAGE = direct.PAGE


def is_direct(descriptor):
    import fcntl

    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """The sizes of the writes that go round the page cache, to a disk that counts as fast."""
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except AttributeError, OSError:
        pytest.skip("this file system cannot be written directly")
    write, sizes = os.write, []

    def noting(descriptor, data):
        written = write(descriptor, data)
        sizes.extend([written] * is_direct(descriptor))
        return written

    monkeypatch.setattr(os, "write", noting)
    monkeypatch.setattr(direct, "_writing", defaultdict(lambda: direct._Pace(0)))
    return sizes


def scribble(path, seed, monkeypatch):
    """Write here and there, and hold the file to one in memory."""
    monkeypatch.setattr(new_files, "_WINDOW_BYTES", 8 * PAGE)
    monkeypatch.setattr(direct, "_SMALLEST", PAGE)
    chance, expected = random.Random(seed), io.BytesIO()
    with new_file(path) as file:
        for _ in range(60):
            if chance.random() < 0.3:
                at = max(0, expected.tell() + chance.randint(-12 * PAGE, 9 * PAGE))
                at -= at % chance.choice([1, PAGE])
                assert file.seek(at) == expected.seek(at)
            data = chance.randbytes(chance.choice([0, 1, 30, PAGE - 1, PAGE, 8 * PAGE, 20 * PAGE]))
            assert file.write(data) == expected.write(data)
            assert file.tell() == expected.tell()
    assert path.read_bytes() == expected.getvalue()


@pytest.mark.parametrize("seed", range(20))
def test_direct_and_cached_writes_may_overlap_in_any_way(tmp_path, monkeypatch, sent, seed):
    scribble(tmp_path / "file", seed, monkeypatch)
    assert sum(sent) > 50 * PAGE


@pytest.mark.parametrize("seed", range(10))
def test_short_writes_lose_nothing(tmp_path, monkeypatch, seed):
    write, chance = os.write, random.Random(seed)

    def short(descriptor, data):
        return write(descriptor, data[: chance.choice([1, PAGE, 3 * PAGE, None])])

    monkeypatch.setattr(os, "write", short)
    scribble(tmp_path / "file", seed, monkeypatch)


def test_a_file_system_may_refuse_direct_writes(tmp_path, monkeypatch, sent):
    write = os.write

    def refuse(descriptor, data):
        if is_direct(descriptor):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", refuse)
    scribble(tmp_path / "file", 0, monkeypatch)
    assert sent == []


def test_a_system_may_have_no_direct_writes(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_DIRECT", raising=False)
    scribble(tmp_path / "file", 0, monkeypatch)


def test_a_slow_disk_is_left_to_the_page_cache(tmp_path, monkeypatch, sent):
    monkeypatch.setattr(direct, "_writing", defaultdict(lambda: direct._Pace(float("inf"))))
    monkeypatch.setattr(direct, "_SAMPLE", 0)
    for name in "ab":
        scribble(tmp_path / name, 0, monkeypatch)
    assert len(sent) == 1


def test_one_stall_does_not_make_a_disk_slow(monkeypatch):
    monkeypatch.setattr(direct.time, "perf_counter", lambda: 0)
    pace = direct._Pace(600e6)
    for seconds in [10, *[0.002] * 9]:
        pace.note(4 << 20, -seconds)
    assert pace.is_fast
    for _ in range(20):
        pace.note(4 << 20, -0.02)
    assert not pace.is_fast


def test_only_a_large_model_goes_round_the_page_cache(store, sent):
    values = np.random.default_rng(0).random(6 << 20, np.float32)
    with store.record("run") as run:
        run.add({"w": values[: 3 << 20]})
        run.flush()
        assert sent == []
        run.add({"w": values})
    assert sum(sent) >= values.nbytes
    np.testing.assert_array_equal(store.checkpoint("run:last").weights["w"], values)


@pytest.mark.parametrize("failing", range(6))
def test_a_checkpoint_is_not_committed_if_a_direct_write_fails(store, monkeypatch, sent, failing):
    write = os.write

    def fail_once(descriptor, data):
        if is_direct(descriptor) and len(sent) == failing:
            sent.append(0)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", fail_once)
    with store.record("run") as run:
        run.add({"w": np.ones(6 << 20, "f4")})
        with pytest.raises(StorageError, match="Input/output error"):
            run.flush()
        run.add({"w": np.full(6 << 20, 2, "f4")})
    assert [checkpoint.weights["w"][-1] for checkpoint in store.history("run")] == [2]


def test_without_threads_a_file_is_whole_and_holds_few_windows(tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(new_files._thread, "start_new_thread", refuse)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(direct, "_spare", defaultdict(list))
    scribble(tmp_path / "file", 0, monkeypatch)
    assert sum(map(len, direct._spare.values())) <= 2


@pytest.mark.parametrize("line", range(1, 300, 4))
def test_nothing_is_written_after_an_interrupt_on_any_line(tmp_path, monkeypatch, line):
    write, ended, late, lines = os.write, [], [], iter(range(line))

    def slowly(descriptor, data):
        time.sleep(0.003)
        late.extend(ended)
        return write(descriptor, data)

    def interrupt(frame, event, _):
        if event == "line" and next(lines, None) is None:
            time.sleep(0.001)  # for a write to get under way
            raise KeyboardInterrupt
        return interrupt

    monkeypatch.setattr(new_files, "_WINDOW_BYTES", PAGE)
    monkeypatch.setattr(os, "write", slowly)
    tracer = sys.gettrace()
    with pytest.raises(KeyboardInterrupt), new_file(tmp_path / "file") as file:
        sys.settrace(interrupt)
        try:
            file.write(bytes(20 * PAGE))
        finally:
            sys.settrace(tracer)
    ended.append(line)
    time.sleep(0.01)
    assert late == []


def test_memory_in_use_is_not_lent_again_at_exit():
    script = """
import atexit
atexit.register(lambda: print(np.shares_memory(held, direct.lend(1 << 20))))
import numpy as np
from ckptstore import direct
held = direct.lend(1 << 20)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_large_checkpoint_is_written_while_the_interpreter_ends(store):
    script = """
import atexit, sys, ckptstore, numpy as np
run = ckptstore.open(sys.argv[1]).record("run")
run.add({"w": np.zeros(1, "i4")})
atexit.register(lambda: run.add({"w": np.arange(12 << 20, dtype="i4")}))
"""
    subprocess.run([sys.executable, "-c", script, store.location], check=True)
    np.testing.assert_array_equal(store.checkpoint("run:last").weights["w"], np.arange(12 << 20))


@pytest.mark.parametrize("size", [3 << 20, 6 << 20], ids=["cached", "direct"])
def test_a_checkpoint_is_not_committed_if_only_an_early_sync_fails(store, monkeypatch, size):
    fsync, failed = os.fsync, []

    def fail_once(descriptor):
        if os.fstat(descriptor).st_size > 1 << 20 and not failed:
            failed.append(descriptor)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_once)
    with store.record("run") as run:
        run.add({"w": np.ones(size, "f4")})
        with pytest.raises(StorageError, match="Input/output error"):
            run.flush()
        run.add({"w": np.full(size, 2, "f4")})
    assert [checkpoint.weights["w"][-1] for checkpoint in store.history("run")] == [2]
