"""Copying a run to another store."""

from dataclasses import dataclass
from itertools import pairwise

from ckptstore.archive.catalog import Named
from ckptstore.archive.contents import label
from ckptstore.archive.garbage import collect
from ckptstore.archive.records import Record, current
from ckptstore.archive.root import Archive, StoredRun
from ckptstore.archive.transcriber import Transcriber
from ckptstore.archive.writer import Writer
from ckptstore.errors import CkptError
from ckptstore.notices import progress


@dataclass(frozen=True)
class Copy:
    """What copying one run did."""

    run: str
    copied: int
    already_there: int


def copy(source: Archive, named: Named, target: Archive, abandoned: bool = False) -> Copy:
    """Commit each checkpoint that the target lacks or has set aside, under the same run id."""
    folder = named.run.listing.folder
    run = source.read_run(folder).require_whole()
    records = missing = run.records
    if target.exists():
        there = target.read_run(folder)
        missing = _missing(records, there)
        holder = there.claims.get(there.listing.last_writer)
        cut_short = holder and holder.purpose == "copying" and there.state != "finished"
        if not missing and not cut_short:
            return Copy(named.name, 0, len(records))
    with Writer(target, folder, "copying", run.command, abandoned) as writer:
        missing, listing, copied = _missing(records, writer.run), writer.run.listing, 0
        transcriber = Transcriber(source, writer, read_back=True)
        following = {at[0]: at[1] + 1 for at in sorted(listing.records)}
        with progress(f"copying {named.name}", len(missing)) as advance:
            for record in missing:
                sequence = record.sequence
                if transcriber.commit(
                    record, following.get(sequence, 0), compress=record.compacted
                ):
                    copied += 1
                    for mark in ("aside", "pruned"):
                        if sequence in getattr(listing, mark):
                            target.storage.delete(listing.mark_path(sequence, mark))
                advance(1)
    collect(target, folder)
    return Copy(named.name, copied, len(records) - len(missing))


def _missing(records: list[Record], there: StoredRun) -> list[Record]:
    """What the target lacks, provided that the two stores tell one story."""
    present = {record.identity: record for record in there.require_whole().records}
    missing = [record for record in records if record.identity not in present]
    for record in records:
        present.pop(record.identity, None)
    # Pruning leaves each store with checkpoints that the other lacks. They must fit together.
    taken = {record.sequence: record.identity for record in there.generations.values()}
    clashes = [r for r in missing if taken.get(r.sequence, r.identity) != r.identity]
    shown = {record.identity for record in current([*records, *present.values()])}
    unshared = [record for record in (*missing, *present.values()) if record.identity in shown]
    clashes += [
        later
        for earlier, later in pairwise(sorted(unshared, key=lambda record: record.sequence))
        if (earlier.identity in present) != (later.identity in present)
        and not _follows(later, earlier)
    ]
    if clashes:
        raise CkptError(
            f"run {clashes[0].run!r} went different ways in the two stores, at "
            f"{label(clashes[0])}. Copy it to another store, or remove it from the target first."
        )
    return missing


def _follows(later: Record, earlier: Record) -> bool:
    again = later.position == earlier.position and later.tag is not None
    return (again or later.position > earlier.position) and later.time >= earlier.time
