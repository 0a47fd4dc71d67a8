"""Checking every stored byte, and setting damaged checkpoints aside."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckptstore.archive import index
from ckptstore.archive.checking import WHOLE, PackChecker
from ckptstore.archive.claims import Claim
from ckptstore.archive.compact import pins_dead_packs
from ckptstore.archive.contents import label, read_cached
from ckptstore.archive.documents import GROUP
from ckptstore.archive.garbage import survey
from ckptstore.archive.layout import CACHE, PACKS, ROOT, RUNS, Listing, folder_of
from ckptstore.archive.packs import Shelf
from ckptstore.archive.root import ROOT_DOCUMENT, Archive
from ckptstore.archive.storage import DOCUMENT
from ckptstore.errors import DamageError, some
from ckptstore.notices import Advance, progress


@dataclass(frozen=True)
class Damage:
    """One damaged checkpoint, or one damaged file of the store's structure."""

    run: str | None
    checkpoint: str | None
    tensors: Sequence[str]
    problem: str
    repaired: bool = False


@dataclass
class Verification:
    checkpoints: int = 0
    damage: list[Damage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Findings that are not damage, such as packs that no record names."""

    @property
    def ok(self) -> bool:
        return all(damage.repaired for damage in self.damage)


def verify(archive: Archive, folders: Sequence[str] | None, repair: bool) -> Verification:
    """Check these runs, or the whole store. Repair deletes nothing."""
    report = Verification()
    with suppress(DamageError):
        archive.require()
    if repair:
        archive.storage.prepare()
    listings = [x for folder in folders or [RUNS] for x in archive.list(folder)]
    for path, expected in _groups(archive, listings).items():
        _check_document(archive, path, expected, repair, report)
    with progress("verifying", sum(len(listing.newest) for listing in listings)) as advance:
        for listing in listings:
            _verify_run(archive, listing.folder, repair, report, advance)
    if folders is None:
        known = {listing.id for listing in archive.list()} | {DOCUMENT}
        for run_id in sorted(set(archive.storage.children(PACKS)) - known):
            report.notes.append(f"{PACKS}/{run_id} holds the packs of a run that has no records.")
    if repair:
        index.create(archive.storage.index_path)
    return report


def _groups(archive: Archive, listings: Sequence[Listing]) -> dict[str, bytes]:
    """The documents whose content is fixed, but for those of runs that are being removed."""
    paths = [RUNS, PACKS, CACHE]
    for listing in filter(lambda listing: listing.records, listings):
        paths += [listing.folder.rpartition("/")[0], listing.folder]
        paths += [listing.packs_folder, listing.cache_folder, *map(folder_of, listing.marks)]
    groups = {path: GROUP for path in paths if archive.storage.children(path)}
    return {ROOT: ROOT_DOCUMENT, **groups}


def _check_document(
    archive: Archive, path: str, expected: bytes, repair: bool, report: Verification
) -> None:
    key = f"{path}/{DOCUMENT}"
    try:
        problem = None if archive.storage.get(key) == expected else "is damaged"
    except FileNotFoundError:
        problem = "is missing" if archive.storage.children(path) else None
    if problem:
        if repair:
            archive.storage.put(key, [expected])
        report.damage.append(Damage(None, None, (), f"{key} {problem}", repair))


def _verify_run(
    archive: Archive, folder: str, repair: bool, report: Verification, advance: Advance
) -> None:
    storage, found = archive.storage, survey(archive, folder)
    run, listing = found.run, found.run.listing
    checker = PackChecker(Shelf(storage, listing.packs_folder), run.records)
    records, aside = {record.sequence: record for record in run.records}, set(listing.aside)
    for sequence, entry in listing.newest.items():
        damage = None
        if (record := records.get(sequence)) is None:
            damage = Damage(run.name, f"{run.name}, record {sequence}", (), run.damage[entry])
        elif problems := checker.problems(record):
            tensors = [name for name in problems if name != WHOLE]
            damage = Damage(
                run.name, label(record), tensors, some(dict.fromkeys(problems.values()), 3)
            )
        report.checkpoints += 1
        advance(1)
        if damage and storage.exists(entry.key):  # else it was pruned or compacted meanwhile
            if repair:
                storage.publish(listing.mark_path(sequence, "aside"), GROUP)
                aside.add(sequence)
            report.damage.append(replace(damage, repaired=repair))
    for entry in listing.claims.values():
        if entry in run.damage:
            if repair:
                storage.put(entry.key, [Claim.unknown().encode(folder_of(entry))])
            report.damage.append(Damage(run.name, None, (), run.damage[entry], repair))
    if aside:
        report.notes.append(
            f"run {run.exact_name!r} has {len(aside)} checkpoints set aside. "
            "`ckpt copy` from a good store restores them."
        )
    if unnamed := found.unused() if run.busy else found.unnamed():
        report.notes.append(
            f"run {run.name!r} has packs that no record names, left by an interruption or by a "
            f"deleted record: {some(sorted(unnamed), 5)}. `ckpt prune` removes them."
        )
    if not run.busy and not run.damaged and pins_dead_packs(run):
        report.notes.append(
            f"run {run.name!r} has packs whose own record is gone, and which later checkpoints "
            "are differences from. `ckpt compact` frees them."
        )
    for name in storage.children(listing.cache_folder):
        if name.count("-") == 1:
            try:
                read_cached(archive, f"{listing.cache_folder}/{name}").compute_digests()
            except DamageError, FileNotFoundError:
                report.notes.append(
                    f"run {run.name!r} has damaged cached predictions, which will be made again."
                )
