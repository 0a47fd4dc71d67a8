"""Keeping a command's memory close to what it is using."""

import ctypes
import os
import sys

_M_ARENA_MAX = -8


def share_between_threads() -> None:
    """glibc gives each thread a heap of its own, and each keeps the blocks that it has freed.

    That is 50 to 80 MiB when reading from a bucket, and up to 200 in an import. Call this before
    threads start.
    """
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)(_M_ARENA_MAX, 1)  # musl has none
