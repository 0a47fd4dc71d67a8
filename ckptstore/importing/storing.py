"""Adding joined files to a run: only what the store does not have yet."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ckptstore.checkpoint import Checkpoint
from ckptstore.importing.sources import Place, Position, Source, position_of
from ckptstore.models import Capture
from ckptstore.notices import notice, progress
from ckptstore.recording import Recording
from ckptstore.store import Store

Stored = dict[Position, Checkpoint]


def earlier_import(
    store: Store, name: str, command: Sequence[str], sources: Sequence[Source], chosen: bool
) -> Stored:
    """The checkpoints of the run that these files continue, if the store has one.

    That run has the same weights wherever both have a position. Where they have none in common,
    it was imported from the same folder, or the user has `chosen` its name.
    """
    runs = [run for run in store.runs() if name in (run.name, run.exact_name.rpartition("@")[0])]
    for run in reversed(runs):
        stored = {position_of(c.epoch, c.step): c for c in run.history if c.tag is None}
        if not stored:  # a damaged run has no history
            continue
        expected = list(run.command) == list(command) or (chosen and run is runs[-1])
        if all(source.epoch is None and source.step is None for source in sources):
            known = {c.fingerprint for c in stored.values()}
            if expected or any(source.fingerprint in known for source in sources):
                return stored
            continue
        places = _overlapping(sources, stored)
        if not places and expected:
            places = _following(sources, stored)
        if places:
            for source, place in zip(sources, places, strict=True):
                source.epoch, source.step = place
            return stored
    if runs:
        notice(f"run {name!r} holds other weights, so these make a new run of that name.")
    return {}


def _overlapping(sources: Sequence[Source], stored: Stored) -> Sequence[Place] | None:
    """The numbering by which the run has some of these files, and contradicts none."""
    for places in zip(*(source.readings for source in sources), strict=True):
        found = zip(sources, (stored.get(position_of(*place)) for place in places), strict=True)
        shared = [(source, checkpoint) for source, checkpoint in found if checkpoint]
        if shared and all(source.fingerprint == c.fingerprint for source, c in shared):
            return places
    return None


def _following(sources: Sequence[Source], stored: Stored) -> Sequence[Place] | None:
    """Places for files that are all new to the run, unless other weights hold some of them."""
    readings = [source.readings for source in sources]
    places = [reading.joined for reading in readings]
    if all(c.epoch is None for c in stored.values()):
        places = [reading.as_step for reading in readings]
    elif all(c.step is None for c in stored.values()) and all(e is None for e, _ in places):
        places = [reading.from_one for reading in readings]
    positions = [position_of(*place) for place in places]
    if stored.keys().isdisjoint(positions):
        return places
    # Without its epoch 0 at hand, a series from 0 passes for one from 1. Its next file then
    # lands on the last checkpoint of a run that has had one for every epoch.
    last = max(stored)
    is_next = min(positions) == last and stored[last].sequence >= last[0]
    if is_next and all(map(_may_count_from_zero, sources)):
        return [reading.from_zero for reading in readings]
    return None


def _may_count_from_zero(source: Source) -> bool:
    as_named = source.number is not None and source.epoch == source.number
    return as_named and source.framework != "keras" and not source.logged


def number_in_order(sources: Sequence[Source], stored: Stored) -> None:
    """Files that tell no position follow what the run has, in the order given."""
    known = {checkpoint.fingerprint: checkpoint for checkpoint in stored.values()}
    epoch = max(stored, default=(0, 0))[0]
    for source in sources:
        if known and (same := known.get(source.fingerprint)):
            source.epoch, source.step = same.epoch, same.step
        else:
            source.epoch = epoch = epoch + 1


def status(source: Source, stored: Stored) -> str:
    if (checkpoint := stored.get(source.position)) is None:
        return "new"
    had = checkpoint.metrics
    corrected = any(repr(had.get(name)) != repr(value) for name, value in source.logged.items())
    return "updated" if corrected or source.metrics.keys() - had.keys() else "present"


def add(
    store: Store, name: str, command: Sequence[str], sources: Sequence[Source], stored: Stored
) -> None:
    pending = {source.position: source for source in sources if status(source, stored) != "present"}
    if not pending:
        return
    history = list(store.history(stored[min(stored)].exact_run)) if stored else []
    # A record never changes, so new metrics take a new one. A learning rate among them may start
    # a cycle, so all that follows is written again too, each in the place of its old self.
    changed = min(pending.keys() & stored.keys(), default=None)
    kept = [c for c in history if changed is None or position_of(c.epoch, c.step) < changed]
    jobs: list[tuple[Source | Checkpoint, Checkpoint | None]] = []
    for old in history[len(kept) :]:
        at = position_of(old.epoch, old.step)
        jobs.append((pending.pop(at, old) if stored.get(at) == old else old, old))
    jobs += [(source, None) for source in pending.values()]
    start = kept[-1] if kept else next(iter(history), None)
    cycle = start.cycle if start else 0
    with (
        store.record(name, resume=start or False, command=command, ordered=False) as recording,
        progress("checkpoints", len(jobs)) as advance,
    ):
        for item, before in sorted(jobs, key=lambda job: position_of(job[0].epoch, job[0].step)):
            if before and before.cycle > cycle:
                cycle = before.cycle
                recording.new_cycle()
            _add_one(recording, item, before)
            advance(1)


def _add_one(recording: Recording, item: Source | Checkpoint, before: Checkpoint | None) -> None:
    metrics: dict[str, Any] = dict(item.metrics)
    if before:
        recording.supersede(before)
        recording.directions, recording.validation = dict(before.directions), before.validation
        recording.validated_on = before.validated_on
        if isinstance(item, Source):
            metrics |= {**before.metrics, **item.logged}
    rate = metrics.get("learning_rate", metrics.get("lr", before and before.learning_rate))
    with item.open() if isinstance(item, Source) else nullcontext(item) as saved:
        recording.add(
            Capture(saved.weights, saved.blueprint),
            epoch=item.epoch,
            step=item.step,
            metrics=metrics,
            learning_rate=rate,
            tag=before.tag if before else None,
        )
