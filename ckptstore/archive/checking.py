"""Holding packs to their checksums, their digests and their records."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np

from ckptstore.archive.packs import Layout, Pack, Packed, Shelf
from ckptstore.archive.parts import LONGEST_CHAIN
from ckptstore.archive.records import Record
from ckptstore.blocks import BLOCK_BYTES, Block, Slice, cut, plan
from ckptstore.errors import DamageError
from ckptstore.parallel import REMOTE_THREADS, THREADS, ordered_map, together
from ckptstore.tensors import Digester, fingerprint

_SMALL = 3 * BLOCK_BYTES
WHOLE = ""
"""Stands for all of a pack's tensors, when not even their names can be read."""


class PackChecker:
    """Checks each pack once, however many checkpoints share it."""

    def __init__(self, shelf: Shelf, records: Sequence[Record]) -> None:
        """`records` are those that will be asked about, in that order."""
        self._shelf = shelf
        self._known: dict[tuple[str, ...], dict[str, str]] = {}
        self._recent: list[Pack] = []
        self._digested: set[tuple[str, ...]] = set()
        compacted, count = [record for record in records if record.compacted], LONGEST_CHAIN + 1
        self._chains = {
            compacted[at].sequence: compacted[at : at + count]
            for at in range(0, len(compacted), count)
        }

    def each(self, records: Collection[Record]) -> Iterator[dict[str, str]]:
        """The `problems` of each. A bucket's small checkpoints are checked several at a time."""
        small = all(record.nbytes <= _SMALL and not record.compacted for record in records)
        return ordered_map(self.problems, records, together(self._shelf.storage.remote and small))

    def problems(self, record: Record) -> dict[str, str]:
        """What is wrong with each damaged tensor of a checkpoint."""
        self._digest_together(self._chains.pop(record.sequence, ()))
        found: dict[str, str] = {}
        for name, part in record.parts.items():
            prefix = "" if name == "weights" else f"{name}:"
            try:
                packed = self._shelf.open(part["packs"])
            except DamageError as error:
                found[prefix or WHOLE] = str(error)
                continue
            self._recent = [*packed.packs, *self._recent[:16]]  # the next record shares them
            for pack in packed.packs:
                for tensor, problem in self._check(pack).items():
                    if packed.owner(tensor) is pack:
                        found[prefix + tensor] = problem
            if not prefix and fingerprint(packed.specs, packed.digests()) != record.fingerprint:
                found[WHOLE] = "its packs do not add up to its fingerprint"
        return found

    def sound_packs(self, record: Record) -> list[Pack]:
        """Those of the weights' packs that are right throughout, in unused tensors too."""
        self._digest_together(self._chains.pop(record.sequence, ()))
        with suppress(DamageError):
            packs = self._shelf.open(record.parts["weights"]["packs"]).packs
            return [pack for pack in packs if pack.shards.compressed and not self._check(pack)]
        return []

    def _check(self, pack: Pack) -> dict[str, str]:
        if pack.ref not in self._known:
            bad_tensors = {} if pack.ref in self._digested else dict(_bad_tensors(pack))
            self._known[pack.ref] = dict(_bad_indexes(pack)) | bad_tensors
        return self._known[pack.ref]

    def _digest_together(self, records: Sequence[Record]) -> None:
        """Alone, each would decode all those before it. Whatever fails here is checked alone."""
        alike: dict[Layout, dict[Pack, None]] = {}
        for record in records:
            with suppress(DamageError):
                for pack in self._shelf.open(record.parts["weights"]["packs"]).packs:
                    if pack.shards.compressed and pack.ref not in self._known:
                        alike.setdefault(pack.layout, {})[pack] = None
        for packs in (list(packs) for packs in alike.values() if len(packs) > 1):
            with suppress(DamageError):
                self._digested.update(pack.ref for pack in _matching_digests(packs))


def _matching_digests(packs: Sequence[Pack]) -> list[Pack]:
    """Of packs with one layout, read a chunk from each in turn."""
    layout, shards = packs[0].layout, packs[0].shards
    views, digesters = [Packed([pack]) for pack in packs], [Digester(layout.specs) for _ in packs]
    whole = [Slice(name, 0, spec.size) for name, spec in layout.specs.items()]
    blocks = (block for block, _ in cut(whole, shards.chunk_bytes // layout.dtype.itemsize))

    def read(block: Block) -> tuple[Block, list[np.ndarray]]:
        return block, [view.read(block) for view in views]

    threads = REMOTE_THREADS if shards.storage.remote else THREADS
    for block, arrays in ordered_map(read, blocks, threads):
        for digester, values in zip(digesters, arrays, strict=True):
            digester.add(block, values)
    return [
        pack
        for pack, digester in zip(packs, digesters, strict=True)
        if digester.digests and digester.digests.items() <= Packed([pack]).digests().items()
    ]


def _bad_indexes(pack: Pack) -> Iterator[tuple[str, str]]:
    layout = pack.layout
    for span, problem in pack.shards.bad_indexes():
        for name, spec in layout.specs.items():
            start = layout.offsets[name] * layout.dtype.itemsize
            if start < span.stop and span.start < start + spec.nbytes:
                yield name, problem


def _bad_tensors(pack: Pack) -> Iterator[tuple[str, str]]:
    packed = Packed([pack])
    try:
        computed = packed.compute_digests()
    except DamageError:  # go over it again, a tensor at a time, to name them
        for name, spec in packed.specs.items():
            try:
                for block in plan({name: spec}):
                    packed.read(block)
            except DamageError as error:
                yield name, str(error)
        return
    for name, digest in computed.items():
        if digest != pack.digest(name):
            yield name, "its values do not match their digest"
