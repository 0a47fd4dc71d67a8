"""Reading and writing round the page cache, on Linux.

Filling the cache takes more of the processor than averaging or recording does, and pushes out what
a training run keeps there. A fast disk can simply be read again.
"""

import ctypes
import errno
import io
import mmap
import os
import sys
import time
import weakref
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial

import numpy as np

from ckptstore.alignment import HUGE_PAGE

PAGE = max(4096, mmap.PAGESIZE)
_SPILL = 256 << 10
_SMALLEST = 256 << 10
_RWF_NOWAIT = 8
_SAMPLE = 32 << 20
# Bytes a second, to one thread. What is not cached as it is written must be read back from the
# disk, so more is asked of a disk for writing.
_FAST_READS, _FAST_WRITES = 250e6, 600e6


class _Pace:
    """Whether a disk is fast. It is taken to be until enough has been timed."""

    def __init__(self, rate: float) -> None:
        self._rate, self._timed, self._quick = rate, 0, 0

    @property
    def is_fast(self) -> bool:
        # Not by the mean, which one stall would spoil for good.
        return self._timed <= _SAMPLE or 3 * self._quick >= self._timed

    def note(self, nbytes: int, started: float) -> None:
        self._quick += nbytes * (nbytes >= (time.perf_counter() - started) * self._rate)
        self._timed += nbytes


_spare: dict[int, list[memoryview]] = defaultdict(list)  # by size


def lend(size: int) -> np.ndarray:
    """Whole pages that a disk can use directly. They are lent again once nothing refers to them."""
    # Checksums take a read just past a huge page. Small pages serve for that, and cost less.
    room = -(-max(1, size - _SPILL) // HUGE_PAGE) * HUGE_PAGE + _SPILL
    try:
        memory = _spare[room].pop()
    except IndexError:
        memory = _huge_pages(room)
    loan = np.frombuffer(memory, np.uint8, size + -size % PAGE)
    # At exit it may still be in use, by a checkpoint that is being finished.
    weakref.finalize(loan, _spare[room].append, memory).atexit = False
    return loan


def is_cold(path: str) -> bool:
    """Whether a large file seems to be out of the page cache."""
    if sys.platform != "linux":
        return False
    with suppress(OSError, AttributeError), open(path, "rb", buffering=0) as file:
        if (size := os.fstat(file.fileno()).st_size) < _SMALLEST:
            return False
        # Asking fetches the page, so the next question must be about another.
        offset = PAGE + int.from_bytes(os.urandom(4)) % (size - PAGE)
        byte = ctypes.c_char()
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
        got = _libc().preadv2(file.fileno(), vector, 1, ctypes.c_int64(offset), _RWF_NOWAIT)
        return bool(got < 0 and ctypes.get_errno() == errno.EAGAIN)
    return False


@cache
def _libc() -> ctypes.CDLL:
    """Portable builds of Python, such as uv's, leave the flags out of `os.preadv`."""
    return ctypes.CDLL(None, use_errno=True)


class DirectReader:
    """For one disk. It gives way to the page cache if that disk proves slow."""

    def __init__(self) -> None:
        self._pace = _Pace(_FAST_READS)

    def read(self, path: str, offset: int, length: int) -> memoryview | None:
        """A range of a file, or None if an ordinary read should be made instead."""
        if length < _SMALLEST or not self._pace.is_fast:
            return None
        skipped = offset % PAGE
        pages = lend(skipped + length).data
        started = time.perf_counter()
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            try:
                got = os.preadv(descriptor, [pages], offset - skipped)
            finally:
                os.close(descriptor)
        except OSError:  # not on this file system; or a fault, which the ordinary read explains
            return None
        self._pace.note(got, started)
        return pages[skipped:got][:length]


_writing: dict[int, _Pace] = defaultdict(partial(_Pace, _FAST_WRITES))  # by device


def write(file: io.FileIO, pages: np.ndarray) -> int:
    """Write whole pages at a page's start in a file. Returns how many bytes went.

    None do if this disk has proved slow, or takes no such writes.
    """
    if len(pages) < _SMALLEST or not hasattr(os, "O_DIRECT"):
        return 0
    if not (pace := _writing[os.fstat(file.fileno()).st_dev]).is_fast:
        return 0
    import fcntl  # Windows has none

    flags, started = fcntl.fcntl(file, fcntl.F_GETFL), time.perf_counter()
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
        written = os.write(file.fileno(), pages.data)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return 0
    finally:
        fcntl.fcntl(file, fcntl.F_SETFL, flags)
    pace.note(written, started)
    return written


def _huge_pages(size: int) -> memoryview:
    """Into these, a virtual disk can read five times as fast."""
    memory = mmap.mmap(-1, HUGE_PAGE + size, access=mmap.ACCESS_COPY)  # private, on any system
    start = -np.frombuffer(memory, np.uint8).ctypes.data % HUGE_PAGE
    with suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memoryview(memory)[start : start + size]
