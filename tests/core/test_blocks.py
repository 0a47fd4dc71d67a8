"""Cutting tensors into blocks."""

from itertools import chain

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ckptstore.blocks import BLOCK_BYTES, Spec, length, plan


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
