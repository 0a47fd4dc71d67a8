"""Compacted runs: what is read of a chain of differences, and that the values stay right."""

import random
from collections import Counter

import numpy as np
import pytest

import ckptstore
from ckptstore.archive import compression, packing, shards
from ckptstore.archive.parts import LONGEST_CHAIN
from ckptstore.blocks import Slice
from ckptstore.errors import DamageError
from tests.durability.helpers import assert_sound, find, flip, intercepted, interposed, size

SIZES = {"a": 700, "b": 1100, "empty": 0, "c": 300}
EPOCHS = LONGEST_CHAIN + 5


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(shards, "_CHUNK_BYTES", {False: 2048, True: 2048})
    monkeypatch.setattr(shards, "_SHARD_BYTES", 4096)


def record(store, epochs=EPOCHS, seed=0, stillness=0.0, **options):
    """Returns each epoch's weights. A tensor stays as it was with the chance `stillness`."""
    chance, added = np.random.default_rng(seed), []
    with store.record("run", **options) as run:
        for epoch in range(epochs):
            weights = {
                name: added[-1][name]
                if added and chance.random() < stillness
                else chance.normal(size=length).astype("f4")
                for name, length in SIZES.items()
            }
            added.append(weights)
            run.add(weights, metrics={"val_loss": abs(epoch - 11.3)})
    return added


def assert_holds(store, added):
    for checkpoint, weights in zip(store.history(), added, strict=True):
        found = checkpoint.weights.load()
        assert all(found[name].tobytes() == values.tobytes() for name, values in weights.items())


def counting(store, bytes_read):
    def hook(name, arguments, proceed):
        data = proceed()
        bytes_read[arguments[0]] += len(data)
        return data

    return intercepted(store.location, hook, ["read"])


@pytest.fixture
def encoded(monkeypatch):
    """Gains an entry for each chunk that is compressed."""
    chunks, encode = [], compression.encode

    def counted(values, **options):
        chunks.append(values.size)
        return encode(values, **options)

    monkeypatch.setattr(compression, "encode", counted)
    return chunks


@pytest.mark.parametrize("stillness", [0, 0.3, 0.7])
def test_blocks_read_in_any_order_hold_what_was_recorded(store, stillness):
    added, chance = record(store, stillness=stillness), random.Random(0)
    store.compact()
    history = store.history()
    blocks = [[Slice("a", 0, 700)], [Slice("a", 0, 9)], [Slice("a", 5, 700), Slice("b", 0, 600)]]
    blocks += [[Slice("b", 0, 600)], [Slice("b", 0, 600), Slice("empty", 0, 0), Slice("c", 0, 300)]]
    for block in chance.choices(blocks, k=60):
        for at in chance.choices(range(EPOCHS), k=4):
            expected = np.concatenate([added[at][name][start:stop] for name, start, stop in block])
            found = history[at].weights.read(block)
            assert found.tobytes() == expected.tobytes()
            found[:] = 0  # which must not reach what is remembered


@pytest.mark.parametrize("strategy", ["cs", "swa", "ema", "median"])
def test_neighbours_share_the_reading_of_their_chain(new_location, strategy):
    record(store := ckptstore.open(new_location()), LONGEST_CHAIN + 1)
    expected = store.ensemble(strategy).weights.load()
    store.compact()
    found = counting(store, bytes_read := Counter()).ensemble(strategy).weights.load()
    assert all(found[name].tobytes() == expected[name].tobytes() for name in SIZES)
    assert bytes_read.total() < 1.5 * size(store, "archive.zarr/packs")


def test_verify_reads_each_chunk_once(new_location):
    record(store := ckptstore.open(new_location()))
    store.compact()
    assert_sound(counting(store, bytes_read := Counter()), tidy=True)
    assert len(bytes_read) >= 2 * EPOCHS
    assert bytes_read.total() < size(store, "archive.zarr/packs")


def test_verify_names_what_a_damaged_link_reaches(store):
    record(store)
    store.compact()
    flip(find(store, "packs/*/00000013-*/c.0"), 100)
    reached = [damage.checkpoint for damage in store.verify().damage]
    assert reached == [f"run:{epoch}" for epoch in range(13, LONGEST_CHAIN + 2)]


def test_compressed_values_that_pass_their_crcs_are_held_to_their_digests(
    store, tmp_path, monkeypatch
):
    record(store, 3)
    with monkeypatch.context() as patch:  # memory that fails between hashing and compressing
        patch.setattr(packing, "as_bytes", lambda values: (values + 1).view(np.uint8).data)
        store.compact()
    assert [damage.tensors for damage in store.verify().damage] == [["a", "b", "c"]] * 3
    with pytest.raises(DamageError, match="does not match its digests"):
        store.copy("run", to=tmp_path / "copy")


@pytest.mark.parametrize("stillness", [0, 0.5])
def test_a_copy_compresses_nothing_again(store, new_location, encoded, stillness):
    added, target = record(store, stillness=stillness), ckptstore.open(new_location())
    store.compact()
    assert encoded
    encoded.clear()
    store.copy("run", to=target)
    assert not encoded
    assert_holds(target, added)
    assert_sound(target, tidy=True)


def test_a_copy_that_starts_within_a_chain_makes_chains_of_its_own(store, tmp_path):
    added, target = record(store, 5), ckptstore.open(tmp_path / "copy")
    store.copy("run", to=target)
    added += record(store, seed=1, resume=True)
    store.compact()
    store.copy("run", to=target)
    assert_holds(target, added)
    assert_sound(target, tidy=True)


def test_pruning_compresses_only_what_lost_its_base(store, encoded):
    added = record(store, 10)
    store.compact()
    each = len(encoded) // 10
    encoded.clear()
    store.prune("last=7")
    assert len(encoded) == each
    assert_holds(store, added[3:])
    assert_sound(store, tidy=True)


@pytest.mark.parametrize("copied_before", [False, True])
def test_a_copy_follows_a_chain_that_is_rewritten_under_it(store, tmp_path, copied_before):
    added = record(store, 3)
    if copied_before:
        store.copy("run", to=tmp_path / "copy")
    added += record(store, 4, seed=1, resume=True)
    store.compact()
    target = interposed(tmp_path / "copy", "put", "c.0", lambda: store.prune("last=4"))
    store.copy("run", to=target)
    held = [added[checkpoint.epoch - 1] for checkpoint in target.history()]
    assert len(held) >= 4
    assert_holds(target, held)
    assert_sound(target)


@pytest.mark.parametrize("pausing", [1, 500], ids=["moved to a pack of its own", "left behind"])
def test_a_tensor_that_pauses_costs_a_bucket_no_more_than_reading_apart(new_url, pausing):
    chance = np.random.default_rng(0)
    with (store := ckptstore.open(new_url())).record("run") as run:
        for epoch in range(12):
            moving = chance.normal(size=500).astype("f4")
            run.add({"w": moving, "pausing": np.full(pausing, epoch // 2, "f4")})
    store.compact()
    counting(store, together := Counter()).ensemble("swa").weights.load()
    apart = Counter()
    for at in range(-5, 0):
        counting(store, apart).history()[at].weights.load()
    assert together.total() <= apart.total() / (2 if pausing == 1 else 1)


@pytest.mark.parametrize("strategy", ["cs", "median"])
def test_members_in_any_order_read_their_chains_about_once(store, strategy):
    record(store)
    expected = store.ensemble(strategy, k=EPOCHS).weights.load()
    store.compact()
    bytes_read = Counter()
    found = counting(store, bytes_read).ensemble(strategy, k=EPOCHS).weights.load()
    assert all(found[name].tobytes() == expected[name].tobytes() for name in SIZES)
    assert bytes_read.total() <= size(store)


def test_a_small_tensor_that_pauses_does_not_split_a_chain(store):
    chance, added = np.random.default_rng(0), []
    with store.record("run") as run:
        for epoch in range(EPOCHS):
            added.append({"a": chance.random(4000, "f4"), "norm": np.full(9, epoch // 2, "f4")})
            run.add(added[-1])
    store.compact()
    bytes_read = Counter()
    assert_sound(counting(store, bytes_read))
    assert bytes_read.total() <= 1.1 * size(store)
    assert_holds(store, added)
