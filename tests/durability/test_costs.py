"""Bytes and operations, counted."""

import numpy as np
import pytest

import ckptstore
from tests.durability.helpers import OPERATIONS, add, intercepted, record, seeds, size


def metered(location):
    """The store, and a list that gains an item for each operation and for each name it lists."""
    work = []

    def hook(name, arguments, proceed):
        result = proceed()
        work.extend([name] * (1 + len(result) if isinstance(result, list) else 1))
        return result

    return intercepted(location, hook, OPERATIONS), work


@pytest.mark.parametrize("compacted", [False, True])
def test_a_frozen_backbone_is_stored_once(store, compacted):
    chance = np.random.default_rng(0)
    backbone = {f"layer{n}": chance.random(25_000, "f4") for n in range(40)}
    with store.record("run") as run:
        for epoch in range(20):
            run.add(backbone | {"head": chance.random(10_000, "f4")}, metrics={"val_loss": epoch})
    if compacted:
        store.compact()
    assert size(store) < 1.02 * (4_040_000 + 19 * 40_000)


def test_a_few_constants_do_not_pin_a_dead_pack(store):
    chance = np.random.default_rng(0)
    with store.record("run", keep="last=1") as run:
        for _ in range(4):
            run.add({"mean": np.arange(100, dtype="f4"), "w": chance.random(250_000, "f4")})
    assert size(store) < 1.02 * 1_000_400
    assert store.history()[0].weights["mean"].tolist() == list(range(100))


def test_listing_a_run_does_not_depend_on_the_rest_of_the_store(new_location):
    store = record(ckptstore.open(new_location()), [1, 2, 3])

    def cost():
        store.history("run")
        watched, work = metered(store.location)
        assert len(watched.history("run")) == 3
        return sorted(work)  # a bucket is asked for the root and the listing together

    alone = cost()
    for number in range(4):
        record(store, [1, 2, 3], f"run-{number}")
    assert cost() == alone
    assert alone.count("get") == 1  # the root: the records come from the index


def test_a_commit_does_not_depend_on_the_length_of_the_run(new_location):
    store, work = metered(new_location())
    costs = []
    with store.record("run") as run:
        for epoch in range(1, 21):
            work.clear()
            add(run, epoch)
            run.flush()
            costs.append(len(work))
    assert len(set(costs[1:])) == 1


def test_nor_does_it_under_rules_that_keep_ever_more(store, monkeypatch):
    monkeypatch.setattr("ckptstore.archive.keeper._SHARE", 1 / 4)  # to level off in a short run
    store, work = metered(store.location)
    costs = []
    with store.record("run", keep="every=2") as run:
        for start in range(0, 240, 60):
            work.clear()
            for epoch in range(start + 1, start + 61):
                add(run, epoch)
            run.flush()
            costs.append(len(work))
    assert costs[-1] < 1.5 * costs[1]
    assert seeds(store) == list(range(2, 241, 2))


def test_constants_that_move_beside_an_empty_tensor_keep_their_values(store):
    with store.record("run") as run:
        for epoch in (1, 2, 3):
            moving = np.full(10_000, epoch, "f4")
            run.add({"empty": np.zeros(0, "f4"), "w": moving, "constant": np.full(4, 7, "f4")})
    assert [c.weights["constant"].tolist() for c in store.history()] == [[7] * 4] * 3


def test_copying_again_and_again_stores_a_frozen_backbone_once(store, tmp_path):
    frozen, target = np.arange(250_000, dtype="f4"), ckptstore.open(tmp_path / "copy")
    for sitting in range(3):
        with store.record("run", resume=True) as run:
            for epoch in (1, 2):
                run.add({"frozen": frozen, "head": np.float32([sitting, epoch])})
        store.copy("run", to=target)
    assert len(target.history()) == 6
    assert size(target, "archive.zarr/packs") < 1.1 * frozen.nbytes
