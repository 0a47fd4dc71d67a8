"""Arrays that start on a cache line. NumPy promises only 16 bytes."""

import numpy as np

_CACHE_LINE = 64


def aligned(count: int, dtype: np.dtype) -> np.ndarray:
    """An empty flat array."""
    size = count * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(dtype)
