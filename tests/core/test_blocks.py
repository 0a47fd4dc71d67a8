"""Cutting tensors into blocks."""

from itertools import chain

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ckptstore.blocks import BLOCK_BYTES, Spec, length, plan
from ckptstore.tensors import Arrays, load_apart


@given(st.lists(st.integers(0, 3_000_000), min_size=1, max_size=6), st.integers(1, 4))
def test_blocks_cover_the_tensors_and_give_threads_even_shares(sizes, ways):
    specs = {f"t{n}": Spec((size,), np.dtype("f4")) for n, size in enumerate(sizes)}
    blocks, reached = plan(specs, ways), {}
    for name, start, stop in chain(*blocks):
        assert reached.get(name, 0) == start
        reached[name] = stop
    assert list(reached.items()) == list(zip(specs, sizes, strict=True))
    nbytes = [4 * length(block) for block in blocks]
    assert max(nbytes) <= BLOCK_BYTES
    assert sum(nbytes[::ways]) <= sum(nbytes) / ways + BLOCK_BYTES / 8


_SIZES = st.sampled_from([0, 1, 1000, 700_000, 1 << 20, 2_500_000])


@given(st.lists(st.tuples(_SIZES, st.sampled_from(["i4", "u2"]), st.booleans()), max_size=6))
def test_tensors_loaded_apart_land_in_the_memory_given(kinds):
    arrays = {
        f"t{n}": np.arange(n, n + size).astype(dtype).reshape(1, size)
        for n, (size, dtype, _) in enumerate(kinds)
    }
    apart = {f"t{n}": np.zeros(size, dtype) for n, (size, dtype, own) in enumerate(kinds) if own}
    arrays |= {f"tied to {name}": array for name, array in arrays.items()}
    loaded = load_apart(Arrays(arrays), apart)
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        assert np.array_equal(loaded[name], array) and not np.shares_memory(loaded[name], array)
    assert not any(np.shares_memory(loaded[name], loaded[f"tied to {name}"]) for name in apart)
    assert all(np.array_equal(flat, arrays[name][0]) for name, flat in apart.items())


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=6))
def test_any_choice_of_tensors_streams_their_own_values(kinds):
    arrays = {f"t{n}": np.full(size, n, "f4") for n, (size, _) in enumerate(kinds)}
    chosen = [name for name, (_, wanted) in zip(arrays, kinds, strict=True) if wanted]
    for tensors in (Arrays(arrays), Arrays(arrays).load()):
        found = {piece.name: values.tolist() for piece, values in tensors.pieces(chosen)}
        assert found == {name: arrays[name].tolist() for name in chosen}
