"""Writers, pruners, compactions and readers at once."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import ckptstore
from ckptstore import CkptError
from ckptstore.errors import PrunedError
from tests.durability.helpers import (
    add,
    assert_sound,
    exit_code,
    fork,
    intercepted,
    interposed,
    keys,
    record,
    seed_of,
    seeds,
)


def interleave(location, seed, *jobs):
    """Run jobs on one store, switching between them by chance at storage operations."""
    chance, turn = random.Random(seed), threading.Condition()
    rate = chance.choice([0.01, 0.03, 0.1, 0.3])
    running = list(range(len(jobs)))
    now = chance.choice(running)

    def pause(me):
        nonlocal now
        with turn:
            if now == me and chance.random() < rate:
                now = chance.choice(running)
                turn.notify_all()
            turn.wait_for(lambda: now == me)

    def run(me):
        nonlocal now

        def hook(name, arguments, proceed):
            pause(me)
            result = proceed()
            pause(me)
            return result

        try:
            pause(me)
            jobs[me](intercepted(location, hook))
        finally:
            with turn:
                running.remove(me)
                now = chance.choice(running or [None])
                turn.notify_all()

    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(run, me) for me in range(len(jobs))]:
            future.result()


def schedules(new_location):
    for seed in range(2 if "://" in new_location() else 25):
        yield ckptstore.open(new_location()), seed


def unless(*excuses):
    """A job that may be refused, but only for one of these reasons."""

    def guard(job):
        def guarded(store):
            try:
                job(store)
            except CkptError as error:
                assert any(excuse in str(error) for excuse in excuses), error

        return guarded

    return guard


unless_taken = unless("taken over", "writer already")


def read_all(store):
    for checkpoint in store.history("run"):
        with suppress(PrunedError):
            seed_of(checkpoint)


def test_pruning_beside_a_writer(new_location):
    def write(store):
        with store.record("run", resume=True) as run:
            for epoch in (2, 3, 4, 5):
                add(run, epoch, loss=epoch)
                run.flush()

    def prune(store):
        for _ in range(3):
            unless("has changed")(lambda store: store.prune("best=1,lks=0", "run"))(store)

    for store, seed in schedules(new_location):
        record(store, [1])
        interleave(store.location, seed, write, prune, read_all, assert_sound)
        assert seeds(store)[0] == 1
        assert_sound(store)
        store.prune("best=1,lks=0")
        assert_sound(store, tidy=True)


def test_pruning_beside_a_compaction(new_location):
    def prune(store):
        store.prune("every=2", "run")
        assert [c.epoch for c in store.history("run")] == [2, 4]

    def read(store):
        for _ in range(3):
            assert {2, 4} <= {c.epoch for c in store.history("run")}
        read_all(store)

    for store, seed in schedules(new_location):
        record(store, [1, 2, 3, 4])
        interleave(store.location, seed, prune, unless_taken(lambda s: s.compact()), read)
        assert seeds(store) == [2, 4]
        store.compact()
        assert seeds(store) == [2, 4]
        assert_sound(store, tidy=True)


def test_a_resume_beside_compactions(new_location):
    def write(store):
        with store.record("run", resume=True) as run:
            add(run, 3, seed=13)
            run.flush()

    for store, seed in schedules(new_location):
        record(store, [1, 2, 3])
        compact = unless_taken(lambda store: store.compact())
        interleave(store.location, seed, write, compact, compact, assert_sound)
        assert seeds(store) == [1, 2, 13]
        assert_sound(store)


def test_copying_beside_pruning_and_compaction(new_location, tmp_path):
    for store, seed in schedules(new_location):
        record(store, [1, 2, 3, 4])
        target = ckptstore.open(tmp_path / str(seed))
        interleave(
            store.location,
            seed,
            lambda store, target=target: store.copy("run", to=target),
            lambda store: (store.compact(), store.prune("every=2")),
        )
        assert {2, 4} <= set(seeds(target))
        assert_sound(target, tidy=True)


def test_a_listing_does_not_miss_a_record_that_is_being_replaced(store):
    record(store, [1]).compact()
    record(store, [2], resume=True)

    def hook(name, arguments, proceed):
        names = proceed()
        if "00000002-g0" in names:
            store.compact()
        return names

    assert len(intercepted(store.location, hook, ["children"]).history("run")) == 2


@pytest.mark.parametrize("operation", ["children", "documents", "exists"])
def test_a_store_that_is_being_made_is_not_taken_for_damaged(new_location, operation):
    store = ckptstore.open(new_location())
    reader = interposed(store.location, operation, "", lambda: record(store, [1]))
    assert [run.name for run in reader.runs()] == ["run"]


def test_a_chosen_checkpoint_outlives_compaction_and_names_its_pruning(new_location):
    store = record(ckptstore.open(new_location()), [1, 2])
    first, second = store.history()
    opened = second.weights
    store.compact()
    assert opened["head"].tobytes() == store.history()[1].weights["head"].tobytes()
    store.prune("last=1")
    assert seed_of(second) == 2
    with pytest.raises(PrunedError, match="run:1 has been pruned"):
        seed_of(first)


def test_a_second_writer_on_this_machine_is_refused(new_location):
    store = ckptstore.open(new_location())
    with store.record("run") as run:
        add(run, 1)
        run.flush()
        with pytest.raises(CkptError, match=f"writer already: process {os.getpid()}"):
            store.record("run", resume=True)
        with pytest.raises(CkptError, match="still recording"):
            store.remove("run")
        assert "still recording" in store.compact()[0].skipped
        add(run, 2)
    assert seeds(store) == [1, 2]


def test_of_two_simultaneous_claims_one_wins(new_location):
    store = record(ckptstore.open(new_location()), [1])
    winner = []
    late = interposed(
        store.location, "publish", "writer-2", lambda: winner.append(store.record(resume=True))
    )
    with pytest.raises(CkptError, match="writer already"):
        late.record(resume=True)
    with winner[0] as run:
        add(run, 2)
    assert seeds(store) == [1, 2]


def test_another_machine_takes_over_and_the_first_writer_is_told(new_location, elsewhere):
    store = ckptstore.open(new_location())
    first = store.record("run", keep="last=1")
    add(first, 1)
    first.flush()
    elsewhere()
    record(store, [2, 3], offset=10, resume=True)
    add(first, 2)
    with pytest.raises(CkptError, match="taken over"):
        first.close()
    assert seeds(store) == [1, 12, 13]  # nor do its rules prune what is no longer its own


def test_a_commit_that_slips_in_after_a_takeover_is_superseded(new_location, elsewhere):
    store, second = ckptstore.open(new_location()), []

    def take_over():
        elsewhere()
        second.append(store.record("run", resume=True))

    record(interposed(store.location, "publish", "00000002-g0", take_over), [1, 2])
    with second[0] as run:
        add(run, 2, seed=12)
        add(run, 3, seed=13)
    assert seeds(store) == [1, 12, 13]


def test_a_preempted_writers_packs_are_freed_at_once(new_location, elsewhere):
    store = ckptstore.open(new_location())
    with store.record("run") as preempted:
        for epoch in range(1, 6):
            add(preempted, epoch)
        preempted.flush()
        elsewhere()
        record(store, [6], resume=True, keep="last=2")
        packs = {key.split("/")[3][:8] for key in keys(store, "archive.zarr/packs") if "-w" in key}
        assert packs == {"00000001", "00000005", "00000006"}  # the first has the frozen tensor


def test_upkeep_never_displaces_training_on_another_machine(new_location, tmp_path, elsewhere):
    store, fuller = ckptstore.open(new_location()), ckptstore.open(tmp_path / "fuller")
    with store.record("run") as run:
        add(run, 1)
        add(run, 2)
        run.flush()
        store.copy("run", to=fuller)
        store.prune("last=1")
        elsewhere()
        assert "--abandoned" in store.compact()[0].skipped
        with pytest.raises(CkptError, match="--abandoned"):
            fuller.copy("run", to=store)
        add(run, 3)
        run.flush()
        assert fuller.copy("run", to=store, abandoned=True)[0].copied == 1
    assert seeds(store) == [1, 2, 3]


def test_a_process_that_cannot_be_inspected_is_not_taken_for_dead(store, monkeypatch):
    import psutil

    def hidden(pid):
        raise psutil.NoSuchProcess(pid)

    with store.record("run") as run:
        add(run, 1)
        run.flush()
        monkeypatch.setattr(psutil, "Process", hidden)
        assert store.runs()[0].state == "open"


def test_eight_processes_record_while_others_read_and_prune(store, tmp_path):
    record(ckptstore.open(tmp_path / "warm-up"), [1]).prune("last=1")
    done = tmp_path / "done"

    def write(number):
        record(store, range(1, 13), f"run-{number}", offset=100 * number)

    def read():
        while not done.exists():
            for checkpoint in (c for run in store.runs() for c in run.history):
                with suppress(PrunedError):
                    seed_of(checkpoint)

    def prune():
        while not done.exists():
            for run in store.runs():
                unless("has changed")(lambda s, run=run: s.prune("last=2,every=5", run.name))(store)

    others = [fork(job) for job in (read, prune, prune)]
    codes = [exit_code(pid) for pid in [fork(write, number) for number in range(8)]]
    done.touch()
    assert codes + [exit_code(pid) for pid in others] == [0] * 11
    store.prune("last=2,every=5", "*")
    for number in range(8):
        assert seeds(store, f"run-{number}") == [100 * number + e for e in (5, 10, 11, 12)]
    assert_sound(store, tidy=True)


def test_a_fork_during_recording(store):
    def child():
        with pytest.raises(CkptError, match="belongs to the process that opened it"):
            add(run, 7)
        run.close()  # as leaving the `with` block would
        record(store, [1], "child")

    record(store, [1], "warm-up")
    with store.record("run") as run:
        add(run, 1)
        assert exit_code(fork(child)) == 0
        add(run, 2)
        run.flush()
        assert {r.name: r.state for r in store.runs()}["run"] == "recording"
    assert (seeds(store), seeds(store, "child")) == ([1, 2], [1])


def test_only_the_first_rank_records(store, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    record(store, [1])
    assert not os.path.exists(store.location)
