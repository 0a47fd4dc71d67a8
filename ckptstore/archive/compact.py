"""Compaction: write a run again, as compressed differences between neighbouring checkpoints."""

from contextlib import suppress
from dataclasses import dataclass

from ckptstore.archive.catalog import Named
from ckptstore.archive.garbage import collect, pack_sizes
from ckptstore.archive.parts import LONGEST_CHAIN
from ckptstore.archive.records import Record
from ckptstore.archive.root import Archive, StoredRun
from ckptstore.archive.transcriber import Transcriber
from ckptstore.archive.writer import Writer, obstacle
from ckptstore.errors import CkptError
from ckptstore.notices import progress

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
    listing = named.run.listing
    before = pack_sizes(archive, listing.packs_folder).total()
    skipped = obstacle(archive.read_run(listing.folder), "compacting", abandoned)
    if not skipped:
        compact(archive, listing.folder, abandoned)
    after = pack_sizes(archive, listing.packs_folder).total()
    return Compaction(named.name, before, after, skipped)


def compact(archive: Archive, folder: str, abandoned: bool = False) -> None:
    """Each checkpoint is committed on its own, so an interrupted compaction loses no work."""
    archive, number = archive.firsthand(), None
    try:
        if _to_rewrite(archive.read_run(folder)):
            with Writer(archive, folder, "compacting", abandoned=abandoned) as writer:
                number = writer.number
                _rewrite(archive, writer)
    except CkptError:  # on a full disk above all, do not leave two copies of anything
        with suppress(CkptError):
            collect(archive, folder, number)
        raise
    collect(archive, folder, number)


def _rewrite(archive: Archive, writer: Writer) -> None:
    run, records = writer.run, _to_rewrite(writer.run)
    transcriber, uncollected = Transcriber(archive, writer, records), 0
    with progress(f"compacting {run.name}", len(records)) as advance:
        for count, record in enumerate(records, 1):
            transcriber.commit(record, record.generation + 1, compress=True)
            uncollected += record.nbytes
            # At the end of a chain, where the old copy of this one will not be read again.
            if count % (LONGEST_CHAIN + 1) == 0 and uncollected > _COLLECT_AFTER_BYTES:
                collect(archive, run.listing.folder, writer.number)
                uncollected = 0
            advance(1)


def _to_rewrite(run: StoredRun) -> list[Record]:
    records = run.require_whole().records
    return records if pins_dead_packs(run) else [r for r in records if not r.compacted]
