"""Any sequence of commands leaves what a list of tuples would."""

import itertools
from contextlib import suppress
from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import ckptstore
from ckptstore import CkptError
from ckptstore.archive.root import open_storage
from ckptstore.errors import StorageError
from tests.durability.helpers import add, assert_sound, failing, seed_of

LOSSES = st.lists(st.integers(1, 9), min_size=1, max_size=4)
WHICH = st.integers(0, 5)
WRITES_BEFORE_FAILURE = st.none() | st.integers(0, 40)


class Saved(NamedTuple):
    epoch: int
    loss: int
    seed: int


def found_in(store):
    return {
        run.exact_name: [Saved(c.epoch, c.metrics["val_loss"], seed_of(c)) for c in run.history]
        for run in store.runs()
    }


class Machine(RuleBasedStateMachine):
    def __init__(self, new_location):
        super().__init__()
        self.store, self.mirror = ckptstore.open(new_location()), ckptstore.open(new_location())
        self.runs, self.seeds = {}, itertools.count()

    def pick(self, which):
        return list(self.runs)[which % len(self.runs)]

    def extend(self, run, history, epoch, losses):
        for loss in losses:
            history.append(Saved(epoch, loss, next(self.seeds)))
            add(run, epoch, history[-1].seed, loss)
            epoch += 1
        self.runs[run.exact_name] = history

    def interrupted(self, job, writes):
        """Perhaps fail part of the way, and then do it properly."""
        if writes is not None:
            with suppress(StorageError):
                job(failing(self.store.location, writes))
        job(self.store)

    @initialize(losses=LOSSES)
    def begin(self, losses):
        self.record("a", losses)

    @rule(name=st.sampled_from("ab"), losses=LOSSES)
    def record(self, name, losses):
        with self.store.record(name) as run:
            self.extend(run, [], 1, losses)

    @rule(which=WHICH, back=st.integers(0, 3), losses=LOSSES, keep=st.booleans())
    def resume(self, which, back, losses, keep):
        name = self.pick(which)
        history = self.runs[name][: max(1, len(self.runs[name]) - back)]
        start = self.store.checkpoint(f"{name}:{history[-1].epoch}")
        with self.store.record(name, resume=start, keep="last=3" if keep else None) as run:
            self.extend(run, history, run.last_epoch + 1, losses)
        self.runs[name] = history[-3:] if keep else history

    @rule(which=WHICH, best=st.integers(1, 2), last=st.integers(0, 2), writes=WRITES_BEFORE_FAILURE)
    def prune(self, which, best, last, writes):
        name = self.pick(which)
        self.interrupted(lambda store: store.prune(f"best={best},last={last},lks=0", name), writes)
        history = self.runs[name]
        ranked = sorted(history, key=lambda saved: (saved.loss, saved.epoch))
        self.runs[name] = sorted({*ranked[:best], *history[::-1][:last]})

    @rule(which=WHICH, writes=WRITES_BEFORE_FAILURE)
    def compact(self, which, writes):
        self.interrupted(lambda store: store.compact(self.pick(which)), writes)

    @rule(which=WHICH, writes=WRITES_BEFORE_FAILURE)
    def copy(self, which, writes):
        name = self.pick(which)
        before = found_in(self.mirror).get(name, [])
        try:
            if writes is not None:
                with suppress(StorageError):
                    self.store.copy(name, to=failing(self.mirror.location, writes))
            self.store.copy(name, to=self.mirror)
        except CkptError as error:
            # Only if the source has done again an epoch that the mirror holds, or one before it.
            assert "went different ways" in str(error)
            assert min(s.epoch for s in set(self.runs[name]) - set(before)) <= before[-1].epoch
            self.mirror.remove(name)
            self.store.copy(name, to=self.mirror)
        after = found_in(self.mirror)[name]
        assert set(self.runs[name]) <= set(after)
        assert all(a.epoch < b.epoch and a.seed < b.seed for a, b in itertools.pairwise(after))

    @rule(which=WHICH)
    def remove(self, which):
        if len(self.runs) > 1:
            self.store.remove(name := self.pick(which))
            del self.runs[name]

    @rule(forget=st.booleans())
    def reopen(self, forget):
        if forget:
            open_storage(self.store.location).index_path.unlink(missing_ok=True)
        self.store = ckptstore.open(self.store.location)

    @invariant()
    def agrees_with_the_model(self):
        assert found_in(self.store) == self.runs

    def teardown(self):
        for store in (self.store, self.mirror):
            if store.runs():
                assert_sound(store)


def test_a_store_behaves_as_its_model_does(new_location):
    examples = 3 if "://" in new_location() else 30
    options = settings(max_examples=examples, stateful_step_count=15)
    run_state_machine_as_test(lambda: Machine(new_location), settings=options)
