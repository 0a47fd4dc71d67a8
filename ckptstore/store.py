"""The facade: whatever the command line does, as methods of one object."""

# Or `inspect.signature` would fail on the names that only a type checker imports.
from __future__ import annotations

import os
import re
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptstore.archive import catalog
from ckptstore.archive.contents import checkpoints
from ckptstore.archive.layout import name_folder, new_run_id
from ckptstore.archive.root import Archive, open_storage
from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import CkptError
from ckptstore.history import History
from ckptstore.metrics import Mode
from ckptstore.ranks import is_first_rank
from ckptstore.runs import Run, require_name, summarise
from ckptstore.tensors import plain_text

# Each job's modules are imported when it is asked for, so that listing starts quickly.
if TYPE_CHECKING:
    from ckptstore.archive.compact import Compaction
    from ckptstore.archive.copy import Copy
    from ckptstore.archive.prune import Pruning
    from ckptstore.archive.verify import Verification
    from ckptstore.comparison import Comparison
    from ckptstore.recipes.base import Recipe
    from ckptstore.recording import Recording

Location = str | os.PathLike[str]
Runs = str | Sequence[str] | None
"""Names and globs. None means the run most recently written."""

DEFAULT_LOCATION = "ckpt-store"


class Store:
    """A folder or a bucket that holds runs. Nothing is created until something is written."""

    def __init__(self, location: Location | None = None) -> None:
        if location is None:
            location = os.environ.get("CKPT_STORE") or DEFAULT_LOCATION
        self._archive = Archive(open_storage(location))

    @property
    def location(self) -> str:
        return self._archive.storage.location

    def require(self) -> None:
        """Raise unless a store is here."""
        self._archive.require()

    def check_writable(self) -> None:
        """Create the store if need be, or raise the error that recording would."""
        self._archive.create()

    def record(
        self,
        name: str = "run",
        *,
        resume: bool | Checkpoint = False,
        keep: str | None = None,
        family: str | None = None,
        command: Sequence[str] | None = None,
        strict: bool = True,
        ordered: bool = True,
    ) -> Recording:
        """Open a run to add checkpoints to. A name that is in use gets a new run.

        resume   True continues the run of this name, if there is one; a checkpoint continues
                 from there. Whatever lies at or after the first checkpoint added is superseded.
        keep     prune while recording, by rules such as "best=5,last=2"
        family   runs with the same family are siblings
        command  the command line to remember; secrets in it are hidden
        strict   False announces a failed write at once, but raises it only at flush or close
        ordered  False takes checkpoints in any order, unbuffered, and supersedes none
        """
        from ckptstore.recording import Recording
        from ckptstore.redaction import redact_command
        from ckptstore.retention import parse_rules

        require_name(name)
        name = plain_text(name)
        rules = None if keep is None else parse_rules(keep)
        writes, folder, named = is_first_rank(), None, None
        with nullcontext() if writes else suppress(CkptError):  # another rank may not see the store
            if isinstance(resume, Checkpoint):
                [named] = self._select(resume.exact_run)
            elif resume and self._archive.exists():
                named = catalog.by_name(self._archive, name)
        if writes and named:
            name, folder = named.run.require_whole().name, named.run.listing.folder
        elif writes:
            parent = name_folder(name)
            folder = f"{parent}/{new_run_id(self._archive.storage.children(parent))}"
        return Recording(
            self._archive,
            folder,
            name,
            start=resume if isinstance(resume, Checkpoint) else None,
            family=family,
            command=redact_command(command or ()),
            # The newest checkpoint is what a resume, or the next `fit`, goes on from.
            keep=rules and replace(rules, last=max(1, rules.last)),
            strict=strict,
            ordered=ordered,
            seen=named.run.records if named and not writes else (),
        )

    def autorecord(
        self,
        run: str | None = None,
        *,
        every: int | None = None,
        keep: str | None = None,
        save_validation: bool = False,
    ) -> AbstractContextManager[Any]:
        """Record all Keras, Lightning and Trainer training within a `with` block."""
        from ckptstore.launch import autorecord

        return autorecord(self, run, every=every, keep=keep, save_validation=save_validation)

    def import_(
        self, *paths: Location, run: str | None = None, metrics: Any = None, **options: Any
    ) -> Any:
        """Bring checkpoint files, folders and globs into a run, as `ckpt import` does."""
        from ckptstore.importing import import_checkpoints

        return import_checkpoints(self, paths, run=run, metrics=metrics, **options)

    def runs(self, *runs: str) -> list[Run]:
        """These runs or globs, or else every run that has a checkpoint, oldest first."""
        if not runs and not self._archive.exists():
            return []
        found = self._select(runs) if runs else catalog.all_runs(self._archive)
        return [summarise(self._archive, named) for named in found]

    def history(self, *runs: str, metric: str | None = None, mode: Mode | None = None) -> History:
        """The checkpoints of these runs or globs, or of the latest run. It reads no weights."""
        return self._history(self._select(runs or None), metric, mode)

    def checkpoint(
        self, reference: str, *, metric: str | None = None, mode: Mode | None = None
    ) -> Checkpoint:
        """One checkpoint: "RUN:7", "RUN:step=500", "RUN:best" or "RUN:last"."""
        run, colon, where = reference.rpartition(":")
        if not colon:
            raise CkptError(
                f"{reference!r} names no checkpoint. Write {reference}:best, {reference}:last, "
                f"{reference}:7 for an epoch, or {reference}:step=500."
            )
        history = self.history(*([run] if run else []), metric=metric, mode=mode)
        if where == "best":
            return history.best()[0]
        if len(history.by_run()) > 1:
            raise CkptError(f"{run!r} matches several runs. Name one of them.")
        if where == "last":
            return history[-1]
        if match := re.fullmatch(r"(step=)?([0-9]{1,18})", where):
            field = "step" if match[1] else "epoch"
            found = [c for c in history if getattr(c, field) == int(match[2]) and not c.tag]
        else:
            found = [c for c in history if c.tag == where]
        if not found:
            raise CkptError(
                f"there is no checkpoint {reference!r}. That run goes from {history[0]} to "
                f"{history[-1]}; `ckpt ls RUN` lists it."
            )
        return found[-1]

    def locate(self, model: Any, run: str | None = None) -> Checkpoint | None:
        """The newest checkpoint that has exactly this model's weights, if there is one."""
        from ckptstore.models import weights_of

        if not self._archive.exists():
            return None
        runs = self._select(run) if run else catalog.all_runs(self._archive)
        history = self._history([named for named in runs if not named.run.damaged], None, None)
        wanted = weights_of(model).fingerprint()
        return max(history.where(lambda c: c.fingerprint == wanted), key=_time, default=None)

    def export(
        self,
        checkpoint: str | Checkpoint,
        path: Location,
        *,
        metric: str | None = None,
        mode: Mode | None = None,
    ) -> Path:
        """Write one checkpoint, exactly as it is, in the format that the path's ending names."""
        from ckptstore import formats
        from ckptstore.recipes.weights import Average

        if not isinstance(checkpoint, Checkpoint):
            checkpoint = self.checkpoint(checkpoint, metric=metric, mode=mode)
        saved = Average([checkpoint]).as_saved(checkpoint.weights)
        return formats.write(path, saved)

    def ensemble(
        self,
        strategy: str,
        run: Runs = None,
        *,
        metric: str | None = None,
        mode: Mode | None = None,
        data: Any = None,
        vote: str | None = None,
        model: Any = None,
        task: str | None = None,
        outputs: str | None = None,
        batch_size: int | None = None,
        recalibrate: Any = None,
        executor: Executor | None = None,
        **options: Any,
    ) -> Recipe:
        """Apply a strategy, with its own options such as `k=5`. The recipe it gives is lazy."""
        from ckptstore import registry
        from ckptstore.runtime import Runtime
        from ckptstore.scoring.holdout import Holdout

        chosen = registry.strategy(strategy)
        history = self._history(self._select(run, siblings=chosen.takes_runs), metric, mode)
        runtime = Runtime(model, task, outputs, batch_size, recalibrate, executor)
        return chosen.apply(history, Holdout(history, data, runtime), vote, options)

    def compare(
        self,
        run: Runs = None,
        *,
        data: Any = None,
        test: Any = None,
        metric: str | None = None,
        mode: Mode | None = None,
        model: Any = None,
        task: str | None = None,
        outputs: str | None = None,
        batch_size: int | None = None,
        recalibrate: Any = None,
        executor: Executor | None = None,
        **options: Any,
    ) -> Comparison:
        """Score every strategy that applies against the best single checkpoint."""
        from ckptstore.comparison import compare
        from ckptstore.runtime import Runtime
        from ckptstore.scoring.holdout import Holdout

        history = self._history(self._select(run, siblings=True), metric, mode)
        runtime = Runtime(model, task, outputs, batch_size, recalibrate, executor)
        return compare(history.by_run(), Holdout(history, data, runtime), test=test, **options)

    def verify(self, run: Runs = None, *, repair: bool = False) -> Verification:
        """Check these runs, or the whole store. `repair` sets damaged checkpoints aside."""
        from ckptstore.archive.verify import verify

        folders = None if run is None else [x.run.listing.folder for x in self._select(run)]
        return verify(self._archive, folders, repair)

    def prune(
        self,
        keep: str,
        run: Runs = None,
        *,
        metric: str | None = None,
        mode: Mode | None = None,
        dry_run: bool = False,
    ) -> list[Pruning]:
        """Delete the checkpoints that rules such as "best=5,last=2,every=10" do not keep."""
        from ckptstore.archive.prune import plan
        from ckptstore.retention import parse_rules

        rules = parse_rules(keep)
        plans = plan(self._archive, self._select(run), rules, metric, mode)
        return plans if dry_run else self.carry_out(plans)

    def remove(
        self, run: str | Sequence[str], *, dry_run: bool = False, abandoned: bool = False
    ) -> list[Pruning]:
        """Delete whole runs. `abandoned` vouches that no other machine is still recording them."""
        from ckptstore.archive.prune import plan

        if not run:
            raise CkptError("name the runs to remove, with --run.")
        names = [run] if isinstance(run, str) else run
        chosen = catalog.select(self._archive, names, unlisted=True)
        plans = plan(self._archive, chosen, None, abandoned=abandoned)
        return plans if dry_run else self.carry_out(plans)

    def carry_out(self, plans: Sequence[Pruning]) -> list[Pruning]:
        """Delete exactly what a dry run of `prune` or `remove` listed."""
        from ckptstore.archive.prune import apply, sweep

        done = apply(self._archive, plans)
        sweep(self._archive)
        return done

    def compact(self, run: Runs = None, *, abandoned: bool = False) -> list[Compaction]:
        """Recompress finished runs without loss.

        `abandoned` vouches that a run left open on another machine is no longer being written.
        """
        from ckptstore.archive.compact import compact_if_idle

        job = partial(compact_if_idle, self._archive, abandoned=abandoned)
        return catalog.for_each_run(job, self._select(run))

    def copy(self, *runs: str, to: Location | Store, abandoned: bool = False) -> list[Copy]:
        """Copy runs to another store, verified. Copying again adds only what is missing.

        `abandoned` vouches that no other machine is still recording these runs into the target.
        """
        from ckptstore.archive.copy import copy

        target = to if isinstance(to, Store) else Store(to)
        if target.location == self.location:
            raise CkptError(f"{self.location} is both source and target. Name another with --to.")
        job = partial(copy, self._archive, target=target._archive, abandoned=abandoned)
        return catalog.for_each_run(job, self._select(runs or None))

    def _select(self, runs: Runs, siblings: bool = False) -> list[catalog.Named]:
        patterns = [runs] if isinstance(runs, str) else list(runs or ())
        if runs is not None and not patterns:  # as from a filter that matched nothing
            raise CkptError("the list of runs is empty. Name a run, or leave the list out.")
        selected = catalog.select(self._archive, patterns)
        if siblings and not patterns:
            return catalog.siblings(self._archive, selected[0])
        return selected

    def _history(
        self, runs: Sequence[catalog.Named], metric: str | None, mode: Mode | None
    ) -> History:
        found = (checkpoints(self._archive, x.run, x.run.current(), x.name) for x in runs)
        return History((checkpoint for run in found for checkpoint in run), metric, mode)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.location,)

    def __repr__(self) -> str:
        return f"<Store {self.location}>"


def open(location: Location | Store | None = None) -> Store:
    """The store at a folder or URL: by default $CKPT_STORE, or else ./ckpt-store."""
    return location if isinstance(location, Store) else Store(location)


def _time(checkpoint: Checkpoint) -> float:
    return checkpoint.time
