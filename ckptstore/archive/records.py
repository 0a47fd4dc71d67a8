"""Commit records: one small document that makes a checkpoint exist."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ckptstore.archive.documents import seal, unseal
from ckptstore.metrics import Mode

_NOT_FINITE = {"nan", "inf", "-inf"}


@dataclass(frozen=True, kw_only=True)
class Record:
    # What the checkpoint is. Compaction and copying leave these as they are.
    run: str
    family: str
    sequence: int
    epoch: int | None
    step: int | None
    cycle: int
    time: float
    learning_rate: float | None
    metrics: Mapping[str, Any]
    directions: Mapping[str, Mode]
    tag: str | None
    validated_on: str | None
    supersedes: Sequence[Sequence[int]]
    """Ranges of sequence numbers, ends included, that every resume so far has abandoned."""

    # Where its bytes are. The writer fills these in.
    fingerprint: str = ""
    nbytes: int = 0
    generation: int = 0
    writer: int = 0
    compacted: bool = False
    parts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For weights, blueprint and validation: {packs, aliases}."""
    bases: Sequence[str] = ()
    """Every further pack that those in `parts` are differences from."""

    @property
    def name(self) -> str:
        return record_name(self.sequence, self.generation)

    @property
    def position(self) -> tuple[int, int]:
        return (self.epoch or 0, self.step or 0)

    @property
    def identity(self) -> tuple[int, float, str]:
        """The same in every generation and every copy of one checkpoint."""
        return (self.sequence, self.time, self.fingerprint)

    @property
    def packs(self) -> set[str]:
        """The packs that hold this checkpoint's own tensors."""
        return {name for part in self.parts.values() for name, _ in part["packs"]}

    def takes_the_place_of(self, earlier: Record) -> bool:
        """Whether only a resume could have committed this after `earlier`."""
        return (self.position, self.tag is not None) <= (earlier.position, False)

    def encode(self, path: str) -> bytes:
        attributes = {field.name: getattr(self, field.name) for field in fields(self)}
        attributes["metrics"] = {name: _to_json(value) for name, value in self.metrics.items()}
        return seal(path, attributes)

    @classmethod
    def decode(cls, path: str, document: bytes) -> Record:
        attributes = unseal(path, document)["attributes"]
        del attributes["ckptstore"], attributes["path"], attributes["checksum"]
        attributes["metrics"] = {k: _from_json(v) for k, v in attributes["metrics"].items()}
        return cls(**attributes)


def record_name(sequence: int, generation: int) -> str:
    return f"{sequence:08d}-g{generation}"


def current(records: Iterable[Record]) -> list[Record]:
    """The records that no resume has superseded, in training order."""
    records = list(records)
    spans = {(first, last) for record in records for first, last in record.supersedes}
    kept = (r for r in records if not any(first <= r.sequence <= last for first, last in spans))
    return sorted(kept, key=lambda record: (record.position, record.sequence))


def _to_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as text."""
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_json(item) for item in value]
    return float(value) if isinstance(value, str) and value in _NOT_FINITE else value
