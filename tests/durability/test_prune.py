"""What the rules keep, and that nothing goes without being asked for."""

import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptstore
from ckptstore import CkptError
from tests.durability.helpers import add, assert_sound, keys, record, seeds, size, weights

LOSSES = [0.9, 0.8, 0.25, 0.7, 0.6, 0.5, 0.4, 0.1, 0.2, 0.3, float("nan"), 0.35]
EPOCHS = list(range(1, 13))


@pytest.fixture
def full(store):
    return record(store, EPOCHS, losses=LOSSES)


@pytest.mark.parametrize(
    ("keep", "left"),
    [
        ("last=2", [11, 12]),
        ("every=5", [5, 10]),
        ("best=3,lks=0", [3, 8, 9]),
        ("best=1", [4, 5, 6, 7, 8]),
        ("lks=2", [7, 8]),
        (" Best=2, last=1, every=5, lks=0", [5, 8, 9, 10, 12]),
        ("best=99", [*range(1, 11), 12]),
    ],
)
def test_rules_are_joined_by_union(full, keep, left):
    full.prune(keep)
    assert seeds(full) == left
    assert_sound(full, tidy=True)


def test_strategies_choose_as_they_did(full):
    def members():
        return [[c.epoch for c in full.ensemble(name).members] for name in ("best", "cs", "lks")]

    before = members()
    full.prune("best=5")
    assert members() == before and len(seeds(full)) < len(EPOCHS)


def test_the_direction_can_be_given(full):
    full.prune("best=2,lks=0", metric="seed", mode="max")
    assert seeds(full) == [11, 12]


def test_every_keeps_an_epoch_and_not_the_extra_weights_tagged_after_it(store):
    with store.record("run") as run:
        add(run, 1)
        add(run, 2)
        run.add(weights(7), metrics={"seed": 7}, tag="final")
    store.prune("every=2,last=1")
    assert seeds(store) == [2, 7]


def test_bad_rules_delete_nothing(full, ckpt):
    with full.record("unvalidated") as run:
        run.add(weights(1), metrics={"loss": 1})
    before = keys(full)
    for keep in ("", "5", "best", "best=-1", "best=1.5", "last=1,", "top=1", "last=0", "every=99"):
        ckpt("prune", "--keep", keep, "--run", "run", "--yes", code=1)
    ckpt("prune", "--keep", "last=1,last=2", "--yes", code=1)
    for flags in (["best=1", "--run", "*"], ["last=1", "--run", "run", "--metric", "val_los"]):
        assert "It has:" in ckpt("prune", "--yes", "--keep", *flags, code=1).stderr
    ckpt("prune", "--yes", code=2)
    ckpt("prune", "--all", "--yes", code=1)
    with pytest.raises(CkptError, match="is not a rule"):
        full.record("run", keep="last=-1")
    assert keys(full) == before


def test_a_dry_run_gives_reasons_and_the_bytes_that_will_go(full, ckpt):
    before, packs = keys(full), size(full, "archive.zarr/packs")
    [plan] = json.loads(ckpt("prune", "--keep", "best=1,last=1", "--dry-run", "--json").stdout)
    fates = {row["epoch"]: (row["action"], row["reason"]) for row in plan["checkpoints"]}
    assert [fates[epoch] for epoch in (1, 7, 8, 12)] == [
        ("remove", "no rule keeps it"),
        ("keep", "lks"),
        ("keep", "best, lks"),
        ("keep", "last"),
    ]
    assert keys(full) == before
    assert "Removed 6 checkpoints" in ckpt("prune", "--keep", "best=1,last=1", "--yes").stdout
    assert plan["bytes"] == packs - size(full, "archive.zarr/packs") > 0


def test_it_asks_first(full, ckpt):
    for answer in ("n\n", "\n", ""):
        assert "nothing was deleted" in ckpt("prune", "--keep=last=1", code=1, input=answer).stderr
    assert seeds(full) == EPOCHS
    ckpt("prune", "--keep", "last=1", input="y\n")
    assert seeds(full) == [12]


def test_a_whole_run_is_removed(new_location):
    store = record(record(ckptstore.open(new_location()), [1], "other"), [1, 2])
    gone = store.runs()[-1]
    gone.history[0].contents.cache("key", gone.history[0].weights)
    store.remove("run")
    assert not [key for key in keys(store) if gone.id in key]
    assert [run.name for run in store.runs()] == ["other"]
    assert_sound(store, tidy=True)


def test_a_plan_is_refused_once_the_run_has_changed_under_it(full):
    pruning, removal = full.prune("last=1", dry_run=True), full.remove("run", dry_run=True)
    record(full, [3], offset=10, resume=True)
    for plans in (pruning, removal):
        with pytest.raises(CkptError, match="has changed"):
            full.carry_out(plans)
    assert seeds(full) == [1, 2, 13]


def test_superseded_checkpoints_stay_until_pruned(full):
    before = keys(full)
    record(full, [3], offset=10, resume=full.checkpoint("run:2"))
    assert set(before) < set(keys(full))
    [done] = full.prune("last=99")
    assert list(done.removed.values()) == ["superseded"] * 10
    assert seeds(full) == [1, 2, 13]


def test_a_resume_from_a_checkpoint_that_is_gone_starts_from_its_place(full):
    start = full.checkpoint("run:6")
    full.prune("every=4")
    with full.record("run", resume=start) as run:
        assert run.last_epoch == 6
        add(run, 7, seed=17)
    assert seeds(full) == [4, 17]


def test_a_live_runs_newest_checkpoint_is_spared(new_location):
    store = ckptstore.open(new_location())
    with store.record("run") as run:
        for epoch in (1, 2, 3):
            add(run, epoch, loss=epoch)
        run.flush()
        store.prune("best=1,lks=0")
        add(run, 4)
    assert seeds(store) == [1, 3, 4]


def test_cached_arrays_go_with_their_checkpoint(store):
    first, second = record(store, [1, 2]).history()
    for checkpoint in (first, second):
        checkpoint.contents.cache("key", checkpoint.weights)
    store.prune("last=1")
    store.compact()
    assert first.contents.cached("key") is None
    assert second.contents.cached("key").fingerprint() == second.fingerprint


@settings(max_examples=15)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=12), st.integers(1, 3))
def test_keep_leaves_what_pruning_at_the_end_would(tmp_path_factory, losses, best):
    store, keep = ckptstore.open(tmp_path_factory.mktemp("keep")), f"best={best},last=1,every=6"
    epochs = EPOCHS[: len(losses)]
    record(store, epochs, "during", losses=losses, keep=keep)
    record(store, epochs, "after", losses=losses).prune(keep, "after")
    assert seeds(store, "during") == seeds(store, "after")
    assert_sound(store, tidy=True)


def test_keep_says_during_training_that_it_cannot_rank(store, capfd):
    with store.record("run", keep="best=1") as run:
        for epoch in range(25):
            run.add(weights(epoch), metrics={"loss": 1})
        run.flush()
        assert capfd.readouterr().err.count("--keep removed nothing") == 1
    assert len(store.history()) == 25


def test_an_empty_list_of_runs_is_not_the_latest_run(store, full):
    for job in (
        store.compact,
        store.verify,
        partial(store.prune, "last=1"),
        partial(store.ensemble, "cs"),
    ):
        with pytest.raises(CkptError, match="list of runs is empty"):
            job([])
    assert [checkpoint.epoch for checkpoint in store.history()] == EPOCHS
