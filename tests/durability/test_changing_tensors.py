"""Tensors that pause, go back, empty or change their kind keep their bits through all upkeep."""

import random

import ml_dtypes
import numpy as np
import pytest

import ckptstore
from ckptstore.archive import parts, shards
from tests.durability.helpers import assert_sound

KINDS = [*["f4"] * 6, ml_dtypes.bfloat16, "i8", "u1", "c8"]


def noise(chance, size=None, kind=None):
    dtype = np.dtype(kind or chance.choice(KINDS))
    size = chance.choice([0, 0, 1, 3, 200, 1500]) if size is None else size
    return np.frombuffer(chance.randbytes(size * dtype.itemsize), dtype).copy()


def successor(chance, added, name, stillness):
    last, luck = added[-1][name], chance.random()
    if luck < 0.03:
        return noise(chance)
    if luck < 0.1:
        return chance.choice(added)[name]
    return last if chance.random() < stillness else noise(chance, last.size, last.dtype)


def described(weights):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in weights.items()}


@pytest.mark.parametrize("seed", range(12))
def test_every_checkpoint_holds_what_was_added(store, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(shards, "_CHUNK_BYTES", {False: 2048, True: 2048})
    monkeypatch.setattr(shards, "_SHARD_BYTES", 8192)
    monkeypatch.setattr(parts, "_PROBE_FROM", 5000)
    chance, copy = random.Random(seed), ckptstore.open(tmp_path / "copy")
    stillness = {name: chance.choice([0, 0.5, 1]) for name in "abcdefg"}
    added = [{name: noise(chance) for name in stillness}]
    upkeep = [store.compact, lambda: store.prune("last=6"), lambda: store.copy("run", to=copy)]
    for _ in range(3):
        with store.record("run", resume=True) as run:
            for _ in range(chance.randint(2, 6)):
                added.append({n: successor(chance, added, n, s) for n, s in stillness.items()})
                run.add(added[-1], epoch=len(added) - 1)
        for job in chance.sample(upkeep, 2):
            job()
    store.copy("run", to=copy)
    for place in (store, copy):
        assert_sound(place)
        for checkpoint in place.history():
            assert described(checkpoint.weights.load()) == described(added[checkpoint.epoch])
