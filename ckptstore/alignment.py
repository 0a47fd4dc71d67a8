"""Arrays that start on a cache line or a huge page. NumPy promises only 16 bytes."""

from ctypes import addressof, c_char

import numpy as np

HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def aligned(count: int, dtype: np.dtype, boundary: int = _CACHE_LINE) -> np.ndarray:
    """An empty flat array."""
    memory = np.empty(count * dtype.itemsize + boundary, np.uint8)
    # `memory.ctypes` runs Python code, which shows in the time of an average.
    return np.ndarray(count, dtype, memory, -addressof(c_char.from_buffer(memory)) % boundary)


def to_fill(count: int, dtype: np.dtype) -> np.ndarray:
    """An empty flat array for threads to fill, a block each.

    A large one starts on a huge page, as its blocks then do, so that no two threads fault on one.
    """
    is_large = count * dtype.itemsize >= 4 * HUGE_PAGE
    return aligned(count, dtype, HUGE_PAGE if is_large else _CACHE_LINE)
