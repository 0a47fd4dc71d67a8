"""Reading round the page cache, on Linux.

Filling the cache takes more of the processor than averaging does, and pushes out what a training
run keeps there. A fast disk can simply be read again.
"""

import mmap
import os
import time
import weakref
from contextlib import suppress

import numpy as np

_PAGE = 4096
_HUGE_PAGE = 2 << 20
_SPILL = 256 << 10
_SMALLEST = 256 << 10
# A disk that gives one reader less than this is worth caching, once that much has been timed.
_FAST = 250e6
_SAMPLE = 32 << 20


def is_cold(path: str) -> bool:
    """Whether a large file seems to be out of the page cache."""
    with suppress(OSError, AttributeError), open(path, "rb", buffering=0) as file:
        if (size := os.fstat(file.fileno()).st_size) < _SMALLEST:
            return False
        # Asking fetches the page, so the next question must be about another.
        offset = _PAGE + int.from_bytes(os.urandom(4)) % (size - _PAGE)
        try:
            os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT)
        except BlockingIOError:
            return True
    return False


class DirectReader:
    """For one disk. It gives way to the page cache if that disk proves slow."""

    def __init__(self) -> None:
        self._bytes, self._seconds = 0, 0.0
        self._spare: list[memoryview] = []

    def read(self, path: str, offset: int, length: int) -> memoryview | None:
        """A range of a file, or None if an ordinary read should be made instead."""
        if length < _SMALLEST or (self._bytes > _SAMPLE and self._bytes < self._seconds * _FAST):
            return None
        skipped = offset % _PAGE
        pages = self._pages(skipped + length)
        started = time.perf_counter()
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            try:
                got = os.preadv(descriptor, [pages], offset - skipped)
            finally:
                os.close(descriptor)
        except OSError:  # not on this file system; or a fault, which the ordinary read explains
            return None
        self._bytes += got
        self._seconds += time.perf_counter() - started
        return pages[skipped:got][:length]

    def _pages(self, size: int) -> memoryview:
        """Memory that is lent again once nothing refers to it."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = _huge_pages(size)
        if len(memory) < size:
            memory = _huge_pages(size)
        loan = np.frombuffer(memory, np.uint8, size + -size % _PAGE)
        weakref.finalize(loan, self._spare.append, memory)
        return loan.data


def _huge_pages(size: int) -> memoryview:
    """Into these, a virtual disk can read five times as fast."""
    # Checksums take a read just past a huge page. Small pages serve for that, and cost less.
    size = -(-max(1, size - _SPILL) // _HUGE_PAGE) * _HUGE_PAGE + _SPILL
    memory = mmap.mmap(-1, _HUGE_PAGE + size, mmap.MAP_PRIVATE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    with suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memoryview(memory)[start : start + size]
