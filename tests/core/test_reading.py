"""The quick ways to read and check chunks give what the plain ones do."""

import os
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptstore
from ckptstore import Average, DamageError, Merge, direct, tensors
from ckptstore.archive import crcs, shards
from ckptstore.archive.folder import Folder
from ckptstore.blocks import Slice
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
    found = Folder(tmp_path).read("file", offset, 500_005, hasattr(os, "O_DIRECT"))
    assert found == data[offset : offset + 500_005]


def test_cold_reads_of_any_length_may_follow_one_another(tmp_path):
    data, folder = np.random.default_rng(0).bytes(5 << 20), Folder(tmp_path)
    (tmp_path / "file").write_bytes(data)
    for kib in (256, 2048, 2303, 2304, 2305, 300, 4352, 4353):
        found = folder.read("file", 4, kib << 10, hasattr(os, "O_DIRECT")).tobytes()
        assert found == data[4:][: kib << 10]


def test_memory_is_not_lent_again_while_any_view_of_it_lives(tmp_path):
    size, folder, kept = 1 << 19, Folder(tmp_path), {}
    (tmp_path / "file").write_bytes(np.arange(9, dtype="u1").repeat(size))
    for number in range(9):
        data = folder.read("file", number * size, size, hasattr(os, "O_DIRECT"))
        if number % 2:
            kept[number] = np.frombuffer(data, "u1").reshape(4, -1)[1:, :8].view("u1")
    assert all((values == number).all() for number, values in kept.items())


def test_borrowed_values_outlast_later_cold_reads(store, cold):
    size = 1 << 17
    values = np.arange(6 * size, dtype=np.float32)
    weights = record(store, "r", [{"w": values}])[0].weights
    starts = range(5, 5 * size, size)
    held = [weights.borrow([Slice("w", start, start + size)]) for start in starts]
    found = np.concatenate([array for term in held for array in term], axis=None)
    np.testing.assert_array_equal(found, values[5:][: 5 * size])


def test_a_cold_average_is_the_same_and_is_checked(store, cold, tmp_path):
    values = np.random.default_rng(0).random((3, 1_500_001), np.float32)
    history = record(store, "r", [{"w": row} for row in values])
    np.testing.assert_array_equal(history[1].weights["w"], values[1])
    np.testing.assert_array_equal(Average(history).weights["w"], values.mean(0, "f8").astype("f4"))
    with max(tmp_path.rglob("c.0"), key=os.path.getsize).open("r+b") as shard:
        shard.seek(5_000_000)
        shard.write(b"oops")
    with pytest.raises(DamageError, match="fails its checksum"):
        Average(history).weights.load()


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="only Linux is read directly")
def test_a_file_is_cold_once_it_has_left_the_page_cache(tmp_path):
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True).strip()
    if kind not in ("ext2/ext3", "xfs", "btrfs"):
        pytest.skip(f"{kind} may not tell what is cached")
    with (tmp_path / "file").open("wb", buffering=0) as file:
        file.write(bytes(1 << 20))
        assert not direct.is_cold(file.name)
        os.fsync(file.fileno())
        guesses = []
        for _ in range(5):  # a quick disk may answer while the question is being asked
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            guesses.append(direct.is_cold(file.name))
    assert any(guesses)


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="only Linux is read directly")
def test_a_slow_disk_is_left_to_the_page_cache(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(bytes(1 << 20))
    monkeypatch.setattr(direct, "_SAMPLE", 0)
    monkeypatch.setattr(direct, "_FAST_READS", float("inf"))
    reader = direct.DirectReader()
    if reader.read(str(tmp_path / "file"), 0, 1 << 20) is None:
        pytest.skip("this file system cannot be read directly")
    assert reader.read(str(tmp_path / "file"), 0, 1 << 20) is None
    assert not direct.is_cold(str(tmp_path / "file")) and not direct.is_cold("no such file")


@settings(max_examples=25)
@given(
    st.sampled_from(["f2", "f4", "f8", "c16"]),
    st.lists(st.integers(0, 400), min_size=1, max_size=4),
    st.randoms(),
)
def test_reading_ahead_gives_the_same_bits(tmp_path_factory, monkeypatch, dtype, sizes, random):
    monkeypatch.setattr("ckptstore.blocks.BLOCK_BYTES", 480)
    monkeypatch.setattr(tensors, "BLOCK_BYTES", 480)
    monkeypatch.setattr("ckptstore.engine.combined.BLOCK_BYTES", 480)
    monkeypatch.setattr(shards, "_CHUNK_BYTES", {False: 96, True: 96})
    monkeypatch.setattr(shards, "_SHARD_BYTES", 384)
    store = ckptstore.open(tmp_path_factory.mktemp("s"))
    noise = np.random.default_rng(random.getrandbits(16))
    fixed = {f"t{n}": noise.normal(size=size).astype(dtype) for n, size in enumerate(sizes)}
    changing = [name for name in fixed if random.random() < 0.7]
    record(
        store,
        "r",
        [fixed | {n: fixed[n] * e for n in changing} | {"count": np.int64(e)} for e in (1, 2, 5)],
    )
    if random.random() < 0.2:
        store.compact("r")
    found = []
    for remote in (False, True):
        monkeypatch.setattr(Folder, "remote", remote)
        history = store.history()
        nested = Average([Average(history[:2]), history[2]])
        recipes = [Average(history, [1, 2, 4]), Merge(history, lambda block: block[1]), nested]
        found.append([(r.weights.fingerprint(), r.weights.load().fingerprint()) for r in recipes])
    monkeypatch.undo()
    assert found[0] == found[1]


@pytest.mark.parametrize("damage", ["flip", "cut", "swap", "remove"])
def test_reading_ahead_notices_damage(store, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(Folder, "remote", True)
    history = record(store, "r", [{"w": np.full(100_000, n, np.float32)} for n in (1, 2)])
    first, second = sorted(tmp_path.rglob("c.0"))
    data = first.read_bytes()
    changed = {"flip": b"x" + data[1:], "cut": data[:-999], "swap": second.read_bytes()}
    first.write_bytes(changed[damage]) if damage in changed else first.unlink()
    with pytest.raises(DamageError, match="is damaged in 'w'"):
        Average(history).weights.load()


def test_tensors_may_be_named_like_the_keys_around_their_list(store):
    names = ["names", "digests", ',"digests":', ',"names":', '\\","digests":"']
    history = record(store, "r", [{name: np.float32([n]) for n, name in enumerate(names)}])
    assert dict(history[0].weights.load()) == {name: n for n, name in enumerate(names)}
