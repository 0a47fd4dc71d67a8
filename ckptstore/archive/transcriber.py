"""Committing stored checkpoints anew, which is what compacting and copying have in common."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ckptstore.archive.checking import PackChecker
from ckptstore.archive.contents import StoredContents, StoredPart, label
from ckptstore.archive.packing import Original
from ckptstore.archive.packs import Shelf
from ckptstore.archive.records import Record
from ckptstore.archive.root import REPAIR, Archive
from ckptstore.archive.writer import Draft, Writer
from ckptstore.errors import DamageError, PrunedError
from ckptstore.tensors import Tensors


class Transcriber:
    """Gives `writer` these checkpoints of the same run in `source`, by rising sequence number."""

    def __init__(
        self, source: Archive, writer: Writer, records: Sequence[Record], *, read_back: bool = False
    ) -> None:
        self._source, self._writer, self._read_back = source, writer, read_back
        self._listing = writer.run.listing
        self._shelf = Shelf(source.storage, self._listing.packs_folder)
        self._checker = PackChecker(self._shelf, records)
        self._before: Tensors | None = None

    def commit(self, record: Record, generation: int, *, compress: bool) -> bool:
        """False if the checkpoint has been pruned meanwhile."""
        contents = StoredContents(self._source, self._shelf, self._listing.folder, record)
        before, self._before = self._before, None
        # Checking compressed weights takes a tenth of the time of compressing them again.
        sound_packs = self._checker.sound_packs(record) if record.compacted else []
        # If a read fails, perhaps it was only the checkpoint before that was pruned.
        for values in [None] if before is None else [before, None]:
            with suppress(PrunedError):
                parts = {name: StoredPart(contents, name) for name in record.parts}
                original = Original(values, sound_packs)
                draft = self._writer.draft(
                    record.sequence, parts, compress=compress, original=original
                )
                try:
                    self._check(record, draft, parts)
                except BaseException:
                    self._writer.discard(draft)
                    raise
                self._writer.publish(draft, replace(record, generation=generation))
                self._before = parts["weights"]
                return True
        return False

    def _check(self, record: Record, draft: Draft, parts: Mapping[str, Tensors]) -> None:
        """The bytes must hash as they did when they were recorded."""
        if any(draft.parts[name].packed.digests() != parts[name].digests() for name in parts):
            raise DamageError(f"checkpoint {label(record)} does not match its digests. {REPAIR}")
        if not self._read_back:
            return
        packs = (pack for part in draft.parts.values() for pack in part.packed.packs)
        try:
            for pack in packs:
                if pack.name in draft.new_packs:
                    self._writer.shelf.pack(*pack.ref).shards.read_through()
        except DamageError as error:
            raise DamageError(
                f"the copy of {label(record)} did not read back: {error}. "
                "Check the target, and copy again."
            ) from None
