"""What the readers share: ranged reads of files, shards, and errors that name the file."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from ckptstore.blocks import Block, Slice, Spec, split
from ckptstore.errors import CkptError, some
from ckptstore.tensors import Tensors, as_bytes

Reader = Callable[[int, np.ndarray], None]
"""Fills a flat array with one tensor's elements, from the given one on."""

MAX_EXPANSION = 1032
"""The most that deflate can achieve. A file that claims more does not hold what it claims."""


class FileTensors(Tensors):
    """Tensors that each have their own `Reader`."""

    def __init__(self) -> None:
        self.specs: dict[str, Spec] = {}
        self.aliases: dict[str, str] = {}
        self._readers: dict[str, Reader] = {}

    def add(self, name: str, spec: Spec, reader: Reader) -> None:
        if name in self:
            raise ValueError(f"it holds tensor {name!r} twice")
        self.specs[name], self._readers[name] = spec, reader

    def include(self, source: Tensors, rename: Callable[[str], str] = str) -> FileTensors:
        """Add all of `source`."""

        def read(name: str, start: int, out: np.ndarray) -> None:
            source.read_into([Slice(name, start, start + len(out))], out)

        for name, spec in source.specs.items():
            self.add(rename(name), spec, partial(read, name))
        self.aliases |= {rename(alias): rename(name) for alias, name in source.aliases.items()}
        return self

    def tie(self, alias: str, name: str) -> None:
        """Believe a file's note that two names are one tensor, unless their values differ."""
        if name not in self.specs or alias == name or alias in self.aliases.values():
            return
        if alias in self.specs:
            if self.specs[alias] != self.specs[name] or self.digest(alias) != self.digest(name):
                return
            del self.specs[alias]
        self.aliases[alias] = name

    def read_into(self, block: Block, out: np.ndarray) -> None:
        for (name, start, stop), target in split(block, out):
            if stop > start:
                self._readers[name](start, target)


class Region:
    """`size` bytes of an open file, which several threads may read."""

    def __init__(self, path: Path, file: IO[bytes], size: int) -> None:
        self.path, self.size = path, size
        self._file, self._lock = file, threading.Lock()

    def fill(self, offset: int, out: memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            count = self._file.readinto(out)  # type: ignore[attr-defined]
        if count != len(out):
            raise EOFError("it ends too early")

    def check(self) -> None:
        """Called before weights are read: compare a checksum, where the format has one."""

    def read(self, offset: int, count: int) -> bytes:
        self._claim(offset, count)
        data = bytearray(count)
        self.fill(offset, memoryview(data))
        return bytes(data)

    def reader(self, offset: int, spec: Spec, swapped: bool = False) -> Reader:
        """For a tensor whose bytes lie end to end at `offset`."""
        if any(type(extent) is not int or extent < 0 for extent in spec.shape):
            raise ValueError(f"it claims a tensor of shape {list(spec.shape)}")
        self._claim(offset, spec.nbytes)

        def read(start: int, out: np.ndarray) -> None:
            try:
                self.check()
                self.fill(offset + start * out.itemsize, as_bytes(out))
            except Exception:
                with explained(self.path):
                    raise
            if swapped:
                out.byteswap(inplace=True)

        return read

    def _claim(self, offset: int, count: int) -> None:
        if offset < 0 or offset + count > self.size:
            raise EOFError(f"it claims {count:,} bytes at {offset:,} but has only {self.size:,}")


@contextmanager
def open_region(path: Path) -> Iterator[Region]:
    with path.open("rb") as file:
        yield Region(path, file, path.stat().st_size)


def whole_tensors(path: Path, load: Callable[[str], np.ndarray]) -> Callable[[str], Reader]:
    """Readers for tensors that can only be loaded whole. The latest two stay in memory."""
    lock = threading.Lock()
    flat = lru_cache(2)(lambda name: np.ravel(load(name)))

    def read(name: str, start: int, out: np.ndarray) -> None:
        with lock, explained(path):
            out[:] = flat(name)[start : start + len(out)]

    return lambda name: partial(read, name)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Name the file in whatever a parser raises: on damaged input that can be any exception."""
    try:
        yield
    except CkptError:
        raise
    except PermissionError as error:
        raise CkptError(
            f"cannot read {str(path)!r}: permission denied. Check its owner."
        ) from error
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        cause = cause.partition("\n")[0][:200].rstrip(".")
        raise CkptError(
            f"cannot read {str(path)!r}: {cause}. "
            "If it is still being written, try again; if it is damaged, leave it out."
        ) from error


def read_json(path: Path) -> Any:
    with explained(path):
        return json.loads(path.read_bytes())


def shard_map(index: Path) -> dict[str, list[str]]:
    """An index's `weight_map`: the files that hold each tensor or, for Keras, each layer."""
    with explained(index):
        entries = read_json(index)["weight_map"].items()
        return {key: [files] if isinstance(files, str) else list(files) for key, files in entries}


def shard_files(index: Path) -> list[Path]:
    """The shards that an index names. All must lie beside it."""
    names = list(dict.fromkeys(name for files in shard_map(index).values() for name in files))
    if outside := [n for n in names if not isinstance(n, str) or Path(n).name != n or n == ".."]:
        raise CkptError(
            f"{str(index)!r} names the shard {outside[0]!r}, which is not a file in its folder. "
            "Shards must lie beside their index."
        )
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        raise CkptError(
            f"{str(index)!r} needs shards that are missing: {some(missing)}. Put them beside it."
        )
    return [index.parent / name for name in names]


def joined(parts: Iterable[Tensors]) -> FileTensors:
    whole = FileTensors()
    for part in parts:
        whole.include(part)
    return whole


def joined_shards(index: Path, shards: Iterable[Tensors]) -> FileTensors:
    """The shards as one, if they have every tensor that their index lists."""
    weights = joined(shards)
    if missing := [name for name in shard_map(index) if name not in weights]:
        raise CkptError(
            f"{str(index)!r} lists tensors that its shards lack: {some(missing, 5)}. "
            "Check that the index and the shards are from the same save."
        )
    return weights


def natural_order(name: str | Path) -> list[str]:
    """A key that sorts `dense_2` before `dense_10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(name))]
