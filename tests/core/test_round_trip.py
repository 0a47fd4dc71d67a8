import gc
import json
import math
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptstore
from ckptstore import tensors
from ckptstore.archive import shards
from ckptstore.blocks import Slice
from tests.core.helpers import assert_same_bits, record, record_paths, stock_reader

pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs")

DTYPES = sorted(
    {np.dtype(code) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"}
    | {np.dtype(getattr(ml_dtypes, name)) for name in dir(ml_dtypes) if name.startswith("float8")}
    | {np.dtype(ml_dtypes.bfloat16)},
    key=str,
)


def noise(random, shape, dtype):
    """Any bit pattern at all, NaN payloads included."""
    count = math.prod(shape) * dtype.itemsize
    return (
        random.integers(0, 2 if dtype.kind == "b" else 256, count, np.uint8)
        .view(dtype)
        .reshape(shape)
    )


def every_kind(seed):
    random = np.random.default_rng(seed)
    arrays = {}
    for dtype in DTYPES:
        arrays[f"{dtype}/matrix"] = noise(random, (7, 5), dtype)
        arrays[f"{dtype}/scalar"] = noise(random, (), dtype)
        arrays[f"{dtype}/empty"] = noise(random, (0, 3), dtype)
        arrays[f"{dtype}/zeros"] = np.zeros(9, dtype)
        arrays[f"{dtype}/strided"] = noise(random, (6, 8, 3), dtype)[::-2, 1::3].T
    return arrays


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Makes small tensors cross blocks, chunks and shards."""
    monkeypatch.setattr("ckptstore.blocks.BLOCK_BYTES", 480)
    monkeypatch.setattr(tensors, "BLOCK_BYTES", 480)
    monkeypatch.setattr(shards, "_CHUNK_BYTES", {False: 96, True: 96})
    monkeypatch.setattr(shards, "_SHARD_BYTES", 384)


@pytest.mark.parametrize("compacted", [False, True])
def test_every_type_and_shape_comes_back_to_us_and_to_zarr(store, compacted):
    written = [every_kind(1), every_kind(2)]
    record(store, "all", written)
    if compacted:
        store.compact("all")
    for checkpoint, path, arrays in zip(store.history(), record_paths(store), written, strict=True):
        assert list(checkpoint.weights) == list(arrays)
        assert_same_bits(checkpoint.weights, arrays)
        assert_same_bits(checkpoint.weights.load(), arrays)
        assert_same_bits(stock_reader()(store.location, path), arrays)
    assert store.verify().ok


def test_tensorstore_reads_every_pack(store, tiny_blocks):
    arrays = every_kind(3) | {"long": np.arange(1000, dtype=np.float32)}
    record(store, "all", [arrays], [math.nan])
    found = {}
    for pack in Path(store.location).glob("archive.zarr/packs/*/*-w*"):
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(pack)}}
        attrs = json.loads((pack / "zarr.json").read_text())["attributes"]
        values = tensorstore.open(spec).result().read().result().view(attrs["dtype"])
        for name, shape in zip(attrs["names"], attrs["shapes"], strict=True):
            found[name], values = (
                values[: math.prod(shape)].reshape(shape),
                values[math.prod(shape) :],
            )
    assert_same_bits(found, arrays)


@pytest.mark.filterwarnings("error")
def test_the_whole_hierarchy_is_valid_zarr_and_strict_json(store):
    record(store, "a", [{"w": np.ones(3)}] * 2, [math.nan, math.inf])
    root = Path(store.location, "archive.zarr")
    nodes = dict(zarr.open_group(root, mode="r").members(max_depth=None))
    assert set(nodes) == {p.relative_to(root).as_posix() for p in root.rglob("*") if p.is_dir()}
    for document in root.rglob("zarr.json"):
        json.loads(document.read_text(), parse_constant=pytest.fail)


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(0, 400), min_size=1, max_size=8),
    seed=st.integers(0, 2**16),
    compacted=st.booleans(),
)
def test_any_pattern_of_changes_reads_back(tmp_path_factory, tiny_blocks, sizes, seed, compacted):
    store, random = ckptstore.open(tmp_path_factory.mktemp("s")), np.random.default_rng(seed)
    dtypes = [np.dtype(random.choice(["f4", "f4", "f2", "u1"])) for _ in sizes]
    written, arrays = [], {}
    for _ in range(4):
        for number, (size, dtype) in enumerate(zip(sizes, dtypes, strict=True)):
            if f"t{number}" not in arrays or random.random() < 0.5:
                arrays[f"t{number}"] = noise(random, (size,), dtype)
        written.append(dict(arrays))
    record(store, "r", written)
    if compacted:
        store.compact()
    for checkpoint, arrays in zip(store.history(), written, strict=True):
        assert_same_bits(checkpoint.weights, arrays)
        assert_same_bits(checkpoint.weights.load(), arrays)
    assert_same_bits(stock_reader()(store.location, record_paths(store)[-1]), written[-1])


def test_a_change_past_the_start_of_a_large_tensor_is_seen(store):
    first = np.zeros(200_000, np.float32)
    second = first.copy()
    second[-1] = 1
    history = record(store, "r", [{"w": first}, {"w": second}, {"w": first.reshape(2, -1)}])
    assert [c.weights["w"].sum() for c in history] == [0, 1, 0]
    assert history[2].weights["w"].shape == (2, 100_000)


def test_many_tensors_make_few_files(store):
    record(store, "r", [{f"t{n}": np.full(4, n, np.float32) for n in range(2000)}])
    assert sum(path.is_file() for path in Path(store.location).rglob("*")) < 15


def test_the_callers_arrays_are_copied_before_add_returns(store):
    array = np.zeros(100_000, np.float32)
    with store.record("r") as run:
        for epoch in range(1, 9):
            array[:] = epoch
            run.add({"w": array})
    assert [set(c.weights["w"]) for c in store.history()] == [{n} for n in range(1, 9)]


def test_tied_arrays_are_stored_once_and_keep_both_names(store):
    shared = np.arange(6.0)
    [checkpoint] = record(store, "r", [{"a": shared, "b": shared, "equal": shared.copy()}])
    assert checkpoint.weights.aliases == {"b": "a"}
    assert_same_bits(checkpoint.weights, dict.fromkeys(["a", "b", "equal"], shared))


def test_big_endian_arrays_keep_their_values(store):
    [checkpoint] = record(store, "r", [{"w": np.array([1.5, -2], ">f4")}])
    assert checkpoint.weights["w"].tolist() == [1.5, -2]


def test_it_works_without_vectored_io(store, monkeypatch, tiny_blocks):
    monkeypatch.delattr(os, "preadv")
    arrays = {"w": np.arange(1000.0)}
    assert_same_bits(record(store, "r", [arrays])[0].weights, arrays)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"w": np.array(["a"])}, "tensor 'w' holds"),
        ({"w": np.array([None])}, "tensor 'w' holds"),
        ({"w": [[1], [1, 2]]}, "tensor 'w'"),
        ({1: np.ones(1)}, "names must be text"),
        ({}, "no weights"),
        ([np.ones(1)], "not list"),
    ],
)
def test_what_is_not_weights_is_refused(store, weights, message):
    with store.record("r") as run, pytest.raises(ckptstore.CkptError, match=message):
        run.add(weights)


@given(st.randoms(use_true_random=False), st.booleans())
def test_a_block_may_ask_for_any_slices_in_any_order_and_twice(
    tmp_path_factory, tiny_blocks, random, compacted
):
    store = ckptstore.open(tmp_path_factory.mktemp("store"))
    sizes = {name: random.randint(0, 200) for name in "abcd"}
    arrays = {name: np.arange(size) + 1000.0 * ord(name) for name, size in sizes.items()}
    with store.record() as run:
        run.add(arrays)
        run.add(arrays := arrays | {"b": -arrays["b"]})
    if compacted:
        store.compact()
    names = random.choices("abcd", k=random.randint(1, 6))
    block = [Slice(n, *sorted(random.choices(range(sizes[n] + 1), k=2))) for n in names]
    expected = np.concatenate([arrays[name][start:stop] for name, start, stop in block])
    assert np.array_equal(store.history()[-1].weights.read(block), expected)


@pytest.mark.parametrize("enabled", [True, False])
def test_garbage_is_not_collected_while_weights_are_taken_and_is_as_before_afterwards(
    store, enabled
):
    seen = []

    class Watched:
        def __array__(self, *args, **kwargs):
            seen.append(gc.isenabled())
            return np.ones(2)

    (gc.enable if enabled else gc.disable)()
    try:
        with store.record() as run:
            run.add({"w": Watched()})
            seen.append(gc.isenabled())
            with pytest.raises(ckptstore.CkptError, match="no weights"):
                run.add({})
            seen.append(gc.isenabled())
    finally:
        gc.enable()
    assert seen == [False, enabled, enabled]
