"""Files that go to the disk while they are written, so that the final sync is short."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from ckptstore import direct
from ckptstore.syncing import sync_file

_WINDOW_BYTES = _SYNC_BYTES = 4 << 20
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
def _gathering(raw: io.FileIO, cached: bool) -> Iterator["_Gatherer"]:
    with _Background() as syncer, _Background() as writer:
        file = _Gatherer(_Sink(raw, syncer, cached).put, writer)
        yield file
        file.finish()
        syncer.wait()


class _Background(ThreadPoolExecutor):
    """Jobs in order. The system reports a failed write only once, so none may go unheard."""

    def __init__(self) -> None:
        super().__init__(1, "ckptstore-file")
        self._jobs: deque[Future[None]] = deque()

    @property
    def busy(self) -> bool:
        return not all(job.done() for job in self._jobs)

    def start(self, function: Callable[..., None], *arguments: Any) -> None:
        self.wait(_QUEUED - 1)
        try:
            self._jobs.append(self.submit(function, *arguments))
        except RuntimeError:  # no thread starts once the interpreter is ending
            self.wait()
            function(*arguments)

    def wait(self, left: int = 0) -> None:
        while len(self._jobs) > left:
            self._jobs.popleft().result()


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
        self._writer.start(self._put, self._start, self._held())
        self._window = direct.lend(_WINDOW_BYTES)
        self._start = self._stop = self._at

    def _held(self) -> np.ndarray:
        return self._window[self._start % direct.PAGE :][: self._stop - self._start]


class _Sink:
    """Whole pages go straight to the disk if they can. The rest are cached, and synced early."""

    def __init__(self, raw: io.FileIO, syncer: _Background, cached: bool) -> None:
        self._raw, self._syncer, self._cached, self._unsynced = raw, syncer, cached, 0

    def put(self, offset: int, data: np.ndarray) -> None:
        self._raw.seek(offset)
        if not self._cached:
            head = -offset % direct.PAGE
            self._cache(data[:head])
            data = data[head:]
            pages = data[: len(data) - len(data) % direct.PAGE]
            data = data[direct.write(self._raw.fileno(), pages) :]
        self._cache(data)

    def _cache(self, data: np.ndarray) -> None:
        self._unsynced += len(data)
        while len(data):  # any write may be short
            data = data[os.write(self._raw.fileno(), data.data) :]
        if self._unsynced >= _SYNC_BYTES and not self._syncer.busy:
            self._unsynced = 0
            self._syncer.start(os.fsync, self._raw.fileno())
