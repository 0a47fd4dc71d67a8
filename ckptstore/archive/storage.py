"""The few operations that the archive needs of a folder or a bucket."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

DOCUMENT = "zarr.json"
Bytes = bytes | memoryview


class Entry(NamedTuple):
    key: str
    size: int
    modified: float
    stamp: str
    """Changes whenever the content may have."""


class Storage(Protocol):
    """Keys are relative and use `/`. A missing key raises `FileNotFoundError`; other failures
    raise `StorageError`. Pickling keeps the location alone, never a credential."""

    location: str
    remote: bool

    @property
    def index_path(self) -> Path:
        """Where this store's disposable index belongs."""

    def get(self, key: str) -> bytes: ...

    def is_cold(self, key: str) -> bool:
        """A guess at whether reading this file would wait on a disk. It never raises."""

    def read(self, key: str, offset: int, length: int, cold: bool = False) -> memoryview:
        """A range of a file, which is shorter if the file ends."""

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> int:
        """Fill the buffers in turn. Returns the bytes read, which are fewer if the file ends."""

    def exists(self, key: str) -> bool: ...

    def children(self, folder: str) -> list[str]:
        """The names directly within a folder."""

    def documents(self, folder: str, depth: int) -> list[Entry]:
        """The zarr.json of every folder that is `depth` levels below this one."""

    def walk(self, folder: str) -> list[Entry]:
        """Every file below a folder."""

    def prepare(self) -> None:
        """Get ready to write, or refuse."""

    def put(self, key: str, buffers: Sequence[Bytes]) -> None:
        """Write a file and sync it. Its folder is created if that folder's parent exists."""

    def publish(self, folder: str, document: bytes) -> bool:
        """Create the folder with its zarr.json, atomically and durably. False if it exists."""

    def sync(self, folder: str) -> None:
        """Make a folder's new and deleted entries durable."""

    def delete(self, folder: str) -> None:
        """Remove a folder and all within it, if it is there. It needs no free space."""
