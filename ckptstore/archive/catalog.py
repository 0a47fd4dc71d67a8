"""Finding runs by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from ckptstore.archive.layout import name_folder
from ckptstore.archive.root import SUFFIX_LENGTH, Archive, StoredRun
from ckptstore.errors import CkptError, StorageError, some


@dataclass(frozen=True)
class Named:
    """A run, and the shortest name that means it now."""

    name: str
    run: StoredRun

    @property
    def updated(self) -> float:
        run = self.run
        unreadable = [
            entry.modified for entry in run.listing.newest.values() if entry in run.damage
        ]
        return max(0, 0, *unreadable, *(record.time for record in run.generations.values()))


def all_runs(archive: Archive) -> list[Named]:
    """Every run that has a checkpoint, oldest first."""
    runs = [run for run in archive.requiring(archive.read) if run.listing.newest]
    newest = {run.listing.folder.rpartition("/")[0]: run.listing.id for run in runs}
    plain = set(newest.values())
    return [Named(run.name if run.listing.id in plain else run.exact_name, run) for run in runs]


def by_name(archive: Archive, name: str) -> Named | None:
    """The newest run with this name, or the one with this exact name."""
    if newest := _newest(archive, name):
        return Named(name, newest)
    stem, _, suffix = name.rpartition("@")
    if len(suffix) == SUFFIX_LENGTH and (newest := _newest(archive, stem)):
        if newest.listing.id.endswith(suffix):
            return Named(stem, newest)
        if older := _newest(archive, stem, suffix):
            return Named(name, older)
    return None


def select(archive: Archive, patterns: Sequence[str], unlisted: bool = False) -> list[Named]:
    """The runs that these names and globs mean. With none, the one most recently written.

    `unlisted` also finds, by its name, a run whose checkpoints are all set aside.
    """
    if not patterns:
        if runs := all_runs(archive):
            return [max(reversed(runs), key=lambda named: named.updated)]
        raise CkptError(
            f"the store {archive.storage.location} has no runs. "
            "Make one with `ckpt record -- python train.py` or `ckpt import`."
        )
    chosen: dict[str, Named] = {}
    for pattern in patterns:
        named = archive.requiring(partial(by_name, archive, pattern))
        if named := named or (_set_aside(archive, pattern) if unlisted else None):
            matches = [named]
        else:
            runs = all_runs(archive)
            if any(sign in pattern for sign in "*?["):
                _require_named(runs)
            matches = [
                named
                for named in runs
                if fnmatchcase(named.name, pattern)
                or pattern in (named.name, named.run.listing.id)
                or ("@" in pattern and fnmatchcase(named.run.exact_name, pattern))
            ]
            if not matches:
                has = some((repr(named.name) for named in reversed(runs)), 20) or "none"
                raise CkptError(f"there is no run {pattern!r}. The store has: {has}.")
        chosen |= {named.run.listing.id: named for named in matches}
    return [chosen[run_id] for run_id in sorted(chosen)]


def siblings(archive: Archive, named: Named) -> list[Named]:
    """The runs that the same `ckpt record` made, this one included."""
    families = {record.family for record in named.run.require_whole().records}
    return [
        other
        for other in _require_named(all_runs(archive))
        if any(record.family in families for record in other.run.generations.values())
    ]


def for_each_run[Result](job: Callable[[Named], Result], runs: Sequence[Named]) -> list[Result]:
    """What is wrong with one run is raised only once the others are done."""
    results, failures = [], {}
    for named in runs:
        try:
            results.append(job(named))
        except StorageError:
            raise
        except CkptError as error:
            failures[named.name] = error
    if not failures:
        return results
    first = next(iter(failures.values()))
    if len(runs) == 1:
        raise first
    failed = some(map(repr, failures))
    raise type(first)(f"{first} Runs done: {len(results)} of {len(runs)}. Not done: {failed}.")


def _set_aside(archive: Archive, name: str) -> Named | None:
    runs = (archive.read_run(x.folder) for x in archive.list() if x.aside and not x.newest)
    return next((Named(name, run) for run in runs if name in (run.name, run.exact_name)), None)


def _require_named(runs: list[Named]) -> list[Named]:
    """A run with no readable record might have any name, and any siblings."""
    for named in runs:
        if not named.run.generations:
            named.run.require_whole()
    return runs


def _newest(archive: Archive, name: str, suffix: str = "") -> StoredRun | None:
    folder = name_folder(name)
    if archive.storage.remote:  # one listing tells both which runs there are and what they hold
        runs = reversed(archive.read(folder))
        return next((r for r in runs if r.listing.id.endswith(suffix) and r.listing.newest), None)
    for run_id in sorted(archive.storage.children(folder), reverse=True):
        if run_id.endswith(suffix) and "." not in run_id:
            run = archive.read_run(f"{folder}/{run_id}")
            if run.listing.newest:
                return run
    return None
