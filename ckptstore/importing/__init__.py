"""Importing checkpoint files: find them, join them to their metrics, and store what is new."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptstore import formats
from ckptstore.errors import CkptError, some
from ckptstore.importing import storing
from ckptstore.importing.finding import find
from ckptstore.importing.joining import join
from ckptstore.importing.logs import read_log
from ckptstore.importing.sources import Source, distinct, survey
from ckptstore.metrics import DEFAULT_METRICS
from ckptstore.notices import notice, without_repeats
from ckptstore.store import Store
from ckptstore.tables import html_table, text_table

AnyPath = str | os.PathLike[str]

_SHOWN_METRICS = 5


@dataclass(frozen=True)
class Imported:
    """The join: which file became which checkpoint."""

    run: str
    checkpoints: list[dict[str, Any]]
    """{path, epoch, step, metrics, status}. The status is new, present or updated."""

    def count(self, status: str) -> int:
        return sum(checkpoint["status"] == status for checkpoint in self.checkpoints)

    def _table(self) -> list[dict[str, Any]]:
        names = {name for checkpoint in self.checkpoints for name in checkpoint["metrics"]}
        shown = sorted(names, key=lambda n: (n not in DEFAULT_METRICS, "val" not in n, n))
        common = os.path.commonpath([Path(c["path"]).absolute().parent for c in self.checkpoints])
        return [
            {"file": os.path.relpath(c["path"], common), "epoch": c["epoch"], "step": c["step"]}
            | {name: c["metrics"].get(name) for name in shown[:_SHOWN_METRICS]}
            | {"status": c["status"]}
            for c in self.checkpoints
        ]

    def __str__(self) -> str:
        return text_table(self._table())

    def _repr_html_(self) -> str:
        return html_table(self._table())


@without_repeats()
def import_checkpoints(
    store: Store,
    paths: Iterable[AnyPath],
    *,
    run: str | None = None,
    metrics: AnyPath | Iterable[AnyPath] | None = None,
    epoch_offset: int | None = None,
    dry_run: bool = False,
) -> Imported:
    """Add files, folders and globs to one run. Nothing is stored unless the whole join holds."""
    logs = [metrics] if isinstance(metrics, str | os.PathLike) else metrics or []
    rows = [row for log in logs for row in read_log(Path(log).expanduser())]
    sources = survey(find(paths))
    homes = sorted({source.name.home for source in sources})
    if run is None:
        _refuse_several_trainings(sources, homes)
    join(sources, rows, epoch_offset)
    unplaced = sources[0].epoch is None and sources[0].step is None
    if not unplaced:
        sources = distinct(sources)
    elif len(sources) > 1:
        notice("the files tell no epochs, so they are numbered in the order shown.")
    if not any(source.metrics for source in sources):
        _suggest_log(homes[0])

    name = _default_name(sources, unplaced) if run is None else run
    command = ["ckpt", "import", *map(str, homes)]
    stored = storing.earlier_import(store, name, command, sources, chosen=run is not None)
    if unplaced:
        storing.number_in_order(sources, stored)
    checkpoints = [
        {"path": str(s.path), "epoch": s.epoch, "step": s.step, "metrics": s.metrics}
        | {"status": storing.status(s, stored)}
        for s in sources
    ]
    if not dry_run:
        storing.add(store, name, command, sources, stored)
    return Imported(next((checkpoint.run for checkpoint in stored.values()), name), checkpoints)


def _refuse_several_trainings(sources: Sequence[Source], homes: Sequence[Path]) -> None:
    trials = sorted({source.name.trial for source in sources} - {""})
    if len(homes) > 1 or len(trials) > 1:
        raise CkptError(
            f"these files look like several trainings: {some(homes if homes[1:] else trials, 4)}. "
            "Import them one at a time, or add --run NAME if they are one."
        )


def _default_name(sources: Sequence[Source], unplaced: bool) -> str:
    first = sources[0]
    if unplaced and len(sources) == 1:
        return first.path.resolve().name.removesuffix(formats.ending(first.path)) or "imported"
    home = first.name.home
    return (
        (home.parent.name if home.name == "checkpoints" else home.name) or home.name or "imported"
    )


def _suggest_log(home: Path) -> None:
    logs = [*sorted(home.glob("*.csv")), *home.parent.glob("metrics.csv")]
    example = os.path.relpath(logs[0]) if logs else "LOG.csv"
    notice(f"the files tell no metrics. To rank them, import again with --metrics {example}.")
