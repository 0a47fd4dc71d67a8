"""Compaction: write a run again, as compressed differences between neighbouring checkpoints."""

from dataclasses import dataclass, replace

from ckptstore.archive.catalog import Named
from ckptstore.archive.contents import StoredContents, label
from ckptstore.archive.garbage import collect, pack_sizes
from ckptstore.archive.layout import folder_of
from ckptstore.archive.packs import Shelf
from ckptstore.archive.parts import LONGEST_CHAIN
from ckptstore.archive.records import Record
from ckptstore.archive.root import REPAIR, Archive, StoredRun
from ckptstore.archive.writer import Writer
from ckptstore.errors import DamageError, PrunedError
from ckptstore.notices import progress
from ckptstore.tensors import Tensors

_COLLECT_AFTER_BYTES = 1 << 30


@dataclass(frozen=True)
class Compaction:
    """What compacting one run did."""

    run: str
    bytes_before: int
    bytes_after: int
    skipped: str | None = None
    """Why the run was left alone, if it was."""


def pins_dead_packs(run: StoredRun) -> bool:
    """Whether a checkpoint is a difference from one that has been pruned."""
    own = {name for record in run.records for name in record.packs}
    return any(not own.issuperset(record.bases) for record in run.records)


def compact_if_idle(archive: Archive, named: Named, abandoned: bool) -> Compaction:
    run, skipped = named.run, None
    before = pack_sizes(archive, run.listing.packs_folder).total()
    holder = run.claims.get(run.listing.last_writer)
    if run.state == "open" and not abandoned and not (holder and holder.purpose == "compacting"):
        skipped = "another machine may still be writing it; if not, add --abandoned"
    elif run.state not in ("finished", "interrupted", "open"):
        skipped = f"a process is still {run.state} it"
    else:
        compact(archive, run.listing.folder)
    after = pack_sizes(archive, run.listing.packs_folder).total()
    return Compaction(named.name, before, after, skipped)


def compact(archive: Archive, folder: str) -> None:
    """Each checkpoint is committed on its own, so an interrupted compaction loses no work."""
    run = archive.read_run(folder, indexed=False).require_whole()
    if _to_rewrite(run):
        with Writer(archive, folder, "compacting") as writer:
            records = _to_rewrite(writer.run.require_whole())
            with progress(f"compacting {run.name}", len(records)) as advance:
                rewriter = _Rewriter(archive, writer)
                for record in records:
                    rewriter.rewrite(record)
                    advance(1)
    _drop_old_generations(archive, folder)


def transcribe(
    writer: Writer, record: Record, source: StoredContents, compress: bool, before: Tensors | None
) -> Record:
    """Commit a stored checkpoint anew, provided that its bytes hash as they did when recorded."""
    parts = {name: part for name in record.parts if (part := source.part(name)) is not None}
    draft = writer.draft(record.sequence, parts, compress=compress, before_values=before)
    for name, part in parts.items():
        if draft.parts[name].packed.digests() != part.digests():
            writer.discard(draft)
            raise DamageError(f"checkpoint {label(record)} does not match its digests. {REPAIR}")
    return writer.publish(draft, record)


class _Rewriter:
    def __init__(self, archive: Archive, writer: Writer) -> None:
        self._archive, self._writer = archive, writer
        self._listing = writer.run.listing
        self._shelf = Shelf(archive.storage, self._listing.packs_folder)
        self._before: Tensors | None = None
        self._uncollected = self._chain = 0

    def rewrite(self, record: Record) -> None:
        source = StoredContents(self._archive, self._shelf, self._listing.folder, record)
        successor = replace(record, generation=record.generation + 1)
        try:
            # The old copy of the previous checkpoint reads faster than its new chain does.
            transcribe(self._writer, successor, source, True, self._before)
        except PrunedError:
            if self._before is not None:  # it may have been that one
                self._before = None
                self.rewrite(record)
            return
        self._before = source.part("weights")
        self._uncollected += record.nbytes
        self._chain += 1
        if self._chain % (LONGEST_CHAIN + 1) == 0 and self._uncollected > _COLLECT_AFTER_BYTES:
            _drop_old_generations(self._archive, self._listing.folder)
            self._before, self._uncollected = None, 0


def _to_rewrite(run: StoredRun) -> list[Record]:
    return run.records if pins_dead_packs(run) else [r for r in run.records if not r.compacted]


def _drop_old_generations(archive: Archive, folder: str) -> None:
    listing = archive.read_run(folder, indexed=False).require_whole().listing
    newest = listing.newest
    for (sequence, _), entry in listing.records.items():
        if newest.get(sequence, entry) != entry:
            archive.storage.delete(folder_of(entry))
    collect(archive, folder)
