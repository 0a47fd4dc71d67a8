"""Making writes to a local disk durable."""

import errno
import io
import os
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, groupby
from typing import Any

_BATCH_BYTES, _SYNC_BYTES = 2 << 20, 4 << 20


class EagerFile(io.FileIO):
    """A new file that goes to the disk while it is written, so that the final sync is short."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._pool, self._unsynced = ThreadPoolExecutor(1, "ckptstore-sync"), 0
        self._syncing: Future[None] | None = None
        super().__init__(path, "w")

    def write(self, data: Any) -> int:
        return self._wrote(super().write(data))

    def write_all(self, buffers: Sequence[bytes | memoryview]) -> None:
        """Write them end to end, in few calls."""
        ends = zip(accumulate(map(len, buffers)), buffers, strict=True)
        for _, group in groupby(ends, lambda end: end[0] // _BATCH_BYTES):
            batch = [buffer for _, buffer in group]
            written = self._wrote(os.writev(self.fileno(), batch)) if hasattr(os, "writev") else 0
            for buffer in batch:  # any write may be short
                while written < len(buffer):
                    written += self.write(buffer[written:])
                written -= len(buffer)

    def close(self) -> None:
        self._pool.shutdown()
        super().close()
        self._raise_failed_sync()

    def _wrote(self, count: int) -> int:
        """Keep one sync under way in the background for as long as there is writing."""
        self._unsynced += count
        if self._unsynced >= _SYNC_BYTES and (self._syncing is None or self._syncing.done()):
            self._raise_failed_sync()
            self._unsynced = 0
            with suppress(RuntimeError):  # no thread starts once the interpreter is ending
                self._syncing = self._pool.submit(os.fsync, self.fileno())
        return count

    def _raise_failed_sync(self) -> None:
        """The system reports a failed write to one sync only, so none may go unheard."""
        syncing, self._syncing = self._syncing, None
        if syncing:
            syncing.result()


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # network volumes offer only fsync
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    if sys.platform == "win32":  # it cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a file system that has no way to sync a folder
            raise
    finally:
        os.close(descriptor)
