"""A run at a glance."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ckptstore.archive.catalog import Named
from ckptstore.archive.contents import checkpoints
from ckptstore.archive.records import current
from ckptstore.archive.root import Archive
from ckptstore.errors import CkptError
from ckptstore.history import History
from ckptstore.metrics import Mode

_LONGEST_NAME = 256


@dataclass(frozen=True)
class Run:
    name: str
    """Its plain name if it is the newest with that name, and otherwise its exact name."""
    exact_name: str
    """NAME@SUFFIX, which never comes to mean another run."""
    id: str
    family: str | None
    """Siblings share it."""
    state: str
    """finished, interrupted, recording, compacting, copying, damaged, or open on another host."""
    command: Sequence[str]
    opened: float
    """When a recording last began or resumed it in this store, or 0 if none did."""
    updated: float
    compacted: bool
    history: History
    """Empty while the run is damaged."""

    def row(self, metric: str | None = None, mode: Mode | None = None) -> dict[str, Any]:
        best: dict[str, Any] = {"metric": None, "best": None, "best_epoch": None}
        with suppress(CkptError):
            ranked = History(self.history, metric, mode)
            checkpoint, metric = ranked.best()[0], ranked.metric
            best.update(metric=metric, best=checkpoint.metrics[metric], best_epoch=checkpoint.epoch)
        names = ("exact_name", "id", "family", "state", "command", "updated", "compacted")
        facts = {name: getattr(self, name) for name in names}
        return {"run": self.name, "checkpoints": len(self.history), **best, **facts}


def summarise(archive: Archive, named: Named) -> Run:
    run = named.run
    records = [] if run.damaged else current(run.records)
    return Run(
        name=named.name,
        exact_name=run.exact_name,
        id=run.listing.id,
        family=next((record.family for record in run.generations.values()), None),
        state="damaged" if run.damaged else run.state,
        command=run.command,
        opened=max((c.time for c in run.claims.values() if c.purpose == "recording"), default=0),
        updated=named.updated,
        compacted=bool(records) and all(record.compacted for record in records),
        history=History(checkpoints(archive, run, records, named.name)),
    )


def require_name(name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME:
        raise CkptError(f"a run's name must be text of 1 to {_LONGEST_NAME} characters.")
