"""The one lazy view of named tensors.

A dict, a file, a stored checkpoint and an average all offer it, so recording, importing,
exporting, copying and averaging are one block-by-block copy.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from ckptstore.dtypes import storable
from ckptstore.errors import CkptError, some
from ckptstore.notices import progress
from ckptstore.parallel import REMOTE_THREADS, THREADS, WAITING_THREADS, for_each, ordered_map

BLOCK_BYTES = 4 << 20

Key = TypeVar("Key")


class Spec(NamedTuple):
    """What a tensor is, without its values."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


class Slice(NamedTuple):
    """Elements `start:stop` of a tensor, flattened in C order."""

    name: str
    start: int
    stop: int


Block = Sequence[Slice]
"""Slices of tensors of one dtype, read end to end into one flat array."""

Reader = Callable[[Block, np.ndarray], None]


class UnknownTensorError(CkptError, KeyError):
    """No tensor has that name."""

    __str__ = CkptError.__str__


class Tensors(Mapping[str, np.ndarray]):
    """A lazy mapping of NumPy arrays. A subclass sets `specs` and writes `read_into`."""

    specs: Mapping[str, Spec]
    """Every distinct tensor, in the model's order."""
    aliases: Mapping[str, str] = MappingProxyType({})
    """Further names of tied tensors, each mapped to its name in `specs`."""
    remote = False
    """Whether reads wait on a network, so that it pays to issue many at once."""
    footprint = 1
    """About how many blocks of memory the reading of one block takes."""

    @abstractmethod
    def read_into(self, block: Block, out: np.ndarray) -> None:
        """Fill the flat array `out`. Several threads may call this at once."""

    def read(self, block: Block) -> np.ndarray:
        """A block's values. They may be shared with the source, so do not write to them."""
        self.read_into(block, out := self._empty(block))
        return out

    def borrow(self, block: Block) -> Sequence[np.ndarray]:
        """Like `read`, but as arrays of any shape, end to end, where that spares a copy."""
        return [self.read(block)]

    def blocks(self, names: Iterable[str] | None = None) -> Iterator[tuple[Block, np.ndarray]]:
        """Stream the tensors, or those named, in the order of `plan` and in bounded memory."""
        specs = self.specs if names is None else {name: self.specs[name] for name in names}
        blocks = plan(specs, self._ways)
        with progress("weights", len(blocks)) as advance:
            for block, values in zip(blocks, self._read_all(blocks), strict=True):
                yield block, values
                advance(1)

    def pieces(self, names: Iterable[str] | None = None) -> Iterator[tuple[Slice, np.ndarray]]:
        """Like `blocks`, a slice at a time. A tensor's slices are consecutive and in order."""
        for block, values in self.blocks(names):
            yield from split(block, values)

    def digests(self, names: Iterable[str] | None = None) -> dict[str, str]:
        """A hash of each tensor's bytes: equal digests and specs mean equal values."""
        digests: dict[str, str] = {}
        for _ in digesting(self.blocks(names), self.specs, digests):
            pass
        return digests

    def digest(self, name: str) -> str:
        return self.digests([name])[name]

    def fingerprint(self) -> str:
        """A hash of every name, spec and value."""
        return fingerprint(self.specs, self.digests())

    def load(self) -> "Buffered":
        """Read everything into memory."""
        return Buffered(self.specs, self.aliases).fill(self)

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())

    @property
    def cold(self) -> bool:
        """Whether reads wait on a disk, so that further threads would keep the cores busy."""
        return False

    @property
    def _threads(self) -> int:
        return REMOTE_THREADS if self.remote else WAITING_THREADS if self.cold else THREADS

    @property
    def _ways(self) -> int:
        """How many share the last blocks. From a bucket, each further block costs requests."""
        return 1 if self.remote else self._threads

    def _read_all(self, blocks: Sequence[Block]) -> Iterator[np.ndarray]:
        def filled(job: tuple[Block, np.ndarray]) -> np.ndarray:
            self.read_into(*job)
            return job[1]

        # Allocated on this thread: freed memory is reused only by the thread that first took it.
        return ordered_map(filled, ((block, self._empty(block)) for block in blocks), self._threads)

    def _empty(self, block: Block) -> np.ndarray:
        return np.empty(length(block), self.specs[block[0].name].dtype)

    def _read_all_into(self, jobs: Sequence[tuple[Block, np.ndarray]]) -> None:
        for_each(lambda job: self.read_into(*job), jobs, self._threads)

    def _resolve(self, name: str) -> str:
        if name not in self:
            raise UnknownTensorError(f"there is no tensor {name!r}. There are: {some(self)}.")
        return self.aliases.get(name, name)

    def __getitem__(self, name: str) -> np.ndarray:
        name = self._resolve(name)
        return Buffered({name: self.specs[name]}).fill(self)[name]

    def __contains__(self, name: object) -> bool:
        return name in self.specs or name in self.aliases

    def __iter__(self) -> Iterator[str]:
        return chain(self.specs, self.aliases)

    def __len__(self) -> int:
        return len(self.specs) + len(self.aliases)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors, {self.nbytes:,} bytes>"


class Arrays(Tensors):
    """A view of arrays that are in memory already. It copies nothing."""

    def __init__(self, arrays: Mapping[str, Any], aliases: Mapping[str, str] | None = None) -> None:
        """Without `aliases`, names that share one array's memory are taken as tied."""
        self._arrays = {name: _as_array(name, array) for name, array in arrays.items()}
        if strange := [name for name in self._arrays if not isinstance(name, str)]:
            raise CkptError(f"tensor names must be text, and {strange[0]!r} is not.")
        self.aliases = _ties(self._arrays) if aliases is None else aliases
        self.specs = {
            name: Spec(array.shape, storable(name, array.dtype))
            for name, array in self._arrays.items()
            if name not in self.aliases
        }

    @property
    def _threads(self) -> int:
        # Starting threads costs more than copying a few megabytes.
        return THREADS if self.nbytes > 8 * BLOCK_BYTES else 1

    def read_into(self, block: Block, out: np.ndarray) -> None:
        for (name, start, stop), target in split(block, out):
            array = self._arrays[name]
            if array.flags.c_contiguous or array.ndim == 1:
                target[:] = array.reshape(-1)[start:stop]
            elif stop > start:
                # Flatten only the rows in question: flattening a strided array copies it.
                row = array.size // len(array)
                rows = array[start // row : -(-stop // row)]
                target[:] = rows.reshape(-1)[start % row :][: stop - start]


class Buffered(Tensors):
    """Tensors that own their memory: one flat buffer for each dtype, which can be refilled."""

    def __init__(self, specs: Mapping[str, Spec], aliases: Mapping[str, str] | None = None) -> None:
        self.specs, self.aliases = specs, aliases or {}
        self._offsets: dict[str, int] = {}
        sizes: dict[np.dtype, int] = {}
        for name, spec in specs.items():
            self._offsets[name] = sizes.get(spec.dtype, 0)
            sizes[spec.dtype] = self._offsets[name] + spec.size
        self._buffers = {dtype: np.empty(size, dtype) for dtype, size in sizes.items()}
        self._jobs: dict[int, list[tuple[Block, np.ndarray]]] = {}

    def fill(self, source: Tensors) -> "Buffered":
        if (ways := source._ways) not in self._jobs:
            self._jobs[ways] = [(block, self.stretch(block)) for block in plan(self.specs, ways)]
        source._read_all_into(self._jobs[ways])
        return self

    def read(self, block: Block) -> np.ndarray:
        if len(stretches(block, self._offsets)) == 1:
            return self.stretch(block)
        return super().read(block)

    def read_into(self, block: Block, out: np.ndarray) -> None:
        buffer = self._buffers[out.dtype]
        for source, target, count in stretches(block, self._offsets):
            out[target : target + count] = buffer[source : source + count]

    def _read_all(self, blocks: Sequence[Block]) -> Iterator[np.ndarray]:
        return map(self.read, blocks)

    def stretch(self, block: Block) -> np.ndarray:
        """The memory of a block that `plan` cut from these tensors."""
        name, start, _ = block[0]
        start += self._offsets[name]
        return self._buffers[self.specs[name].dtype][start : start + length(block)]

    def __getitem__(self, name: str) -> np.ndarray:
        name = self._resolve(name)
        spec = self.specs[name]
        return self.stretch([Slice(name, 0, spec.size)]).reshape(spec.shape)


class Overlay(Tensors):
    """`base`, with the tensors that `top` also has taken from `top`."""

    def __init__(self, base: Tensors, top: Tensors) -> None:
        self.specs, self.aliases, self.remote = base.specs, base.aliases, base.remote
        self._base, self._top = base, top

    def read_into(self, block: Block, out: np.ndarray) -> None:
        base, top = self._base, self._top
        route(block, out, lambda name: (top if name in top.specs else base).read_into)


def by_dtype(specs: Mapping[str, Spec]) -> dict[np.dtype, list[str]]:
    """Names grouped by dtype, widest first: laid end to end, every tensor is then aligned."""
    groups: dict[np.dtype, list[str]] = {}
    for name, spec in specs.items():
        groups.setdefault(spec.dtype, []).append(name)
    return dict(sorted(groups.items(), key=lambda group: -group[0].itemsize))


def plan(specs: Mapping[str, Spec], ways: int = 1) -> list[Block]:
    """Cut tensors into blocks, in the order of `by_dtype`. An empty tensor gets an empty slice.

    Each type's last blocks are smaller, so that `ways` threads finish together, and little is then
    left to write.
    """
    blocks: list[Block] = []
    for dtype, names in by_dtype(specs).items():
        sizes = [specs[name].size for name in names]
        room, rooms = 0, _block_sizes(sum(sizes) * dtype.itemsize, ways)
        for name, size in zip(names, sizes, strict=True):
            start = 0
            while True:
                if room == 0:
                    block: list[Slice] = []
                    blocks.append(block)
                    room = max(1, next(rooms) // dtype.itemsize)
                stop = min(size, start + room)
                block.append(Slice(name, start, stop))
                room -= stop - start
                start = stop
                if stop == size:
                    break
    return blocks


def _block_sizes(nbytes: int, ways: int) -> Iterator[int]:
    """Whole blocks, then a round or two of halves, then the rest in even parts."""
    if ways == 1:
        return repeat(BLOCK_BYTES)
    half, grain = BLOCK_BYTES // 2, BLOCK_BYTES // 16  # both are multiples of a pack's chunk
    rounds, rest = divmod(nbytes, ways * half)
    whole = max(0, rounds // 2 - 1)
    last = max(2, -(-rest // (ways * grain))) * grain
    tapering = repeat(half, (rounds - 2 * whole) * ways)
    return chain(repeat(BLOCK_BYTES, whole * ways), tapering, repeat(last))


def length(block: Block) -> int:
    return sum(stop - start for _, start, stop in block)


def split(block: Block, values: np.ndarray) -> Iterator[tuple[Slice, np.ndarray]]:
    """Pair each slice of a block with its part of the flat array."""
    at = 0
    for piece in block:
        end = at + piece.stop - piece.start
        yield piece, values[at:end]
        at = end


def laid_on(
    out: np.ndarray, arrays: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair each array with the next stretch of the flat `out`, in the same shape."""
    at = 0
    for array in arrays:
        yield out[at : at + array.size].reshape(array.shape), array
        at += array.size


def grouped(block: Block, key_of: Callable[[str], Key]) -> dict[Key, list[Slice]]:
    """A block's slices by a key of their names, in the order that the keys first appear."""
    groups: dict[Key, list[Slice]] = {}
    for piece in block:
        groups.setdefault(key_of(piece.name), []).append(piece)
    return groups


def route(block: Block, out: np.ndarray, reader_of: Callable[[str], Reader]) -> None:
    """Fill `out` from several sources, asking each one once, in the order of `grouped`."""
    groups = grouped(block, reader_of)
    if len(groups) == 1:
        [read_into] = groups
        read_into(block, out)
        return
    found: dict[Slice, np.ndarray] = {}
    for read_into, pieces in groups.items():
        read_into(pieces, values := np.empty(length(pieces), out.dtype))
        found.update(split(pieces, values))
    for piece, target in split(block, out):
        target[:] = found[piece]


def digesting(
    blocks: Iterable[tuple[Block, np.ndarray]], specs: Mapping[str, Spec], digests: dict[str, str]
) -> Iterator[tuple[Block, np.ndarray]]:
    """Pass a stream of blocks through, putting each whole tensor's digest in `digests`."""
    hasher = xxhash.xxh3_128()
    for block, values in blocks:
        for (name, _, stop), piece in split(block, values):
            hasher.update(as_bytes(piece))
            if stop == specs[name].size:
                digests[name] = hasher.hexdigest()
                hasher.reset()
        yield block, values


def stretches(block: Block, offsets: Mapping[str, int]) -> list[list[int]]:
    """Where a block lies in a flat source: [source offset, offset in the block, count].

    Neighbours are joined, and slices that `offsets` does not name are passed over.
    """
    found: list[list[int]] = []
    at, follows = 0, None
    for name, start, stop in block:
        offset, count = offsets.get(name), stop - start
        if offset is not None and count:
            if follows == (offset + start, at):
                found[-1][2] += count
            else:
                found.append([offset + start, at, count])
            follows = (offset + stop, at + count)
        at += count
    return found


def as_bytes(values: np.ndarray) -> memoryview:
    """A flat array's memory. The buffer protocol refuses bfloat16 and float8 as they are."""
    return values.view(np.uint8).data


def hash_text(*parts: object) -> str:
    """A hash of strings, numbers and containers of them."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def fingerprint(specs: Mapping[str, Spec], digests: Mapping[str, str]) -> str:
    kinds = {dtype: dtype.name for dtype in {spec.dtype for spec in specs.values()}}
    return hash_text(
        [
            (name, kinds[dtype], shape, digests[name])
            for name, (shape, dtype) in sorted(specs.items())
        ]
    )


def _as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise CkptError(f"tensor {name!r} is not an array: {error}") from None


def _ties(arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    first: dict[object, str] = {}
    owners = {
        name: first.setdefault((array.ctypes.data, array.shape, array.strides, array.dtype), name)
        for name, array in arrays.items()
        if array.size
    }
    return {name: owner for name, owner in owners.items() if owner != name}
