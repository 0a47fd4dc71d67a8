"""Cutting tensors into blocks, and finding a block's parts again in flat arrays."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

BLOCK_BYTES = 4 << 20
COMPRESSED_CHUNK_BYTES = 512 << 10
"""The most that a compacted checkpoint decodes to give one element."""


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


def cut(block: Block, limit: int) -> Iterator[tuple[Block, slice]]:
    """Split a block into parts of at most `limit` elements, each with its place in the whole.

    Empty slices are left out.
    """
    part: list[Slice] = []
    at, room = 0, limit
    for piece in block:
        name, start, stop = piece
        if 0 < stop - start < room:
            part.append(piece)
            room -= stop - start
            continue
        while start < stop:
            end = min(stop, start + room)
            part.append(Slice(name, start, end))
            room, start = room - (end - start), end
            if room == 0:
                yield part, slice(at, at + limit)
                part, at, room = [], at + limit, limit
    if part:
        yield part, slice(at, None)


def laid_on(
    out: np.ndarray, arrays: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair each array with the next stretch of the flat `out`, in the same shape."""
    at = 0
    for array in arrays:
        yield out[at : at + array.size].reshape(array.shape), array
        at += array.size


def grouped[Key](block: Block, key_of: Callable[[str], Key]) -> dict[Key, list[Slice]]:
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
