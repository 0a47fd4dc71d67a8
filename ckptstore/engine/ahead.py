"""Reading from a bucket ahead of the arithmetic, in a fixed amount of memory."""

from collections.abc import Generator, Iterable

import numpy as np

from ckptstore.parallel import ordered_map
from ckptstore.tensors import Block, Tensors, length

Read = tuple[Tensors, Block]


def read_ahead(reads: Iterable[Read], window: int) -> Generator[np.ndarray, None, None]:
    """Each read's values in turn, good until the next are asked for."""
    ring = [np.empty(0, np.uint8)] * (window + 1)

    def placed(number: int, read: Read) -> tuple[Read, np.ndarray]:
        tensors, block = read
        dtype, slot = tensors.specs[block[0].name].dtype, number % len(ring)
        if len(ring[slot]) < (nbytes := length(block) * dtype.itemsize):
            ring[slot] = np.empty(nbytes, np.uint8)
        return read, ring[slot][:nbytes].view(dtype)

    def fetch(job: tuple[Read, np.ndarray]) -> np.ndarray:
        (tensors, block), values = job
        tensors.read_into(block, values)
        return values

    # With fewer threads than buffers, each goes on to another read without waiting for the
    # oldest. Otherwise requests fall into waves, and the line idles between them.
    jobs = (placed(*numbered) for numbered in enumerate(reads))
    yield from ordered_map(fetch, jobs, window, threads=window * 5 // 6)
