"""Zip archives, whose members are read in place and written as streams."""

import shutil
import struct
import tempfile
import threading
import time
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from ckptstore.formats.reading import MAX_EXPANSION, Region, open_region
from ckptstore.new_files import new_file

_CHUNK = 1 << 20


@contextmanager
def writing(path: Path) -> Iterator[zipfile.ZipFile]:
    with new_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        yield archive


def create(archive: zipfile.ZipFile, name: str, size: int, comment: bytes = b"") -> IO[bytes]:
    """Start an uncompressed member. Its size decides whether it needs zip64."""
    info = zipfile.ZipInfo(name, max(time.localtime()[:6], (1980, 1, 1, 0, 0, 0)))
    info.file_size, info.comment, info.external_attr = size, comment, 0o644 << 16
    return archive.open(info, "w")


class Archive:
    """An open zip whose claimed sizes have been checked."""

    def __init__(self, region: Region, contents: zipfile.ZipFile) -> None:
        self.region, self.contents = region, contents
        self.lock = threading.RLock()
        members = contents.infolist()
        if sum(info.compress_size for info in members) > region.size or any(
            info.file_size > info.compress_size * (MAX_EXPANSION if info.compress_type else 1)
            for info in members
        ):
            raise ValueError("its members claim more bytes than it can hold")

    @cached_property
    def spill(self) -> tuple[IO[bytes], Region]:
        """Compressed members cannot be read at an offset, so they are unpacked here."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        return file, Region(self.region.path, file, 0)


@contextmanager
def reading(path: Path) -> Iterator[Archive]:
    with open_region(path) as region, zipfile.ZipFile(path) as contents:
        archive = Archive(region, contents)
        try:
            yield archive
        finally:
            if "spill" in vars(archive):
                archive.spill[0].close()


class Member(Region):
    """One member's bytes. Its CRC is compared once, before the first weight is handed out."""

    def __init__(self, archive: Archive, info: zipfile.ZipInfo) -> None:
        self.path, self.size = archive.region.path, info.file_size
        self._archive, self._info = archive, info
        self._start: int | None = None
        self._checked = False

    def check(self) -> None:
        with self._archive.lock:
            if self._checked:
                return
            with self._archive.contents.open(self._info) as stream:
                if self._info.compress_type:
                    spill = self._archive.spill[0]
                    self._start = spill.seek(0, 2)
                    shutil.copyfileobj(stream, spill, _CHUNK)
                else:
                    deque(iter(partial(stream.read, _CHUNK), b""), maxlen=0)
                if stream.tell() != self.size:
                    raise EOFError(f"{self._info.filename!r} is shorter than it claims")
            self._checked = True

    def fill(self, offset: int, out: memoryview) -> None:
        if self._info.compress_type:
            with self._archive.lock:
                self.check()
                assert self._start is not None
                self._archive.spill[1].fill(self._start + offset, out)
            return
        if self._start is None:
            # The local header: 30 bytes that end in the lengths of two fields, then those fields.
            fields = struct.unpack(
                "<26xHH", self._archive.region.read(self._info.header_offset, 30)
            )
            self._start = self._info.header_offset + 30 + sum(fields)
        self._archive.region.fill(self._start + offset, out)
