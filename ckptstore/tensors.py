"""The one lazy view of named tensors.

A dict, a file, a stored checkpoint and an average all offer it, so recording, importing,
exporting, copying and averaging are one block-by-block copy.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from types import MappingProxyType
from typing import Any

import numpy as np
import xxhash

from ckptstore.alignment import to_fill
from ckptstore.blocks import BLOCK_BYTES, Block, Slice, Spec, length, plan, route, split, stretches
from ckptstore.dtypes import storable
from ckptstore.errors import CkptError, some
from ckptstore.notices import progress
from ckptstore.parallel import REMOTE_THREADS, THREADS, WAITING_THREADS, for_each, ordered_map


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
    bases: frozenset[str] = frozenset()
    """The names of the packs below these tensors, if they top one chain of differences."""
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
        digester = Digester(self.specs)
        for block, values in self.blocks(names):
            digester.add(block, values)
        return digester.digests

    def digest(self, name: str) -> str:
        return self.digests([name])[name]

    def fingerprint(self) -> str:
        """A hash of every name, spec and value."""
        return fingerprint(self.specs, self.digests())

    def load(self) -> Buffered:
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

    @cached_property
    def nbytes(self) -> int:
        return super().nbytes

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
        self._buffers = {dtype: to_fill(size, dtype) for dtype, size in sizes.items()}
        self._jobs: dict[int, list[tuple[Block, np.ndarray]]] = {}

    def fill(self, source: Tensors) -> Buffered:
        if (ways := source._ways) not in self._jobs:
            self._jobs[ways] = [(block, self.stretch(block)) for block in plan(self.specs, ways)]
        source._read_all_into(self._jobs[ways])
        return self

    def read(self, block: Block) -> np.ndarray:
        if len(found := stretches(block, self._offsets)) != 1:
            return super().read(block)
        [(start, _, count)] = found  # not the first slice's place: that one may be empty
        return self._buffers[self.specs[block[0].name].dtype][start : start + count]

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


def load_apart(tensors: Tensors, apart: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Read everything into memory, and the tensors named in `apart` into those flat arrays.

    No two share memory, even if they are tied.
    """
    rest = Buffered({name: spec for name, spec in tensors.specs.items() if name not in apart})

    def memory(block: Block) -> np.ndarray:
        name, start, stop = block[0]
        return apart[name][start:stop] if name in apart else rest.stretch(block)

    # The blocks are the usual ones, since cutting them at every tensor would cost more requests.
    direct: list[Block] = []
    scattered: list[Block] = []
    for block in plan(tensors.specs, tensors._ways):
        is_scattered = len(block) > 1 and any(piece.name in apart for piece in block)
        (scattered if is_scattered else direct).append(block)
    tensors._read_all_into([(block, memory(block)) for block in direct])
    for block, values in zip(scattered, tensors._read_all(scattered), strict=True):
        for piece, part in split(block, values):
            memory([piece])[:] = part
    arrays = {
        name: memory([Slice(name, 0, spec.size)]).reshape(spec.shape)
        for name, spec in tensors.specs.items()
    }
    return arrays | {alias: arrays[name].copy() for alias, name in tensors.aliases.items()}


class Digester:
    """Takes blocks in order, and holds the digest of each tensor that is whole."""

    def __init__(self, specs: Mapping[str, Spec]) -> None:
        self.digests: dict[str, str] = {}
        self._specs, self._hasher = specs, xxhash.xxh3_128()

    def add(self, block: Block, values: np.ndarray) -> None:
        for (name, _, stop), piece in split(block, values):
            self._hasher.update(as_bytes(piece))
            if stop == self._specs[name].size:
                self.digests[name] = self._hasher.hexdigest()
                self._hasher.reset()


def as_bytes(values: np.ndarray) -> memoryview:
    """A flat array's memory. The buffer protocol refuses bfloat16 and float8 as they are."""
    return values.view(np.uint8).data


def hash_text(*parts: object) -> str:
    """A hash of strings, numbers and containers of them."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def plain_text(text: str) -> str:
    """For hashing, since NumPy's strings and an enum's members have a `repr` of their own."""
    return str.__str__(text)


def fingerprint(specs: Mapping[str, Spec], digests: Mapping[str, str]) -> str:
    kinds = {dtype: dtype.name for dtype in {spec.dtype for spec in specs.values()}}
    return hash_text(
        [
            (plain_text(name), kinds[dtype], shape, digests[name])
            for name, (shape, dtype) in sorted(specs.items())
        ]
    )


def _as_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, Mapping):
        raise CkptError(f"{name!r} is a mapping. Flatten it, with names such as '{name}/kernel'.")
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
