"""A writer that takes up a run shares the unchanged tensors of the writer before it."""

from pathlib import Path

import numpy as np

from ckptstore.archive.garbage import collect, delete_records

BACKBONE = np.random.default_rng(0).random(100_000)


def weights(value):
    return {"backbone": BACKBONE, "head": np.float32([value])}


def add_one(store, value):
    with store.record("run", resume=True) as run:
        run.add(weights(value))


def shards(store):
    return sorted(Path(store.location).rglob("c.0"), key=lambda path: path.stat().st_size)


def test_many_resumes_store_a_frozen_backbone_once(store):
    for value in range(5):
        add_one(store, value)
    assert sum(path.stat().st_size for path in shards(store)) < 1.01 * BACKBONE.nbytes
    store.prune("last=1")
    np.testing.assert_equal(dict(store.checkpoint("run:5").weights), weights(4))


def test_a_prune_that_was_under_way_spares_what_the_resume_builds_on(store):
    add_one(store, 1)
    archive = store._archive
    [listing] = archive.list()
    with store.record("run", resume=True) as run:
        run.stage(weights(2))
        run.drain()
        delete_records(archive, listing.folder, [1])
        collect(archive, listing.folder)
        run.commit()
    np.testing.assert_equal(dict(store.checkpoint("run:2").weights), weights(2))


def test_damage_is_not_inherited(store):
    add_one(store, 1)
    shards(store)[-1].write_bytes(b"rot")
    add_one(store, 2)
    np.testing.assert_equal(dict(store.checkpoint("run:2").weights), weights(2))
