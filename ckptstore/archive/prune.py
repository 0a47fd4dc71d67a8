"""Pruning: plan from the records alone, then delete."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ckptstore.archive.catalog import Named
from ckptstore.archive.compact import compact, pins_dead_packs
from ckptstore.archive.contents import checkpoints
from ckptstore.archive.garbage import (
    Survey,
    collect,
    delete_records,
    pack_sizes,
    remove_run,
    survey,
)
from ckptstore.archive.layout import Listing
from ckptstore.archive.root import Archive, StoredRun
from ckptstore.archive.writer import obstacle
from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import CkptError, StorageError
from ckptstore.history import History
from ckptstore.metrics import Mode
from ckptstore.notices import notice
from ckptstore.parallel import ordered_map, together
from ckptstore.retention import Rules


@dataclass(frozen=True)
class Pruning:
    """What pruning one run keeps and removes."""

    run: str
    folder: str
    kept: Mapping[Checkpoint, Sequence[str]]
    """Each checkpoint that stays, with the rules that keep it."""
    removed: Mapping[Checkpoint, str]
    """Each checkpoint that goes, with the reason."""
    bytes_freed: int
    whole_run: bool = False

    def rows(self) -> list[dict[str, Any]]:
        fates = [(c, "keep", ", ".join(reasons)) for c, reasons in self.kept.items()]
        fates += [(c, "remove", reason) for c, reason in self.removed.items()]
        return [
            {"run": c.run, "epoch": c.epoch, "step": c.step, "action": action, "reason": reason}
            for c, action, reason in sorted(fates, key=lambda fate: fate[0].order)
        ]


def choose(
    archive: Archive,
    run: StoredRun,
    name: str,
    rules: Rules,
    metric: str | None = None,
    mode: Mode | None = None,
) -> tuple[dict[Checkpoint, list[str]], dict[Checkpoint, str]]:
    """The checkpoints to keep and to remove, with reasons."""
    history = History(checkpoints(archive, run, run.current(), name), metric, mode)
    everything = checkpoints(archive, run, run.records, name)
    if metric is not None:
        _ = history.metric  # a mistyped name deletes nothing, whichever rules are given
    growing = run.state not in ("finished", "compacting")
    kept = rules.reasons(history, growing=growing)
    if growing and everything:  # its writer builds on it, and a resume starts from it
        kept.setdefault(everything[-1], ["newest of an unfinished run"])
    if not kept:
        raise CkptError(
            f"these rules keep no checkpoint of run {name!r}. Add last=1, or remove the whole run "
            "with `ckpt prune --all`."
        )
    removed = {c: "superseded" for c in everything if c not in kept}
    return kept, removed | {c: "no rule keeps it" for c in history if c not in kept}


def plan(
    archive: Archive,
    runs: Sequence[Named],
    rules: Rules | None,
    metric: str | None = None,
    mode: Mode | None = None,
    abandoned: bool = False,
) -> list[Pruning]:
    """Without rules, plan to remove the whole runs."""

    def look(named: Named) -> tuple[Survey, Counter[str]]:
        listing = named.run.listing
        return survey(archive, listing.folder), pack_sizes(archive, listing.packs_folder)

    plans = []
    looks = ordered_map(look, runs, together(archive.storage.remote))
    for named, (found, sizes) in zip(runs, looks, strict=True):
        if rules is None:
            plans.append(_removal(archive, named.name, found.run, sizes, abandoned))
        else:
            kept, removed = choose(archive, found.run, named.name, rules, metric, mode)
            freed = sum(sizes[pack] for pack in _freed(found, removed))
            plans.append(Pruning(named.name, found.run.listing.folder, kept, removed, freed))
    return plans


def _removal(
    archive: Archive, name: str, run: StoredRun, sizes: Counter[str], abandoned: bool
) -> Pruning:
    _refuse_live(run, name)
    if why := obstacle(run, "compacting", abandoned):
        raise CkptError(f"run {name!r} was not removed: {why}.")
    removed = dict.fromkeys(checkpoints(archive, run, run.records, name), "the whole run goes")
    return Pruning(name, run.listing.folder, {}, removed, sizes.total(), whole_run=True)


def _freed(found: Survey, removed: Iterable[Checkpoint]) -> set[str]:
    doomed = {checkpoint.sequence for checkpoint in removed}
    freed = found.unused(doomed)
    if found.run.state == "finished":  # `apply` rewrites differences from these, which frees them
        staying = [record for record in found.run.records if record.sequence not in doomed]
        freed |= {pack for r in staying for pack in r.bases}.difference(*(r.packs for r in staying))
    return freed


def apply(archive: Archive, plans: Sequence[Pruning]) -> list[Pruning]:
    """Carry out plans, and return them with the bytes that were really freed."""
    deleted = ordered_map(partial(_delete, archive), plans, together(archive.storage.remote))
    done = []
    for pruning, (freed, run) in zip(plans, list(deleted), strict=True):
        if pins_dead_packs(run):  # one run at a time, since this holds weights
            freed += _rewrite(archive, run, pruning.run)
        done.append(replace(pruning, bytes_freed=max(0, freed)))
    return done


def _delete(archive: Archive, pruning: Pruning) -> tuple[int, StoredRun]:
    """Returns the bytes freed, and what is left."""
    archive, folder = archive.firsthand(), pruning.folder
    run = archive.read_run(folder)
    before = _size(archive, run)
    doomed = {checkpoint.sequence for checkpoint in pruning.removed}
    if pruning.whole_run:
        _refuse_live(run, pruning.run)
        changed = {record.sequence for record in run.records} - doomed
    else:
        changed = {c.sequence for c in pruning.kept} - {r.sequence for r in run.current()}
    if changed:
        raise CkptError(f"run {pruning.run!r} has changed since the plan was made. Prune it again.")
    if pruning.whole_run:
        remove_run(archive, folder)
        return before, StoredRun(Listing(folder))
    if doomed:
        delete_records(archive, folder, doomed)
    collect(archive, folder)
    return before - _size(archive, run), archive.read_run(folder)


def _rewrite(archive: Archive, run: StoredRun, name: str) -> int:
    """Free the packs of removed checkpoints that the rest are differences from."""
    before = _size(archive, run)
    if run.state == "finished":
        with suppress(CkptError):  # no room, say: the pruning itself is done
            compact(archive, run.listing.folder)
    if pins_dead_packs(archive.read_run(run.listing.folder)):
        notice(
            f"the checkpoints left in {name!r} are differences from removed ones, whose "
            "bytes stay until `ckpt compact` has rewritten them."
        )
    return before - _size(archive, run)


def _size(archive: Archive, run: StoredRun) -> int:
    return pack_sizes(archive, run.listing.packs_folder).total()


def sweep(archive: Archive) -> None:
    """Remove what is left of runs that ended, or were removed, with no checkpoint."""
    for listing in archive.list():
        if not listing.records:
            run = archive.read_run(listing.folder)
            if not run.listing.records and run.state in ("finished", "interrupted"):
                with suppress(StorageError):
                    remove_run(archive, listing.folder)


def _refuse_live(run: StoredRun, name: str) -> None:
    if run.busy:
        raise CkptError(f"a process is still {run.state} run {name!r}. Stop it first.")
