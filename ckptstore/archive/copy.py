"""Copying a run to another store."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

from ckptstore.archive.catalog import Named
from ckptstore.archive.claims import Claim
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
        missing = _missing(run, there)
        holder = there.claims.get(there.listing.last_writer)
        cut_short = holder and holder.purpose == "copying" and there.state != "finished"
        if not missing and not cut_short:
            return Copy(named.name, 0, len(records))
    with Writer(target, folder, "copying", run.command, abandoned) as writer:
        missing, listing, copied = _missing(run, writer.run), writer.run.listing, 0
        transcriber = Transcriber(source, writer, missing, read_back=True)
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
        # A resume there must not take a number that was used here, even by a pruned checkpoint.
        writer.last_sequence = max(writer.last_sequence, run.listing.last_sequence)
    collect(target, folder, writer.number)
    return Copy(named.name, copied, len(records) - len(missing))


def _missing(here: StoredRun, there: StoredRun) -> list[Record]:
    """What the target lacks, provided that the two stores tell one story."""
    present = {record.identity for record in there.require_whole().records}
    missing = [record for record in here.records if record.identity not in present]
    if missing and (_forked(here, there) or _went_back(here, there)):
        raise CkptError(
            f"run {here.name!r} went different ways in the two stores. "
            "Copy it to another store, or remove it from the target first."
        )
    return missing


def _forked(here: StoredRun, there: StoredRun) -> bool:
    """Whether both stores have given one sequence number to checkpoints of their own."""
    taken = {record.sequence: record.identity for record in there.generations.values()}
    return any(taken.get(r.sequence, r.identity) != r.identity for r in here.records) or any(
        ours != theirs and max(ours.after, theirs.after) < min(our_last, their_last)
        for (ours, our_last), (theirs, their_last) in product(_sittings(here), _sittings(there))
    )


def _sittings(run: StoredRun) -> Iterator[tuple[Claim, int]]:
    """Each recording made in this store, with the last number that it used."""
    for writer, claim in run.claims.items():
        successor = run.claims.get(writer + 1)
        if claim.purpose == "recording" and claim.after >= 0:
            yield claim, successor.after if successor else run.listing.last_sequence


def _went_back(here: StoredRun, there: StoredRun) -> bool:
    """Whether one store resumed from before checkpoints that it had pruned, and the other has."""
    ours, theirs = ({record.identity for record in run.records} for run in (here, there))
    shown = current([*here.records, *there.records])
    unshared = [
        record for record in shown if (record.identity in ours) != (record.identity in theirs)
    ]
    return any(
        (earlier.identity in ours) != (later.identity in ours) and later.takes_the_place_of(earlier)
        for earlier, later in pairwise(sorted(unshared, key=lambda record: record.sequence))
    )
