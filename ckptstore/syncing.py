"""Making writes to a local disk durable."""

import errno
import os
import sys
from contextlib import suppress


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
