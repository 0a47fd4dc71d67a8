"""Giving each file its epoch and its metrics, whichever way the names and the log count."""

import math
from collections.abc import Mapping, Sequence

from ckptstore.errors import CkptError, some
from ckptstore.importing.logs import Row
from ckptstore.importing.names import VALIDATION, agrees
from ckptstore.importing.sources import Source
from ckptstore.notices import notice

_OFFSETS = (1, 0, -1)

Grouped = Mapping[int | None, Sequence[Row]]


def join(sources: Sequence[Source], rows: Sequence[Row], epoch_offset: int | None) -> None:
    """`epoch_offset` is a name's epoch less the log's, where the user has settled that."""
    epochs: dict[int | None, list[Row]] = {}
    for row in rows:
        epochs.setdefault(row.epoch, []).append(row)
    if epoch_offset is not None and not rows:
        raise CkptError("--epoch-offset relates file names to a log. Add --metrics, or drop it.")
    named = [source for source in sources if source.number is not None]
    numbers = {source.number for source in named}
    if named and epochs.keys() - {None}:
        offset = _offset(named, epochs) if epoch_offset is None else epoch_offset
        from_zero = offset < 0 or (offset == 0 and (0 in epochs or 0 in numbers))
    else:
        # Keras counts from 1, so its epoch 0 is the weights before training.
        offset, from_zero = 0, 0 in numbers and named[0].framework != "keras"
    steps: dict[int | None, list[Row]] = {}
    for row in rows:
        steps.setdefault(row.step, []).append(row)

    claimed: dict[int, Source] = {}
    for source in sources:
        if source.number is not None:
            source.epoch, epoch = source.number + from_zero, source.number - offset
        elif source.epoch is not None:  # as the file told it, from 1
            epoch = source.epoch - (0 in epochs or source.framework == "lightning")
        else:
            epoch = None
        matched = _at_step(source, steps, epoch)
        if not matched and epoch is not None and _ends(source, epochs.get(epoch, ())):
            matched = epochs[epoch]
            other = claimed.setdefault(epoch, source)
            if other.step != source.step:
                raise CkptError(
                    f"{other.path.name!r} and {source.path.name!r} are from one epoch, and the log "
                    "does not tell their steps apart. Import one file an epoch, or drop --metrics."
                )
        source.logged = _merged(source, matched)
        if epoch_offset is None:
            _refuse_contradiction(source)
    if rows and not any(source.logged for source in sources):
        raise CkptError(
            "no row of the log has the epoch or step of any checkpoint. "
            "Check that it is this run's log, and that the file names hold epochs."
        )
    if rows and (alone := [source.path.name for source in sources if not source.logged]):
        notice(f"the log has no row for {some(alone, 5)}.")
    _settle_metrics(sources, {name for row in rows for name in row.metrics})


def _offset(sources: Sequence[Source], epochs: Grouped) -> int:
    """How much higher the epochs in the names are than the log's."""
    numbers = {source.number for source in sources if source.number is not None}
    logged = {epoch for epoch in epochs if epoch is not None}
    confirmed = [offset for offset in _OFFSETS if _confirms(sources, epochs, offset)]
    if sources[0].framework == "keras":
        # Keras names files from 1 and logs from 0, but a callback or log of one's own may not.
        usual = [1, 0] if 0 in numbers or min(logged) == 1 else [1]
    elif 0 in numbers:
        usual = [-1] if min(logged) == 1 else [0]
    else:
        usual = [1, 0] if 0 in logged else [0]
    offsets = [offset for offset in usual if offset in confirmed] or confirmed or usual
    for fits in (set.__eq__, set.issubset):
        if fitting := [o for o in offsets if fits({n - o for n in numbers}, logged)]:
            offsets = fitting
            break
    else:  # weights saved before training have no row
        offsets = [o for o in offsets if {n - o for n in numbers if n} <= logged] or offsets
    if len(offsets) > 1:
        source = sources[-1]
        assert source.number is not None
        choices = (f"--epoch-offset {o} if it is epoch {source.number - o}" for o in offsets)
        raise CkptError(
            f"it is unclear which of the log's epochs is {source.path.name!r}: names and logs may "
            f"each count from 0 or 1. Add {', or '.join(choices)}."
        )
    return offsets[0]


def _confirms(sources: Sequence[Source], epochs: Grouped, offset: int) -> bool:
    """Whether files or names hold values, and every one is in the row that this offset gives."""
    verdicts = []
    for source in sources:
        assert source.number is not None
        if not (rows := epochs.get(source.number - offset)):
            continue
        values = [(name, value) for row in rows for name, value in row.metrics.items()]
        unlabelled = [(None, written) for written in source.name.values]
        told = [(metric, f"{value:.4f}") for metric, value in source.told.items()]
        for metric, written in [*source.name.metrics.items(), *told, *unlabelled]:
            if candidates := [v for n, v in values if metric in (n, None) and math.isfinite(v)]:
                verdicts.append(any(agrees(written, value) for value in candidates))
    return bool(verdicts) and all(verdicts)


def _at_step(source: Source, steps: Grouped, epoch: int | None) -> Sequence[Row]:
    if source.step is None:
        return ()
    # Lightning logs a step under its index; a file counts the steps that are done.
    for lag in {"lightning": [1], "transformers": [0]}.get(source.framework, [0, 1]):
        rows = steps.get(source.step - lag, ())
        if epoch is not None and source.framework != "transformers":
            rows = [row for row in rows if row.epoch in (epoch, None)]
        if rows:
            return rows
    return ()


def _ends(source: Source, rows: Sequence[Row]) -> bool:
    """Whether, for all that the log shows, the file was saved at the end of this epoch."""
    last = max((row.step or 0 for row in rows), default=None)
    return last is not None and (source.step is None or source.step >= last)


def _merged(source: Source, rows: Sequence[Row]) -> dict[str, float]:
    """Lightning spreads one moment over several rows, and logs some metrics at every few steps."""
    last = max((row.step or 0 for row in rows), default=0)
    found: dict[str, list[Row]] = {}
    for row in rows:
        for name in row.metrics:
            found.setdefault(name, []).append(row)
    metrics = {}
    for name, holders in found.items():
        if len(holders) > 1 and not VALIDATION.search(name):
            holders = [row for row in holders if (row.step or 0) == last]
        if len(holders) > 1 and (written := source.name.metrics.get(name)):
            holders = [row for row in holders if agrees(written, row.metrics[name])] or holders
        by_value = {repr(row.metrics[name]): row for row in holders}
        # While gradients accumulate, Lightning logs several batches under one step.
        of_a_batch = source.framework == "lightning" and not VALIDATION.search(name)
        if len(by_value) > 1 and not (of_a_batch and holders[0].step is not None):
            first, second, *_ = by_value.values()
            raise CkptError(
                f"{source.path.name!r} fits both {first.where} and {second.where}, "
                f"which differ in {name}. Remove the rows that belong to another training or step."
            )
        if holders:
            metrics[name] = holders[-1].metrics[name]
    return metrics


def _refuse_contradiction(source: Source) -> None:
    for name, written in source.name.metrics.items():
        logged = source.logged.get(name)
        checked = logged is not None and VALIDATION.search(name) and float(written) != 0
        if checked and not agrees(written, source.logged[name]):
            raise CkptError(
                f"{source.path.name!r} has {name} {written} in its name, but {logged:g} in the "
                "log. Check that it is this run's log, or add --epoch-offset to join them anyway."
            )


def _settle_metrics(sources: Sequence[Source], columns: set[str]) -> None:
    """The log is believed before the file, and the file before its name, which is rounded."""
    unlogged = set()
    for source in sources:
        named = {name: float(written) for name, written in source.name.metrics.items()}
        if len(source.name.values) == 1 and not (named or columns or source.told):
            named["value"] = float(source.name.values[0])
        if source.framework == "lightning" or "=" in source.name.text:
            # Lightning writes 0 for a metric that has no value, which would win any minimum.
            zeros = {name for name, value in named.items() if value == 0}
            unlogged |= zeros.difference(source.told, source.logged)
            named = {name: value for name, value in named.items() if name not in zeros}
        if source.logged:  # between validations, a name repeats the last one's value
            named = {name: value for name, value in named.items() if name not in columns}
        source.metrics = named | source.told | source.logged
    if unlogged:
        notice(
            f"ignored {some(sorted(unlogged))} where a name gives 0: that is what Lightning "
            "writes for a metric that was not logged."
        )
