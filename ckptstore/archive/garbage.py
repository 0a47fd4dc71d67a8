"""Deleting records and the packs that they leave, safely beside writers and without a lock."""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from ckptstore.archive import index
from ckptstore.archive.checking import PackChecker
from ckptstore.archive.documents import GROUP
from ckptstore.archive.layout import Listing, folder_of, pack_origin
from ckptstore.archive.packs import Shelf
from ckptstore.archive.records import current
from ckptstore.archive.root import Archive, StoredRun
from ckptstore.archive.storage import Entry
from ckptstore.errors import StorageError
from ckptstore.parallel import for_each, together

# A displaced writer checks its claim just before it commits. No pause between the two is this long.
_DISPLACED_GRACE = 24 * 3600


@dataclass(frozen=True)
class Survey:
    """A run's records and packs."""

    run: StoredRun
    packs: frozenset[str]
    settled: frozenset[str]
    """The packs that no writer can still be about to commit."""

    def unnamed(self, without: Collection[int] = ()) -> set[str]:
        """The packs that no record needs, once the checkpoints `without` are gone."""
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
        return {name for name in self.packs - needed if (pack_origin(name) or (0,))[0] > floor}

    def unused(self, without: Collection[int] = ()) -> set[str]:
        return self.unnamed(without) & self.settled


def survey(archive: Archive, folder: str) -> Survey:
    """The order matters: packs, then writers' progress, then the records that are trusted.

    A listing can miss what is added while it is taken, but not what was there before it began.
    """
    archive = archive.firsthand()
    names = archive.storage.children(Listing(folder).packs_folder)
    origins = {name: origin for name in names if (origin := pack_origin(name))}
    before = archive.read_run(folder)
    done = {writer for writer in {w for _, w in origins.values()} if _is_done(before, writer)}
    run = archive.read_run(folder)
    # Each commit builds only on the writer's last, so a record vouches for its writer's packs up
    # to its own number: those that it does not name, no later commit will.
    reached: dict[int, int] = {}
    for at, record in run.generations.items():
        if at in before.generations:
            reached[record.writer] = max(record.sequence, reached.get(record.writer, 0))
    settled = (name for name, (n, w) in origins.items() if w in done or n <= reached.get(w, 0))
    # A writer builds on a record only if it saw that record after publishing its claim. So a
    # record that `run` lacks is vouched for by the claims that can be seen now.
    spared = {
        name
        for writer, claim in archive.read_run(folder).claims.items()
        if claim.builds_on and writer not in reached and not _is_done(before, writer)
        for name in claim.builds_on
    }
    return Survey(run, frozenset(origins), frozenset(settled) - spared)


def delete_records(archive: Archive, folder: str, sequences: Collection[int]) -> None:
    """Delete checkpoints so that neither a crash nor a compaction brings any back."""
    storage, doomed = archive.storage, set(sequences)
    for _ in range(2):  # again, for a compaction that began or committed meanwhile
        run = archive.read_run(folder)
        listing = run.listing
        if _being_compacted(run):
            for sequence in sorted(doomed - listing.pruned):
                with suppress(StorageError):  # no room: the compaction's own check must do
                    storage.publish(listing.mark_path(sequence, "pruned"), GROUP)
        # What is superseded must be gone for good before the records that say so go.
        shown = {record.sequence for record in current(run.generations.values())}
        for batch in (doomed - shown, doomed & shown):
            entries = [entry for at, entry in sorted(listing.records.items()) if at[0] in batch]
            _delete(archive, map(folder_of, entries))
            if entries:
                storage.sync(folder)


def collect(archive: Archive, folder: str, writer: int | None = None) -> None:
    """Delete the old generations, packs, marks and cached arrays that no checkpoint needs.

    `writer` is the caller's own number, if it has just written new generations.
    """
    storage, archive = archive.storage, archive.firsthand()
    run = archive.read_run(folder).require_whole()
    listing = run.listing
    if old := _replaced(archive, run, writer):
        storage.sync(folder)  # whoever published their successors may not have yet
        _delete(archive, map(folder_of, old))
    if listing.pruned and not _being_compacted(run):
        delete_records(archive, folder, listing.pruned)
        _delete(archive, [listing.mark_path(sequence, "pruned") for sequence in listing.pruned])
    cached = storage.children(listing.cache_folder)
    found = survey(archive, folder)
    alive = {f"{sequence:08d}" for sequence, _ in found.run.require_whole().listing.records}
    doomed = [f"{listing.packs_folder}/{name}" for name in sorted(found.unused())]
    doomed += [
        f"{listing.cache_folder}/{name}"
        for name in cached
        if "-" in name and name.partition("-")[0] not in alive
    ]
    if doomed:
        storage.sync(folder)  # another process may have deleted the records and not yet synced
    _delete(archive, doomed)
    index.forget(storage.index_path, folder)


def remove_run(archive: Archive, folder: str) -> None:
    storage, listing = archive.storage, archive.read_run(folder).listing
    delete_records(archive, folder, {sequence for sequence, _ in listing.records})
    # Its own folder goes last, so that the next prune can find and finish an interrupted removal.
    for place in (listing.packs_folder, listing.cache_folder, folder):
        storage.delete(place)
        storage.sync(place.rpartition("/")[0])
    index.forget(storage.index_path, folder)


def pack_sizes(archive: Archive, folder: str) -> Counter[str]:
    """The bytes of each pack in a folder of packs."""
    sizes: Counter[str] = Counter()
    for entry in archive.storage.walk(folder):
        sizes[entry.key[len(folder) + 1 :].partition("/")[0]] += entry.size
    return sizes


def _replaced(archive: Archive, run: StoredRun, writer: int | None) -> list[Entry]:
    """The old generations whose successors are whole. A mirror may have got only their records."""
    listing, newest = run.listing, run.listing.newest
    old = {at: entry for at, entry in listing.records.items() if newest.get(at[0], entry) != entry}
    sequences = {sequence for sequence, _ in old}
    doubted = [r for r in run.records if r.sequence in sequences and r.writer != writer]
    checker = PackChecker(Shelf(archive.storage, listing.packs_folder), doubted)
    needed = {record.sequence for record in doubted if checker.problems(record)}
    return [entry for (sequence, _), entry in old.items() if sequence not in needed]


def _delete(archive: Archive, folders: Iterable[str]) -> None:
    for_each(archive.storage.delete, folders, together(archive.storage.remote))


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
