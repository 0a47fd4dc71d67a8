import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import ckptstore
from ckptstore import CkptError
from ckptstore.archive import compact, shards
from ckptstore.archive.parts import LONGEST_CHAIN
from ckptstore.errors import DamageError, StorageError
from tests.durability.helpers import (
    assert_sound,
    contents,
    failing,
    find,
    flip,
    intercepted,
    interposed,
    keys,
    record,
    seed_of,
    seeds,
    size,
)


def drifting(store, epochs, length):
    """Weights that move a little each epoch, as in training."""
    chance = np.random.default_rng(0)
    values = chance.normal(size=length).astype("f4")
    with store.record("run") as run:
        for epoch in range(1, epochs + 1):
            values += chance.normal(size=length).astype("f4") * 1e-4
            run.add({"w": values}, metrics={"val_loss": 1 / epoch})
    return store


def raw(store):
    return [{n: a.tobytes() for n, a in c.weights.load().items()} for c in store.history("run")]


def test_compaction_keeps_every_bit(new_location, monkeypatch):
    monkeypatch.setattr(shards, "_CHUNK_BYTES", {False: 256, True: 512})
    monkeypatch.setattr(shards, "_SHARD_BYTES", 1024)  # so that packs have several of each
    store, chance = ckptstore.open(new_location()), np.random.default_rng(0)
    kinds = ["f2", "f4", "f8", "c8", "i1", "u8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    added = []
    with store.record("run") as run:
        for nbytes in (1600, 1600, 800):  # any bits at all: NaNs, infinities, differences that wrap
            arrays = {str(kind): np.frombuffer(chance.bytes(nbytes), kind) for kind in kinds}
            arrays |= {"flags": chance.random(9) < 0.5, "empty": np.zeros((0, 3), "i2")}
            added.append({name: array.tobytes() for name, array in arrays.items()})
            run.add(arrays)
    before = store.history().rows()
    store.compact()
    assert (raw(store), store.history().rows()) == (added, before)
    assert_sound(store, tidy=True)


def test_a_compacted_run_is_smaller_and_averages_the_same(store, ckpt):
    drifting(store, 8, 20_000)
    before = store.ensemble("cs").weights["w"]
    [result] = json.loads(ckpt("compact", "--json").stdout)
    assert result["bytes_after"] < 0.6 * result["bytes_before"]
    assert store.ensemble("cs").weights["w"].tobytes() == before.tobytes()
    done = contents(find(store, "runs").parent)
    ckpt("compact")
    assert contents(find(store, "runs").parent) == done


def test_chains_are_bounded_and_pruning_frees_their_links(store):
    drifting(store, 2 * LONGEST_CHAIN + 6, 5000).compact()
    before, shards_read = raw(store), []

    def hook(name, arguments, proceed):
        shards_read[-1].add(arguments[0])
        return proceed()

    for at in range(len(before)):
        shards_read.append(set())
        intercepted(store.location, hook, ["read"]).history()[at].weights.load()
    assert max(map(len, shards_read)) == LONGEST_CHAIN + 1
    store.prune("every=15")
    assert raw(store) == [before[14], before[29]]
    assert size(store, "archive.zarr/packs") < 2 * 20_000
    assert_sound(store, tidy=True)


def test_memory_does_not_grow_with_the_chain(store):
    drifting(store, LONGEST_CHAIN + 1, 1 << 17).compact()
    history = store.history()

    def peak(checkpoint):
        tracemalloc.start()
        try:
            checkpoint.weights.load()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(history[-1]) < 1.5 * peak(history[1])


def test_compaction_lets_old_packs_go_as_it_proceeds(store, monkeypatch):
    monkeypatch.setattr(compact, "_COLLECT_AFTER_BYTES", 0)
    record(store, range(1, 19))
    old = []

    def look():
        old.extend(key for key in keys(store) if key.endswith("-g0/zarr.json"))

    interposed(store.location, "publish", "00000018-g1", look).compact()
    assert len(old) == 2
    assert seeds(store) == list(range(1, 19))


def test_an_interrupted_compaction_keeps_what_it_had_done(store):
    def fail():
        raise StorageError("interrupted.")

    record(store, [1, 2, 3])
    with pytest.raises(StorageError):
        interposed(store.location, "publish", "00000003-g1", fail).compact()
    done = [key for key in keys(store) if "-g1/" in key]
    assert len(done) == 2 and "00000002-g0" not in "".join(keys(store))
    store.compact()
    assert set(done) < set(keys(store))
    assert seeds(store) == [1, 2, 3]


def test_a_checkpoint_pruned_under_a_compaction_stays_away_without_a_mark(store):
    def prune():  # on a disk too full for the mark
        def hook(name, arguments, proceed):
            raise StorageError("full.")

        intercepted(store.location, hook, ["publish"]).prune("last=1")

    record(store, [1, 2])
    interposed(store.location, "put", "c.0", prune).compact()
    assert seeds(store) == [2]


@pytest.mark.parametrize("compacted", [False, True])
def test_a_copy_is_the_same_run(new_location, compacted):
    source, target = (ckptstore.open(new_location()) for _ in range(2))
    record(source, [1, 2, 3], command=["python", "train.py"])
    record(source, [2], offset=10, resume=True)
    if compacted:
        source.compact()
    assert source.copy("run", to=target)[0].copied == 4
    [original], [copy] = source.runs(), target.runs()
    assert copy.row() == original.row() and copy.history.rows() == original.history.rows()
    record(source, [3], offset=10, resume=True)
    [again] = source.copy("run", to=target)
    assert (again.copied, again.already_there) == (1, 4)
    assert seeds(target) == [1, 12, 13]
    assert source.copy("run", to=failing(target.location, 0))[0].copied == 0
    assert_sound(target, tidy=True)


def test_a_copy_that_does_not_read_back_is_never_committed(store, new_location):
    def hook(name, arguments, proceed):
        if "/00000002-w" in arguments[0] and arguments[0].endswith("c.0"):
            arguments[1][0] = bytes(len(arguments[1][0]))
        return proceed()

    target = intercepted(new_location(), hook, ["put"])
    with pytest.raises(DamageError, match="the copy of run:2 did not read back"):
        record(store, [1, 2]).copy("run", to=target)
    assert seeds(target) == [1]
    assert_sound(target, tidy=True)


@pytest.mark.parametrize("pattern", ["packs/*/00000002-*/c.0", "runs/*/*/00000002-g0/zarr.json"])
def test_a_copy_restores_what_was_set_aside(store, ckpt, tmp_path, pattern):
    record(store, [1, 2, 3])
    ckpt("copy", "run", "--to", "backup")
    flip(find(store, pattern))
    ckpt("verify", "--repair")
    assert seeds(store) == [1, 3]
    ckpt("copy", "run", "--store", "backup", "--to", store.location)
    assert seeds(store) == [1, 2, 3]
    assert_sound(store, tidy=True)


@pytest.mark.parametrize("way", ["both continued", "pruned since", "went back after pruning"])
def test_two_histories_are_never_mixed(store, tmp_path, way):
    target = ckptstore.open(tmp_path / "target")
    record(store, [1, 2, 3], losses=[1, 2, 3]).copy("run", to=target)
    if way == "went back after pruning":
        store.prune("best=1")
        record(store, [2], offset=10, resume=True)
    else:
        record(store, [4], offset=10, resume=True)
        record(target, [4, 5], offset=20, resume=True)
    if way == "pruned since":
        target.prune("last=1")
    before = seeds(target)
    with pytest.raises(CkptError, match="went different ways"):
        store.copy("run", to=target)
    assert seeds(target) == before


def test_a_run_goes_to_another_store_and_comes_back_longer(store, tmp_path):
    away = ckptstore.open(tmp_path / "away")
    record(store, [1, 2, 3, 4], losses=[1, 1, 1, 2]).prune("best=3")
    store.copy("run", to=away)
    record(away, [4, 5], resume=True, keep="last=2").copy("run", to=store)
    assert [seed_of(checkpoint) for checkpoint in store.history()] == [1, 2, 3, 4, 5]
