"""Files that go to the disk while they are written, so that the final sync is short."""

import _thread
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO, cast

import numpy as np

from ckptstore import direct
from ckptstore.syncing import sync_file

_WINDOW_BYTES = 4 << 20
_SYNC_BYTES = 8 << 20
_QUEUED = 2  # so that the disk has a window waiting when it finishes another
_CACHED_BYTES = 16 << 20  # a small model costs little to cache, and gains most from it


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """For writing and seeking. The caller syncs it afterwards."""
    with io.FileIO(path, "w") as raw, _gathering(raw, cached=False) as file:
        yield cast(BinaryIO, file)


def write_synced(path: str, buffers: Sequence[bytes | memoryview]) -> None:
    with io.FileIO(path, "w") as raw:
        with _gathering(raw, cached=sum(map(len, buffers)) < _CACHED_BYTES) as file:
            for buffer in buffers:
                file.write(buffer)
        sync_file(raw.fileno())


@contextmanager
def _gathering(raw: io.FileIO, cached: bool) -> Iterator[_Gatherer]:
    with closing(_Background()) as syncer, closing(_Background()) as writer:
        file = _Gatherer(_Sink(raw, syncer, cached).put, writer)
        yield file
        file.finish()
        syncer.wait()


class _Background:
    """Jobs in order. The system reports a failed write only once, so none may go unheard.

    Ctrl-C inside `threading` or a pool can leave a lock held, or a thread that nobody waits for
    and that then writes to whichever file has the descriptor next.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._working, self._unheard = _thread.allocate_lock(), 0
        self._started = self._closed = False

    @property
    def busy(self) -> bool:
        return self._unheard > self._outcomes.qsize()

    def start(self, job: Callable[[], None]) -> None:
        if not self._started:
            try:
                _thread.start_new_thread(self._work, ())
            except RuntimeError:  # the interpreter is ending, or may have no more threads
                job()
                return
            self._started = True
        self.wait(_QUEUED - 1)
        self._jobs.put(job)
        self._unheard += 1

    def wait(self, left: int = 0) -> None:
        while self._unheard > left:
            self._unheard -= 1
            if error := self._outcomes.get():
                raise error

    def close(self) -> None:
        """Wait for the job in hand, and drop the rest."""
        self._closed = True
        self._jobs.put(None)
        with self._working:
            pass

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            with self._working:
                outcome = None
                try:
                    if not self._closed:
                        job()
                except Exception as error:
                    outcome = error
                del job  # so that its window can be lent again
                self._outcomes.put(outcome)


class _Gatherer:
    """Collects neighbouring writes in a window on the file, while the one before is written out.

    A byte lies as far into a page of the window as it does into a page of the file.
    """

    def __init__(self, put: Callable[[int, np.ndarray], None], writer: _Background) -> None:
        self._put, self._writer = put, writer
        self._window = direct.lend(_WINDOW_BYTES)
        self._at = self._start = self._stop = 0  # places in the file

    def write(self, data: bytes | memoryview) -> int:
        rest = np.frombuffer(data, np.uint8)
        count = len(rest)
        while len(rest):
            at = self._at - self._start + self._start % direct.PAGE
            if at == _WINDOW_BYTES or not self._start <= self._at <= self._stop:
                self._move()
                continue
            part, rest = rest[: _WINDOW_BYTES - at], rest[_WINDOW_BYTES - at :]
            self._window[at : at + len(part)] = part
            self._at += len(part)
            self._stop = max(self._stop, self._at)
        return count

    def seek(self, offset: int) -> int:
        self._at = offset
        return offset

    def tell(self) -> int:
        return self._at

    def flush(self) -> None:
        """zipfile asks for this. Nothing reads the file before `finish`."""

    def finish(self) -> None:
        self._writer.wait()
        self._put(self._start, self._held())

    def _move(self) -> None:
        self._writer.start(partial(self._put, self._start, self._held()))
        self._window = direct.lend(_WINDOW_BYTES)
        self._start = self._stop = self._at

    def _held(self) -> np.ndarray:
        return self._window[self._start % direct.PAGE :][: self._stop - self._start]


class _Sink:
    """Whole pages go round the page cache if they can. Even those may wait in the disk's own."""

    def __init__(self, raw: io.FileIO, syncer: _Background, cached: bool) -> None:
        self._raw, self._syncer, self._cached, self._unsynced = raw, syncer, cached, 0

    def put(self, offset: int, data: np.ndarray) -> None:
        self._raw.seek(offset)
        self._unsynced += len(data)
        if not self._cached:
            head = -offset % direct.PAGE
            self._cache(data[:head])
            data = data[head:]
            pages = data[: len(data) - len(data) % direct.PAGE]
            data = data[direct.write(self._raw, pages) :]
        self._cache(data)
        if self._unsynced >= _SYNC_BYTES and not self._syncer.busy:
            self._unsynced = 0
            self._syncer.start(lambda: os.fsync(self._raw.fileno()))

    def _cache(self, data: np.ndarray) -> None:
        while len(data):  # any write may be short
            data = data[os.write(self._raw.fileno(), data.data) :]
