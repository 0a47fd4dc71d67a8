"""The quick ways to read and check chunks give what the plain ones do."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptstore import Average, DamageError
from ckptstore.archive import crcs, direct
from ckptstore.archive.folder import Folder
from tests.core.helpers import record


@given(st.integers(1, 70), st.integers(1, 6), st.randoms())
def test_joined_crcs_notice_any_flipped_bit_and_any_swap(size, count, random):
    data = bytearray(random.randbytes(size * count))
    chunks = [bytes(data[at : at + size]) for at in range(0, len(data), size)]
    expected, cut = crcs.of_each(chunks), random.randint(0, len(data))
    assert crcs.match(expected, size, data[:cut], data[cut:])
    assert crcs.match(expected, size, *chunks[::-1]) == (chunks == chunks[::-1])
    data[random.randrange(len(data))] ^= 1 << random.randrange(8)
    assert not crcs.match(expected, size, data)


@pytest.fixture
def cold(monkeypatch):
    monkeypatch.setattr(direct, "is_cold", lambda path: hasattr(os, "O_DIRECT"))


@pytest.mark.parametrize("offset", [0, 4097, 700_001, 1_000_003, 2_000_000])
def test_a_cold_read_gives_the_files_bytes(tmp_path, offset):
    data = np.random.default_rng(0).bytes(1_000_003)
    (tmp_path / "file").write_bytes(data)
    buffers = [memoryview(bytearray(size)) for size in (0, 300_000, 4, 0, 200_001)]
    got = Folder(tmp_path).read_into("file", offset, buffers, hasattr(os, "O_DIRECT"))
    assert b"".join(buffers)[:got] == data[offset : offset + 500_005]


def test_a_cold_average_is_the_same_and_is_checked(store, cold, tmp_path):
    values = np.random.default_rng(0).random((3, 1_500_001), np.float32)
    history = record(store, "r", [{"w": row} for row in values])
    np.testing.assert_array_equal(Average(history).weights["w"], values.mean(0, "f8").astype("f4"))
    with max(tmp_path.rglob("c.0"), key=os.path.getsize).open("r+b") as shard:
        shard.seek(5_000_000)
        shard.write(b"oops")
    with pytest.raises(DamageError, match="fails its checksum"):
        Average(history).weights.load()


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="only Linux is read directly")
def test_a_slow_disk_is_left_to_the_page_cache(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(bytes(1 << 20))
    monkeypatch.setattr(direct, "_SAMPLE", 0)
    monkeypatch.setattr(direct, "_FAST", float("inf"))
    reader, buffers = direct.DirectReader(), [memoryview(bytearray(1 << 20))]
    if reader.read_into(str(tmp_path / "file"), 0, buffers) is None:
        pytest.skip("this file system cannot be read directly")
    assert reader.read_into(str(tmp_path / "file"), 0, buffers) is None
    assert not direct.is_cold(str(tmp_path / "file")) and not direct.is_cold("no such file")
