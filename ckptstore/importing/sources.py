"""Checkpoint files as the members of one run: what each holds, and where it belongs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ckptstore import formats
from ckptstore.errors import CkptError, some
from ckptstore.formats.base import SavedModel
from ckptstore.importing.names import VALIDATION, Name, read_name
from ckptstore.importing.wrappers import unwrapped
from ckptstore.models.torch_wrappers import bare_name
from ckptstore.notices import notice

Place = tuple[int | None, int | None]
"""An epoch and a step."""
Position = tuple[int, int]


def position_of(epoch: int | None, step: int | None) -> Position:
    return (epoch or 0, step or 0)


class Readings(NamedTuple):
    """Where a file was joined, and where an import that saw other files or logs might put it."""

    joined: Place
    from_one: Place
    from_zero: Place
    as_step: Place


@dataclass
class Source:
    """One file, filled in step by step as its name and the log are joined to it."""

    path: Path
    name: Name
    framework: str
    has_architecture: bool
    tensors: frozenset[str]
    told: dict[str, float]
    """The metrics inside the file."""
    epoch: int | None = None
    """From 1."""
    step: int | None = None
    number: int | None = None
    """An epoch that may count from 0 or from 1, as one in a name may."""
    counter: int | None = None
    """The bare number in its name that was taken for an epoch or a step, if one was."""
    partly_compiled: bool = False
    """Whether the files differ in their tensors' names, perhaps by a compiled part."""
    logged: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def position(self) -> Position:
        return position_of(self.epoch, self.step)

    @property
    def readings(self) -> Readings:
        joined = (self.epoch, self.step)
        if (counter := self.counter) is not None:
            return Readings(joined, (counter, None), (counter + 1, None), (None, counter))
        if (number := self.number) is not None:
            return Readings(joined, (number, self.step), (number + 1, self.step), joined)
        return Readings(joined, joined, joined, joined)

    @cached_property
    def fingerprint(self) -> str:
        with self.open() as saved:
            return saved.weights.fingerprint()

    @contextmanager
    def open(self) -> Iterator[SavedModel]:
        with formats.read(self.path) as saved:
            yield unwrapped(saved, self.partly_compiled)


def survey(paths: Sequence[Path]) -> list[Source]:
    """Open every file, reading no weights, so that a bad one is found before anything is stored."""
    seen: dict[frozenset[str], frozenset[str]] = {}
    sources = _placed([_look_at(path, seen) for path in paths])
    kinds = {source.tensors: source for source in sources}
    bare = {names: set(map(bare_name(names), names)) for names in kinds}
    first = sources[0]
    for names, source in kinds.items():
        if len(bare[names] & bare[first.tensors]) * 2 < min(len(names), len(first.tensors)):
            raise CkptError(
                f"{str(first.path)!r} and {str(source.path)!r} hold different tensors, so they "
                "are not checkpoints of one model. Import each model with a glob and a --run of "
                "its own; if they are shards, restore their index."
            )
    for source in sources:
        source.partly_compiled = len(kinds) > 1
    return sources


def _look_at(path: Path, seen: dict[frozenset[str], frozenset[str]]) -> Source:
    with formats.read(path) as saved:
        names = frozenset(unwrapped(saved).weights)
    if not names:
        raise CkptError(f"{str(path)!r} holds no weights. Leave it out.")
    framework, described = saved.blueprint.framework, "config.json" in saved.blueprint.files
    tensors = seen.setdefault(names, names)  # one copy, however many files there are
    name, told = read_name(path), dict(saved.metrics)
    if saved.unvalidated:  # its validation scores are those of earlier weights
        name = replace(name, metrics=_of_training(name.metrics), values=())
        told = _of_training(told)
    source = Source(path, name, framework, described, tensors, told)
    source.step = saved.step
    if framework == "torch" and path.is_file():  # a hand-written loop counts from 0 or from 1
        source.number = saved.epoch
    else:
        source.epoch = saved.epoch
    return source


def _of_training[Value](metrics: dict[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in metrics.items() if not VALIDATION.search(name)}


def _placed(sources: list[Source]) -> list[Source]:
    """Take from the names what the files do not tell, and leave out files that have no place."""
    batches = {source.name.batch for source in sources}
    for source in sources:
        if source.epoch is None and source.number is None:
            source.number = source.name.epoch
        if source.step is None:
            source.step = source.name.step
        if source.step is None and len(batches - {None}) > 1:  # one value is a batch size
            source.step = source.name.batch
    _use_counters([s for s in sources if not _has_place(s) and s.name.counters], len(sources) == 1)
    placed = [source for source in sources if _has_place(source)]
    if placed and (others := [s.path.name for s in sources if not _has_place(s)]):
        notice(
            f"left out {some(others, 5)}: neither name nor contents give an epoch or step. "
            "Import such a file by itself, with a --run of its own."
        )
    return placed or sources


def _has_place(source: Source) -> bool:
    return (source.epoch, source.step, source.number) != (None, None, None)


def _use_counters(sources: list[Source], alone: bool) -> None:
    """Of the bare numbers in names such as `resnet50-07`, the one that varies counts."""
    series: dict[str, list[Source]] = {}
    for source in sources:
        series.setdefault(re.sub(r"-?\d[\d.]*", "#", source.name.text), []).append(source)
    for members in series.values():
        columns = list(zip(*(source.name.counters for source in members), strict=False))
        varying = [column for column in columns if len(set(column)) > 1]
        if len(varying) > 1:
            raise CkptError(
                f"several numbers vary in {some((s.path.name for s in members), 3)}, so the epoch "
                "is unclear. Label it, as in epoch=3, or import each series with its own glob."
            )
        if varying:
            numbers = varying[0]
        elif re.search(r"(^|[-_. ])\d+($|[-_ ]|\.(?!\d))", members[0].name.text) and (
            alone or len(series) == 1
        ):
            numbers = columns[-1]  # `model-07`, but not `resnet50`
        else:
            continue
        are_round = max(numbers) >= 500 and all(number % 50 == 0 for number in numbers)
        are_steps = are_round or members[0].framework == "transformers"
        for source, number in zip(members, numbers, strict=True):
            source.step, source.number = (number, None) if are_steps else (None, number)
            source.counter = number


def distinct(sources: Sequence[Source]) -> list[Source]:
    """One file for each position, in training order. `last.ckpt` is usually a copy of another."""
    kept: dict[object, Source] = {}
    for source in sorted(sources, key=lambda s: (s.position, not s.has_architecture)):
        by_step = source.framework == "lightning" and source.step
        other = kept.setdefault(source.step if by_step else source.position, source)
        if other is source:
            continue
        if other.fingerprint != source.fingerprint:
            raise CkptError(
                f"{str(other.path)!r} and {str(source.path)!r} are both {_where(source)}, and "
                "their weights differ. Import each series with a glob and a --run of its own."
            )
        other.metrics = source.metrics | other.metrics
    return list(kept.values())


def _where(source: Source) -> str:
    return f"epoch {source.epoch}" if source.step is None else f"step {source.step}"
