"""Checking every stored byte, and setting damaged checkpoints aside."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from ckptstore.archive import index
from ckptstore.archive.checking import WHOLE, PackChecker
from ckptstore.archive.claims import Claim
from ckptstore.archive.compact import pins_dead_packs
from ckptstore.archive.contents import label, read_cached
from ckptstore.archive.documents import GROUP
from ckptstore.archive.garbage import Survey, survey
from ckptstore.archive.layout import CACHE, PACKS, ROOT, RUNS, Listing, folder_of
from ckptstore.archive.packs import Shelf
from ckptstore.archive.records import Record, current
from ckptstore.archive.root import ROOT_DOCUMENT, Archive, StoredRun
from ckptstore.archive.storage import DOCUMENT, Storage
from ckptstore.errors import DamageError, some
from ckptstore.notices import Advance, progress
from ckptstore.parallel import ordered_map, together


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
    workers = together(archive.storage.remote)
    check = partial(_check_document, archive, repair)
    report.damage += filter(None, ordered_map(check, _groups(listings).items(), workers))
    surveys = ordered_map(partial(survey, archive), [x.folder for x in listings], workers)
    with progress("verifying", sum(len(listing.newest) for listing in listings)) as advance:
        for found in surveys:
            _verify_run(archive, found, repair, report, advance)
    if folders is None:
        known = {listing.id for listing in archive.list()} | {DOCUMENT}
        for run_id in sorted(set(archive.storage.children(PACKS)) - known):
            report.notes.append(f"{PACKS}/{run_id} holds the packs of a run that has no records.")
    if repair:
        index.create(archive.storage.index_path)
    return report


def _groups(listings: Sequence[Listing]) -> dict[str, bytes]:
    """The documents whose content is fixed, but for those of runs that are being removed."""
    paths = [RUNS, PACKS, CACHE]
    for listing in filter(lambda listing: listing.records, listings):
        paths += [listing.folder.rpartition("/")[0], listing.folder]
        paths += [listing.packs_folder, listing.cache_folder, *map(folder_of, listing.marks)]
    return {ROOT: ROOT_DOCUMENT} | dict.fromkeys(paths, GROUP)


def _check_document(archive: Archive, repair: bool, document: tuple[str, bytes]) -> Damage | None:
    path, expected = document
    key = f"{path}/{DOCUMENT}"
    try:
        problem = None if archive.storage.get(key) == expected else "is damaged"
    except FileNotFoundError:
        problem = "is missing" if archive.storage.children(path) else None
    if problem and repair:
        archive.storage.put(key, [expected])
    return Damage(None, None, (), f"{key} {problem}", repair) if problem else None


def _verify_run(
    archive: Archive, found: Survey, repair: bool, report: Verification, advance: Advance
) -> None:
    storage, run, listing = archive.storage, found.run, found.run.listing
    checker = PackChecker(Shelf(storage, listing.packs_folder), run.records)
    records, aside = {record.sequence: record for record in run.records}, set(listing.aside)
    findings = checker.each(records.values())
    for sequence, entry in listing.newest.items():
        damage = None
        if (record := records.get(sequence)) is None:
            damage = Damage(run.name, f"{run.name}, record {sequence}", (), run.damage[entry])
        elif problems := next(findings):
            tensors = [name for name in problems if name != WHOLE]
            damage = Damage(
                run.name, label(record), tensors, some(dict.fromkeys(problems.values()), 3)
            )
        report.checkpoints += 1
        advance(1)
        if damage and storage.exists(entry.key):  # else it was pruned or compacted meanwhile
            if repair and _restore(storage, run, checker, sequence):
                restored = f"{damage.checkpoint} was damaged, and its earlier copy takes its place."
                damage = replace(damage, checkpoint=None, problem=restored)
            elif repair:
                storage.publish(listing.mark_path(sequence, "aside"), GROUP)
                aside.add(sequence)
            report.damage.append(replace(damage, repaired=repair))
    for sequence in _still_wanted(run) if repair else ():
        if _restore(storage, run, checker, sequence):
            storage.delete(listing.mark_path(sequence, "aside"))
            aside.remove(sequence)
            report.notes.append(f"run {run.name!r} has record {sequence} back, whole again.")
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
    cached = [name for name in storage.children(listing.cache_folder) if name.count("-") == 1]
    paths = (f"{listing.cache_folder}/{name}" for name in cached)
    if not all(ordered_map(partial(_is_sound_cache, archive), paths, 4 if storage.remote else 1)):
        report.notes.append(
            f"run {run.name!r} has damaged cached predictions, which will be made again."
        )


def _restore(storage: Storage, run: StoredRun, checker: PackChecker, sequence: int) -> bool:
    """Make a checkpoint's latest whole generation its newest, if it has one."""
    newest = max(generation for number, generation in run.listing.records if number == sequence)
    for generation in range(newest, -1, -1):
        record = run.generations.get((sequence, generation))
        if record and not checker.problems(record):
            again = replace(record, generation=newest + 1)
            path = f"{run.listing.folder}/{again.name}"
            return generation == newest or storage.publish(path, again.encode(path))
    return False


def _still_wanted(run: StoredRun) -> list[int]:
    """The checkpoints that are set aside, and whose place no resume has filled since."""
    pruned = run.listing.pruned
    records = {r.sequence: r for r in run.generations.values() if r.sequence not in pruned}
    shown, aside = current(records.values()), run.listing.aside

    def is_replaced(old: Record) -> bool:
        return any(r.sequence > old.sequence and r.takes_the_place_of(old) for r in shown)

    return [n for n in sorted(aside & records.keys()) if not is_replaced(records[n])]


def _is_sound_cache(archive: Archive, path: str) -> bool:
    with suppress(DamageError, FileNotFoundError):
        read_cached(archive, path).compute_digests()
        return True
    return False
