"""A stored checkpoint's bytes, as the lazy views that a `Checkpoint` hands out."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from ckptstore.archive.documents import seal, unseal
from ckptstore.archive.layout import Listing, new_pack_name
from ckptstore.archive.packs import Packed, Shelf
from ckptstore.archive.parts import write_part
from ckptstore.archive.records import Record, current
from ckptstore.archive.root import REPAIR, Archive, StoredRun, open_storage
from ckptstore.archive.storage import DOCUMENT
from ckptstore.blocks import Block
from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import DamageError, PrunedError, StorageError, some
from ckptstore.tensors import Tensors, hash_text


def checkpoints(
    archive: Archive, run: StoredRun, records: Iterable[Record], name: str
) -> list[Checkpoint]:
    shelf = Shelf(archive.storage, run.listing.packs_folder)
    exact_name, records = run.exact_name, list(records)
    ends = {r.epoch: r.sequence for r in current(records) if r.epoch is not None and not r.tag}
    return [
        Checkpoint(
            run=name,
            exact_run=exact_name,
            run_id=run.listing.id,
            sequence=record.sequence,
            epoch=record.epoch,
            step=record.step,
            cycle=record.cycle,
            time=record.time,
            learning_rate=record.learning_rate,
            metrics=record.metrics,
            directions=record.directions,
            tag=record.tag,
            ends_epoch=ends.get(record.epoch or 0) == record.sequence,
            validated_on=record.validated_on,
            fingerprint=record.fingerprint,
            nbytes=record.nbytes,
            contents=StoredContents(archive, shelf, run.listing.folder, record),
        )
        for record in records
    ]


def label(record: Record) -> str:
    where = f"step={record.step}" if record.epoch is None else record.epoch
    return f"{record.run}:{record.tag or where}"


class StoredContents:
    def __init__(self, archive: Archive, shelf: Shelf, folder: str, record: Record) -> None:
        self._archive, self._shelf, self._folder, self._record = archive, shelf, folder, record
        self._parts: dict[str, Packed] = {}

    @property
    def remote(self) -> bool:
        return self._archive.storage.remote

    @property
    def bases(self) -> frozenset[str]:
        return frozenset(self._record.bases)

    def part(self, name: str) -> Tensors | None:
        return StoredPart(self, name) if name in self._record.parts else None

    def identity(self, name: str) -> str:
        return repr(self._record.parts.get(name))

    def use[Result](
        self, part: str, action: Callable[[Packed], Result], names: Iterable[str]
    ) -> Result:
        """Read from a part, following the checkpoint if a compaction has moved it meanwhile."""
        while True:
            record, parts = self._record, self._parts
            try:
                if part not in parts:
                    stored = record.parts[part]
                    parts[part] = self._shelf.open(stored["packs"], stored["aliases"])
                return action(parts[part])
            except DamageError as error:
                run = self._archive.read_run(self._folder).require_whole()
                now = next((r for r in run.records if r.identity == record.identity), None)
                if now is None:
                    raise PrunedError(
                        f"checkpoint {label(record)} has been pruned since it was chosen. "
                        "Choose again from those that are left."
                    ) from None
                if now.generation == record.generation:
                    where = f" in {listed}" if (listed := some(map(repr, names), 3)) else ""
                    raise DamageError(
                        f"checkpoint {label(record)} is damaged{where}: {error}. {REPAIR}"
                    ) from None
                self._record, self._parts = now, {}

    def cached(self, key: str) -> Tensors | None:
        with suppress(FileNotFoundError, DamageError):
            return read_cached(self._archive, self._cache_path(key)).load()
        return None

    def cache(self, key: str, tensors: Tensors) -> None:
        storage, path = self._archive.storage, self._cache_path(key)
        with suppress(StorageError):
            storage.prepare()
            self._archive.make_groups(path.rpartition("/")[0])
            shelf = Shelf(storage, path.rpartition("/")[0])
            sequence = self._record.sequence
            packed = write_part(shelf, lambda: new_pack_name(sequence, 0), tensors, None).packed
            part = {"packs": [pack.ref for pack in packed.packs], "aliases": dict(packed.aliases)}
            # Whatever a race or a crash makes of this fails its checksum, and is made again.
            storage.put(f"{path}/{DOCUMENT}", [seal(path, part)])

    def _cache_path(self, key: str) -> str:
        return f"{Listing(self._folder).cache_folder}/{self._record.sequence:08d}-{hash_text(key)}"

    def __reduce__(self) -> tuple[Any, ...]:
        path = f"{self._folder}/{self._record.name}"
        return _reopen, (self._archive.storage.location, path, self._record.encode(path))


class StoredPart(Tensors):
    def __init__(self, contents: StoredContents, name: str) -> None:
        self._contents, self._name = contents, name
        self._first = contents.use(name, lambda packed: packed, ())
        self.specs, self.aliases = self._first.specs, self._first.aliases
        self.remote, self.footprint = self._first.remote, self._first.footprint
        self.bases = contents.bases if self._first.is_one_chain else frozenset()

    @property
    def cold(self) -> bool:
        return self._first.cold

    def read_into(self, block: Block, out: np.ndarray) -> None:
        names = (piece.name for piece in block)
        self._contents.use(self._name, lambda packed: packed.read_into(block, out), names)

    def borrow(self, block: Block) -> Sequence[np.ndarray]:
        names = (piece.name for piece in block)
        return self._contents.use(self._name, lambda packed: packed.borrow(block), names)

    def digests(self, names: Iterable[str] | None = None) -> dict[str, str]:
        return self._first.digests(names)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredPart, (self._contents, self._name)


def read_cached(archive: Archive, path: str) -> Packed:
    part = unseal(path, archive.storage.get(f"{path}/{DOCUMENT}"))["attributes"]
    return Shelf(archive.storage, path.rpartition("/")[0]).open(part["packs"], part["aliases"])


@lru_cache(maxsize=256)
def _reopen(location: str, path: str, document: bytes) -> StoredContents:
    """Unpickle on a worker, which keeps the metadata for its next task."""
    archive, folder = _archive_at(location), path.rpartition("/")[0]
    shelf = Shelf(archive.storage, Listing(folder).packs_folder)
    return StoredContents(archive, shelf, folder, Record.decode(path, document))


@lru_cache(maxsize=8)
def _archive_at(location: str) -> Archive:
    return Archive(open_storage(location))
