"""Adding joined files to a run: only what the store does not have yet."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ckptstore.checkpoint import Checkpoint
from ckptstore.importing.sources import Source
from ckptstore.models import Capture
from ckptstore.notices import notice, progress
from ckptstore.recording import Recording
from ckptstore.store import Store

Position = tuple[int, int]


def earlier_import(
    store: Store, name: str, command: Sequence[str], sources: Sequence[Source], chosen: bool
) -> dict[Position, Checkpoint]:
    """The checkpoints of the run that these files continue, if the store has one.

    That run has the same weights wherever both have a position. Where they have none in common,
    it was imported from the same folder, or the user has `chosen` its name.
    """
    runs = [run for run in store.runs() if name in (run.name, run.exact_name.rpartition("@")[0])]
    for run in (run for run in reversed(runs) if run.history):  # a damaged run has none
        stored = {_position(c): c for c in run.history if c.tag is None}
        expected = list(run.command) == list(command) or (chosen and run is runs[-1])
        if all(source.epoch is None and source.step is None for source in sources):
            known = {c.fingerprint for c in stored.values()}
            if expected or any(source.fingerprint in known for source in sources):
                return stored
            continue
        # Without its epoch 0 at hand, a series from 0 passes for one from 1. The run knows better.
        for shift in (0, 1) if all(map(_may_count_from_zero, sources)) else (0,):
            placed = [(s, stored.get((s.position[0] + shift, s.position[1]))) for s in sources]
            shared = [(source, checkpoint) for source, checkpoint in placed if checkpoint]
            if (shared or expected) and all(s.fingerprint == c.fingerprint for s, c in shared):
                for source in sources if shift else ():
                    source.epoch = source.position[0] + shift
                return stored
    if runs:
        notice(f"run {name!r} holds other weights, so these make a new run of that name.")
    return {}


def _may_count_from_zero(source: Source) -> bool:
    as_named = source.number is not None and source.epoch == source.number
    return as_named and source.framework != "keras" and not source.logged


def number_in_order(sources: Sequence[Source], stored: dict[Position, Checkpoint]) -> None:
    """Files that tell no position follow what the run has, in the order given."""
    known = {checkpoint.fingerprint: checkpoint for checkpoint in stored.values()}
    epoch = max(stored, default=(0, 0))[0]
    for source in sources:
        if known and (same := known.get(source.fingerprint)):
            source.epoch, source.step = same.epoch, same.step
        else:
            source.epoch = epoch = epoch + 1


def status(source: Source, stored: dict[Position, Checkpoint]) -> str:
    if (checkpoint := stored.get(source.position)) is None:
        return "new"
    had = checkpoint.metrics
    corrected = any(repr(had.get(name)) != repr(value) for name, value in source.logged.items())
    return "updated" if corrected or source.metrics.keys() - had.keys() else "present"


def add(
    store: Store,
    name: str,
    command: Sequence[str],
    sources: Sequence[Source],
    stored: dict[Position, Checkpoint],
) -> None:
    pending: dict[Position, Source | Checkpoint] = {
        source.position: source for source in sources if status(source, stored) != "present"
    }
    if not pending:
        return
    # A record never changes. New metrics for an old checkpoint supersede the run from there on.
    changed = min(pending.keys() & stored.keys(), default=None)
    kept = [c for at, c in stored.items() if changed is None or at < changed]
    pending = dict(list(stored.items())[len(kept) :]) | pending
    resume = kept[-1] if kept else False
    with (
        store.record(name, resume=resume, command=command, ordered=False) as recording,
        progress("checkpoints", len(pending)) as advance,
    ):
        for position, item in sorted(pending.items()):
            _add_one(recording, item, stored.get(position))
            advance(1)


def _add_one(recording: Recording, item: Source | Checkpoint, before: Checkpoint | None) -> None:
    metrics: dict[str, Any] = dict(item.metrics)
    if before and isinstance(item, Source):
        metrics |= {**before.metrics, **item.logged}
    with item.open() if isinstance(item, Source) else nullcontext(item) as saved:
        recording.add(
            Capture(saved.weights, saved.blueprint),
            epoch=item.epoch,
            step=item.step,
            metrics=metrics,
            learning_rate=metrics.get("learning_rate", metrics.get("lr")),
        )


def _position(checkpoint: Checkpoint) -> Position:
    return (checkpoint.epoch or 0, checkpoint.step or 0)
