"""Where a checkpoint lands when its run, or its place in it, is named only in part."""

import enum

import numpy as np
import pytest

from ckptstore import CkptError

ZEROS, ONES = {"w": np.zeros(1)}, {"w": np.ones(1)}


def places(store):
    return [(c.epoch, c.step, c.tag) for c in store.history("run")]


@pytest.fixture
def begun(store):
    with store.record("run") as run:
        for epoch in (1, 2):
            run.add(ZEROS, epoch=epoch, step=100 * epoch)
    return store


@pytest.mark.parametrize("place", [{"step": 300}, {"step": 150}, {"epoch": 1, "tag": "ema"}])
def test_a_resume_that_would_sort_before_the_run_is_refused_and_abandons_nothing(begun, place):
    with begun.record("run", resume=True) as run:
        with pytest.raises(CkptError, match="must give both"):
            run.add(ONES, **place)
        run.add(ONES, epoch=3)
    assert places(begun) == [(1, 100, None), (2, 200, None), (3, None, None)]


@pytest.mark.parametrize("place", [{}, {"epoch": 2}, {"step": 200}])
def test_a_tag_takes_the_rest_of_its_place_from_the_checkpoint_before(begun, place):
    with begun.record("run", resume=True) as run:
        run.add(ONES, tag="ema", **place)
        run.add(ONES, tag="swa", **place)
    assert places(begun)[1:] == [(2, 200, None), (2, 200, "ema"), (2, 200, "swa")]


def test_an_unordered_resume_supersedes_nothing(begun):
    with begun.record(resume=begun.checkpoint("run:1"), ordered=False) as run:
        run.add(ONES, epoch=1, step=150)
    assert places(begun) == [(1, 100, None), (1, 150, None), (2, 200, None)]


@pytest.mark.parametrize("kind", [np.str_, lambda text: enum.Enum("E", {"A": text}, type=str).A])
def test_a_name_is_its_text_whatever_its_class(begun, kind):
    with begun.record(kind("run"), resume=True) as run:
        run.add({kind("w"): np.ones(1)})
    assert len(begun.runs()) == 1 and len(begun.history(kind("run"))) == 3
    assert begun.locate({kind("w"): np.ones(1)}) == begun.locate(ONES) is not None
    with begun.record(kind("run")) as run:
        run.add(ONES)
    assert len(begun.history("run")) == len(begun.history(run.exact_name)) == 1


def test_every_rank_resumes_from_the_same_epoch(begun, store, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with store.record("run", resume=True) as run:
        assert run.last_epoch == 2
        run.add(ONES, epoch=3, step=1000)
    assert len(store.history("run")) == 2


def test_a_nested_tree_and_a_bare_metric_are_explained(store):
    with store.record("run") as run:
        with pytest.raises(CkptError, match="Flatten it"):
            run.add({"params": ONES})
        with pytest.raises(CkptError, match="metrics need names"):
            run.add(ONES, metrics=0.3)
