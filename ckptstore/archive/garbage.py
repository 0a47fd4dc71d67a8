"""Deleting records and the packs that they leave, safely beside writers and without a lock."""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from ckptstore.archive import index
from ckptstore.archive.documents import GROUP
from ckptstore.archive.layout import Listing, folder_of, pack_origin
from ckptstore.archive.root import Archive, StoredRun
from ckptstore.archive.storage import Entry
from ckptstore.errors import StorageError
from ckptstore.parallel import for_each

# A displaced writer checks its claim just before it commits. No pause between the two is this long.
_DISPLACED_GRACE = 24 * 3600


@dataclass(frozen=True)
class Survey:
    """A run's records, and those of its packs that no writer can still be about to commit."""

    run: StoredRun
    settled: frozenset[str]

    def unused(self, without: Collection[int] = ()) -> set[str]:
        """The packs that nothing needs, once the checkpoints `without` are gone."""
        listing = self.run.listing
        needed = {
            name
            for (sequence, _), record in self.run.generations.items()
            if sequence not in without
            for name in (*record.packs, *record.bases)
        }
        # An unreadable record may name any pack of its own number or earlier.
        unreadable = [at[0] for at in listing.records if at not in self.run.generations]
        floor = max(0, 0, *(sequence for sequence in unreadable if sequence not in without))
        return {name for name in self.settled - needed if (pack_origin(name) or (0,))[0] > floor}


def survey(archive: Archive, folder: str) -> Survey:
    """The order matters: packs, then writers' progress, then the records that are trusted."""
    packs = archive.storage.children(Listing(folder).packs_folder)
    while True:
        before = archive.read_run(folder)
        done = {writer for writer in _writers(packs) if _is_done(before, writer)}
        run = archive.read_run(folder, indexed=False)
        # A listing can miss what is added or removed while it is taken. If this one has all of
        # the first, it has every record that can name a pack called settled below.
        if before.listing.records.keys() <= run.listing.records.keys():
            break
    reached: dict[int, int] = {}
    for (sequence, _), record in before.generations.items():
        claim = before.claims.get(record.writer)
        # A compaction's newest record is not spared by pruning, so it vouches for nothing.
        if claim and claim.purpose != "compacting" and record.writer == before.listing.last_writer:
            reached[record.writer] = max(sequence, reached.get(record.writer, 0))
    settled = (
        name
        for name in packs
        if (origin := pack_origin(name))
        and (origin[1] in done or origin[0] <= reached.get(origin[1], 0))
    )
    return Survey(run, frozenset(settled))


def anchor(run: StoredRun) -> int | None:
    """The record that an unfinished writer builds on, which must not be deleted."""
    writer = run.listing.last_writer
    claim = run.claims.get(writer)
    if writer in run.listing.closed or (claim and claim.purpose == "compacting"):
        return None
    return max((r.sequence for r in run.records if r.writer == writer), default=None)


def delete_records(archive: Archive, folder: str, sequences: Iterable[int]) -> None:
    """Delete checkpoints in the order given, so that a compaction cannot bring one back."""
    storage, order = archive.storage, list(sequences)
    for _ in range(2):  # again, for a compaction that began or committed meanwhile
        run = archive.read_run(folder)
        by_sequence: dict[int, list[Entry]] = {}
        for (sequence, _generation), entry in sorted(run.listing.records.items()):
            by_sequence.setdefault(sequence, []).append(entry)
        compacting = _being_compacted(run)
        for sequence in order:
            if compacting and sequence not in run.listing.pruned:
                with suppress(StorageError):  # on a full disk, the compaction cannot commit either
                    storage.publish(run.listing.mark_path(sequence, "pruned"), GROUP)
            for entry in by_sequence.get(sequence, ()):
                storage.delete(folder_of(entry))
        if by_sequence.keys() & order:
            storage.sync(folder)


def collect(archive: Archive, folder: str) -> None:
    """Delete the packs, marks and cached arrays that no checkpoint needs."""
    storage = archive.storage
    run = archive.read_run(folder)
    if run.listing.pruned and not _being_compacted(run):
        delete_records(archive, folder, run.listing.pruned)
        for sequence in run.listing.pruned:
            storage.delete(run.listing.mark_path(sequence, "pruned"))
    cached = storage.children(run.listing.cache_folder)
    found = survey(archive, folder)
    listing = found.run.require_whole().listing
    alive = {f"{sequence:08d}" for sequence, _ in listing.records}
    doomed = [f"{listing.packs_folder}/{name}" for name in sorted(found.unused())]
    doomed += [
        f"{listing.cache_folder}/{name}"
        for name in cached
        if "-" in name and name.partition("-")[0] not in alive
    ]
    if doomed:
        storage.sync(folder)  # another process may have deleted the records and not yet synced
    for_each(storage.delete, doomed, 8 if storage.remote else 1)
    index.forget(storage.index_path, folder)


def remove_run(archive: Archive, folder: str) -> None:
    storage, listing = archive.storage, archive.read_run(folder).listing
    # Superseded records have the lower numbers, so none outlives the record that hides it.
    delete_records(archive, folder, sorted({sequence for sequence, _ in listing.records}))
    for place in (listing.packs_folder, listing.cache_folder, folder):
        storage.delete(place)
    index.forget(storage.index_path, folder)


def pack_sizes(archive: Archive, folder: str) -> Counter[str]:
    """The bytes of each pack in a folder of packs."""
    sizes: Counter[str] = Counter()
    for entry in archive.storage.walk(folder):
        sizes[entry.key[len(folder) + 1 :].partition("/")[0]] += entry.size
    return sizes


def _writers(packs: Iterable[str]) -> set[int]:
    return {origin[1] for name in packs if (origin := pack_origin(name))}


def _is_done(run: StoredRun, writer: int) -> bool:
    claim, successor = run.claims.get(writer), run.listing.claims.get(writer + 1)
    return (
        writer in run.listing.closed
        or (claim is not None and claim.alive is False)
        or (successor is not None and successor.modified < time.time() - _DISPLACED_GRACE)
    )


def _being_compacted(run: StoredRun) -> bool:
    return any(
        claim.purpose == "compacting" and not _is_done(run, writer)
        for writer, claim in run.claims.items()
    )
