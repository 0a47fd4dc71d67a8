"""Packs: immutable arrays that hold tensors of one dtype end to end."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np

from ckptstore.archive import chains
from ckptstore.archive.documents import checksum_of, unseal
from ckptstore.archive.shards import Shards
from ckptstore.archive.storage import DOCUMENT, Storage
from ckptstore.blocks import Block, Spec, route, stretches
from ckptstore.dtypes import dtype_named
from ckptstore.errors import DamageError
from ckptstore.parallel import ordered_map, together
from ckptstore.tensors import Tensors, as_bytes

PackRef = Sequence[str]
"""A pack's name and the checksum of its metadata."""

_DIGEST = 32


@dataclass(frozen=True, eq=False)
class Layout:
    """Which tensors a pack holds, and where. Checkpoints of one model share one in memory."""

    dtype: np.dtype
    specs: Mapping[str, Spec]
    offsets: Mapping[str, int]
    numbers: Mapping[str, int]
    positions: Sequence[int]

    def locate(self, block: Block) -> list[list[int]]:
        """The block's `stretches`. They are shared, so do not change them."""
        return _located(self, tuple(block))


@lru_cache(maxsize=16)
def _located(layout: Layout, block: Block) -> list[list[int]]:
    """An average asks each of its members for the same block."""
    return stretches(block, layout.offsets)


@lru_cache(maxsize=32)
def _layout(dtype_name: str, text: bytes) -> Layout:
    listed, dtype = json.loads(b"{%s}" % text[1:]), dtype_named(dtype_name)
    names, positions = listed["names"], listed["positions"]
    specs = {n: Spec(tuple(shape), dtype) for n, shape in zip(names, listed["shapes"], strict=True)}
    starts = accumulate((spec.size for spec in specs.values()), initial=0)
    numbers = {name: number for number, name in enumerate(names)}
    return Layout(dtype, specs, dict(zip(names, starts, strict=False)), numbers, positions)


class Pack:
    def __init__(self, shelf: Shelf, name: str, document: bytes) -> None:
        folder = f"{shelf.folder}/{name}"
        # The list of tensors is most of the document, and is the same from one epoch to the next.
        listed = slice(document.find(b',"names":'), document.rfind(b',"digests":'))
        parsed = unseal(folder, document, skipping=listed)
        attributes = parsed["attributes"]
        self.name, self.ref = name, (name, checksum_of(document))
        self.shards = Shards.from_metadata(shelf.storage, folder, parsed)
        self.word = self.shards.dtype
        self.layout = _layout(attributes["dtype"], document[listed])
        self.depth: int = attributes.get("depth", 0)
        """How many packs of differences lie between this one's values and plain ones."""
        self._digests: str = attributes["digests"]
        self._shelf, self._base = shelf, attributes.get("base", [])

    @cached_property
    def base(self) -> Packed | None:
        """The tensors that this pack's numbers are added to."""
        return self._shelf.open(self._base) if self._base else None

    def digest(self, name: str) -> str:
        at = self.layout.numbers[name] * _DIGEST
        return self._digests[at : at + _DIGEST]

    def below(self, block: Block) -> Pack | None:
        """The pack of the base that holds the whole block, if one does."""
        return None if self.base is None else self.base.sole_pack(block)

    def read_into(self, block: Block, out: np.ndarray) -> None:
        if self.shards.compressed:
            chains.read_into(self, block, out)
        else:
            self.read_stored(block, out)

    def read_stored(self, block: Block, out: np.ndarray) -> None:
        """The pack's own numbers, which are differences if it has a base."""
        width = out.itemsize
        for group in _nearby(self.layout.locate(block), self.shards.chunk_bytes // width):
            start, target, count = group[0]
            if len(group) == 1:
                self.shards.read_into(start * width, as_bytes(out[target : target + count]))
                continue
            span = np.empty(max(source + count for source, _, count in group) - start, out.dtype)
            self.shards.read_into(start * width, as_bytes(span))
            for source, target, count in group:
                out[target : target + count] = span[source - start : source - start + count]


def _nearby(found: list[list[int]], chunk: int) -> Iterator[list[list[int]]]:
    """Group stretches that are cheaper to read together, gaps and all, than apart.

    No gap holds a whole chunk: `verify` does not count damage there against this checkpoint.
    """
    group: list[list[int]] = []
    end = 0
    for stretch in sorted(found):
        start, _, count = stretch
        if group and (start >= end + chunk or start > group[0][0] + 32 * chunk):
            yield group
            group, end = [], 0
        group.append(stretch)
        end = max(end, start + count)  # a tied tensor may be asked for twice
    if group:
        yield group


@lru_cache(maxsize=32)
def _merge(layouts: tuple[Layout, ...]) -> tuple[dict[str, Spec], dict[str, int]]:
    owners = {name: number for number, layout in enumerate(layouts) for name in layout.specs}
    places = {
        n: p for layout in layouts for n, p in zip(layout.specs, layout.positions, strict=True)
    }
    names = sorted(owners, key=places.__getitem__)
    return {name: layouts[owners[name]].specs[name] for name in names}, owners


class Packed(Tensors):
    """The tensors in some packs. Where two packs hold one name, the later pack counts."""

    def __init__(self, packs: Sequence[Pack], aliases: Mapping[str, str] | None = None) -> None:
        self.packs, self.aliases = packs, aliases or {}
        self.specs, self._owners = _merge(tuple(pack.layout for pack in packs))
        self.remote = any(pack.shards.storage.remote for pack in packs)
        self._dtypes = [pack.layout.dtype for pack in packs]
        self.footprint = 2 if any(pack.shards.compressed for pack in packs) else 1

    @property
    def cold(self) -> bool:
        return any(pack.shards.cold for pack in self.packs)

    @property
    def is_one_chain(self) -> bool:
        """Whether the differences of each type are in one pack. A tensor that pauses splits it."""
        dtypes = [pack.layout.dtype for pack in self.packs if pack.depth]
        return len(set(dtypes)) == len(dtypes)

    def owner(self, name: str) -> Pack:
        return self.packs[self._owners[name]]

    def read_into(self, block: Block, out: np.ndarray) -> None:
        if pack := self.sole_pack(block):
            pack.read_into(block, out)
        else:
            route(block, out, lambda name: self.owner(name).read_into)

    def borrow(self, block: Block) -> Sequence[np.ndarray]:
        pack = self.sole_pack(block)
        if not pack or pack.shards.compressed or len(found := pack.layout.locate(block)) != 1:
            return super().borrow(block)
        [(start, _, count)], dtype = found, pack.layout.dtype
        return pack.shards.borrow(start * dtype.itemsize, count * dtype.itemsize, dtype)

    def sole_pack(self, block: Block) -> Pack | None:
        """The pack that holds the whole block, if one does."""
        first = self.owner(block[0].name)
        alone = self._dtypes.count(first.layout.dtype) == 1
        return first if alone or all(self.owner(name) is first for name, _, _ in block) else None

    def digests(self, names: Iterable[str] | None = None) -> dict[str, str]:
        return {n: self.owner(n).digest(n) for n in (self.specs if names is None else names)}

    def compute_digests(self) -> dict[str, str]:
        """Hash the values themselves, where `digests` trusts the metadata."""
        return super().digests()

    def ancestors(self) -> set[str]:
        """The names of all the packs that these ones are differences from."""
        names: set[str] = set()
        todo = list(self.packs)
        while todo:
            base = todo.pop().base
            new = [pack for pack in (base.packs if base else []) if pack.name not in names]
            names.update(pack.name for pack in new)
            todo += new
        return names


class Shelf:
    """A folder of packs."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self.storage, self.folder = storage, folder
        self._open: WeakValueDictionary[tuple[str, ...], Pack] = WeakValueDictionary()

    def open(self, refs: Sequence[PackRef], aliases: Mapping[str, str] | None = None) -> Packed:
        def one(ref: PackRef) -> Pack:
            return self._open.get(tuple(ref)) or self.pack(*ref)

        return Packed(list(ordered_map(one, refs, together(self.storage.remote))), aliases)

    def pack(self, name: str, checksum: str | None = None) -> Pack:
        if not re.fullmatch(r"[\w-]+", name):
            raise DamageError(f"{name!r} is not the name of a pack")
        key = f"{self.folder}/{name}/{DOCUMENT}"
        try:
            pack = Pack(self, name, self.storage.get(key))
        except FileNotFoundError:
            raise DamageError(f"{key} is missing") from None
        if checksum not in (None, pack.ref[1]):
            raise DamageError(f"{key} is not the one that was committed")
        return self.hold(pack)

    def hold(self, pack: Pack) -> Pack:
        """The one object that stands for this pack while it is in use."""
        return self._open.setdefault(pack.ref, pack)
