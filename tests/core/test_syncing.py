"""A file that is synced while it is written holds every byte, and hides no failure."""

import errno
import os
import random

import numpy as np
import pytest

from ckptstore import syncing
from ckptstore.errors import StorageError
from ckptstore.syncing import EagerFile


@pytest.mark.parametrize("seed", range(20))
def test_short_writes_lose_nothing(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    buffers = [chance.randbytes(chance.choice([0, 4, 50, 300])) for _ in range(30)]

    def short(descriptor, batch):
        data = b"".join(batch)
        return os.write(descriptor, data[: chance.randint(0, len(data))])

    monkeypatch.setattr(os, "writev", short, raising=False)
    monkeypatch.setattr(syncing, "_BATCH_BYTES", 200)
    with EagerFile(tmp_path / "file") as file:
        file.write_all(buffers)
    assert (tmp_path / "file").read_bytes() == b"".join(buffers)


def test_a_checkpoint_is_not_committed_if_only_an_early_sync_fails(store, monkeypatch):
    fsync, failed = os.fsync, []

    def fail_once(descriptor):
        if os.fstat(descriptor).st_size > 1 << 20 and not failed:
            failed.append(descriptor)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_once)
    with store.record("run") as run:
        run.add({"w": np.ones(3 << 20, "f4")})
        with pytest.raises(StorageError, match="Input/output error"):
            run.flush()
        run.add({"w": np.full(3 << 20, 2, "f4")})
    assert [checkpoint.weights["w"][-1] for checkpoint in store.history("run")] == [2]
