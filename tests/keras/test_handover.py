import gc
import weakref
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from ckptstore import Average
from ckptstore.alignment import aligned
from ckptstore.models import weights_of
from ckptstore.models.keras import handover
from ckptstore.models.keras.capturing import view


def large_model(seed, dtype="float32"):
    """An embedding has sparse updates, and a dense layer has whole ones."""
    keras.utils.set_random_seed(seed)
    layers = [
        keras.layers.Embedding(2100, 1024, dtype=dtype),
        keras.layers.Dense(2100, dtype=dtype),
    ]
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def bits(model):
    return [weights.tobytes() for weights in model.get_weights()]


def recorded(store, model):
    with store.record("run") as run:
        run.add(model)
    return Average(store.history("run").last())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_large_weights_train_on_as_the_recorded_ones_do(store, dtype):
    original, restored, bystander = (large_model(seed, dtype) for seed in range(3))
    before, recipe = bits(original), recorded(store, original)
    recipe.load_into(restored)
    recipe.load_into(bystander)
    assert bits(restored) == before
    for model in (original, restored):
        model.train_on_batch(np.arange(4), np.full((4, 2100), 100, "f4"))
    assert bits(restored) == bits(original) != before
    assert bits(bystander) == before


def test_tensorflow_keeps_what_was_read_and_frees_it_when_replaced(store, monkeypatch):
    made, allocated = {}, []

    def watched(count, dtype):
        array = aligned(count, dtype)
        allocated.append(count)
        made[array.ctypes.data] = weakref.ref(array.base)
        return array

    monkeypatch.setattr(handover, "aligned", watched)
    model = large_model(1)
    recipe = recorded(store, large_model(0))
    for _ in range(3):
        recipe.load_into(model)
    held = {view(matrix).ctypes.data for matrix in model.weights[:2]}
    gc.collect()
    assert {address for address, memory in made.items() if memory() is not None} == held
    assert len(allocated) == 3 * 2


@pytest.mark.parametrize("compiled", [False, True])
def test_variables_restored_from_one_tied_tensor_train_apart(store, compiled):
    def twins():
        ids = keras.Input((2,), dtype="int32")
        tables = [keras.layers.Embedding(1100, 1024)(ids[:, side]) for side in (0, 1)]
        model = keras.Model(ids, keras.layers.Dense(1)(tables[0] - 2 * tables[1]))
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=compiled)
        return model

    original, restored = twins(), twins()
    original.weights[1].assign(original.weights[0].numpy())
    arrays = dict(weights_of(original).load())
    first, second, *_ = arrays
    with store.record("run") as run:
        run.add(arrays | {second: arrays[first]})
    recipe = Average(store.history("run").last())
    assert recipe.weights.aliases == {second: first}
    for _ in range(2):  # after sparse updates, TensorFlow assigns in another way
        recipe.load_into(restored)
        original.set_weights([recipe.weights[name] for name in arrays])
        for model in (original, restored):
            model.train_on_batch(np.array([[0, 1], [2, 3]]), np.ones(2))
        assert bits(restored) == bits(original)


def test_a_layer_that_loads_in_its_own_way_may_write_to_its_values(store):
    class Doubling(keras.layers.Embedding):
        def load_own_variables(self, store):
            self._embeddings.assign(store["0"])
            store["0"] *= 2

    original, restored = (
        keras.Sequential([keras.Input((), dtype="int32"), Doubling(1100, 1024)]) for _ in range(2)
    )
    recorded(store, original).load_into(restored)
    assert bits(restored) == bits(original)


@pytest.mark.parametrize("order", "CFKA")
def test_a_layer_that_copies_its_values_gets_what_numpy_would_give(order):
    values = np.arange(1 << 20, dtype="f4").reshape(512, -1)
    custom = SimpleNamespace(load_own_variables=lambda store: None)
    found, expected = handover.for_layer(custom, values).T.copy(order), values.T.copy(order)
    assert found.strides == expected.strides and np.array_equal(found, expected)
    assert not np.shares_memory(found, values)
