"""Working memory for arithmetic. Fresh pages would cost as much in faults as the sums do."""

import threading
from functools import cache

import numpy as np

from ckptstore.alignment import aligned

TILE = 1 << 20
"""Elements at a time, where temporaries are needed."""

_thread = threading.local()


def scratch_words(count: int) -> np.ndarray:
    """32-bit words that are good until this thread next asks."""
    if len(getattr(_thread, "words", ())) < count:
        _thread.words = aligned(count, np.dtype(np.int32))
    words: np.ndarray = _thread.words
    return words[:count]


@cache
def keep_freed(nbytes: int) -> None:
    """glibc keeps up to twice the largest block yet freed. Beyond that, every page faults again."""
    np.empty(nbytes, np.uint8)
