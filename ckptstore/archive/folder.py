"""Storage in a folder."""

import errno
import os
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from ckptstore import direct
from ckptstore.alignment import aligned
from ckptstore.archive.storage import DOCUMENT, Bytes, Entry
from ckptstore.errors import StorageError
from ckptstore.new_files import write_synced
from ckptstore.syncing import sync_folder

_BYTE = np.dtype(np.uint8)
_STAGING = ".staging"
_STAGING_LIFE = 24 * 3600
_ABSENT = (FileNotFoundError, NotADirectoryError)
_REMEDIES = {
    errno.ENOSPC: "Free some space, or run `ckpt prune`, which needs none.",
    errno.EDQUOT: "Free some space, or run `ckpt prune`, which needs none.",
    errno.EACCES: "Check its permissions, or choose another with --store.",
    errno.EROFS: "Choose a writable one with --store.",
    errno.ENOENT: "Was the store or the run deleted?",
}


class Folder:
    remote = False

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.path.abspath(os.path.expanduser(location))
        self._direct = direct.DirectReader()

    @property
    def index_path(self) -> Path:
        return Path(self.location, "index.sqlite")

    def get(self, key: str) -> bytes:
        with self._explained("read"), open(self._path(key), "rb", buffering=0) as file:
            return file.readall()

    def is_cold(self, key: str) -> bool:
        return direct.is_cold(self._path(key))

    def read(self, key: str, offset: int, length: int, cold: bool = False) -> memoryview:
        if cold and (data := self._direct.read(self._path(key), offset, length)) is not None:
            return data
        # Some AMD processors copy five times slower to a place just past the source's in its page.
        data = aligned(length, _BYTE).data
        return data[: self.read_into(key, offset, [data])]

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> int:
        path = self._path(key)
        try:  # averages come here so often that a `with` would show in their time
            if not hasattr(os, "preadv"):  # Windows
                with open(path, "rb", buffering=0) as file:
                    file.seek(offset)
                    return sum(file.readinto(buffer) or 0 for buffer in buffers)
            descriptor = os.open(path, os.O_RDONLY)
            try:
                return os.preadv(descriptor, buffers, offset)
            finally:
                os.close(descriptor)
        except OSError:
            with self._explained("read"):
                raise

    def exists(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def children(self, folder: str) -> list[str]:
        with self._explained("read"), suppress(*_ABSENT):
            return os.listdir(self._path(folder))
        return []

    def documents(self, folder: str, depth: int) -> list[Entry]:
        folders = [folder]
        for _ in range(depth - 1):
            folders = [f"{above}/{name}" for above in folders for name in self.children(above)]
        return [entry for above in folders for entry in self._documents_in(above)]

    def walk(self, folder: str) -> list[Entry]:
        return self._entries(
            [
                f"{above[len(self.location) + 1 :].replace(os.sep, '/')}/{name}"
                for above, _, names in os.walk(self._path(folder))
                for name in names
            ]
        )

    def prepare(self) -> None:
        with self._explained("write to"):
            staging = Path(self.location, _STAGING)
            new = [folder for folder in (staging, *staging.parents) if not folder.exists()]
            staging.mkdir(parents=True, exist_ok=True)
            for folder in new:
                sync_folder(str(folder.parent))
        for entry in self.documents(_STAGING, 1):  # left by a kill
            if entry.modified < time.time() - _STAGING_LIFE:
                self.delete(entry.key.rpartition("/")[0])

    def put(self, key: str, buffers: Sequence[Bytes]) -> None:
        path = self._path(key)
        with self._explained("write to"):
            with suppress(FileExistsError):
                os.mkdir(os.path.dirname(path))
            write_synced(path, buffers)

    def publish(self, folder: str, document: bytes) -> bool:
        # Renaming a folder never replaces one that holds anything, and needs no hard links.
        staged = f"{_STAGING}/{os.urandom(8).hex()}"
        try:
            self.put(f"{staged}/{DOCUMENT}", [document])
            self.sync(staged)
            with self._explained("write to"):
                try:
                    os.rename(self._path(staged), self._path(folder))
                except OSError as error:
                    if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                        raise
                    created = False
                else:
                    created = True
        finally:
            if self.exists(staged):
                self.delete(staged)
        self.sync(folder.rpartition("/")[0])
        return created

    def sync(self, folder: str) -> None:
        with self._explained("write to"):
            sync_folder(self._path(folder))

    def delete(self, folder: str) -> None:
        with self._explained("delete from"):
            while os.path.lexists(path := self._path(folder)):
                with suppress(FileNotFoundError):  # another process is deleting it too
                    shutil.rmtree(path)

    def _path(self, key: str) -> str:
        return f"{self.location}/{key}"

    def _documents_in(self, folder: str) -> list[Entry]:
        """Looks again, or a record that is replaced meanwhile would show in neither generation."""
        entries: list[Entry] = []
        seen: set[str] = set()
        while names := set(self.children(folder)) - seen:
            found = self._entries([f"{folder}/{name}/{DOCUMENT}" for name in names])
            entries += found
            if seen and len(found) == len(names):
                break
            seen |= names
        return entries

    def _entries(self, keys: list[str]) -> list[Entry]:
        entries = []
        with self._explained("read"):
            for key in keys:
                try:
                    info = os.stat(self._path(key))
                except _ABSENT:
                    continue
                if stat.S_ISREG(info.st_mode):
                    stamp = f"{info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"
                    entries.append(Entry(key, info.st_size, info.st_mtime, stamp))
        return entries

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if action == "read" and isinstance(error, _ABSENT):
                raise FileNotFoundError(error.filename) from None
            remedy = _REMEDIES.get(error.errno or 0, "Check the disk, or use another --store.")
            cause = error.strerror or error.args[0]
            raise StorageError(
                f"cannot {action} the store {self.location}: {cause}. {remedy}"
            ) from error
