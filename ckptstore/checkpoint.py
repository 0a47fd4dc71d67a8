"""Weights and metrics at one moment of a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ckptstore.blueprint import Blueprint
from ckptstore.metrics import Mode
from ckptstore.tensors import Tensors


class Contents(Protocol):
    """Where a checkpoint's bytes are. Nothing is read until it is asked for."""

    @property
    def remote(self) -> bool:
        """Whether reads wait on a network."""

    def part(self, name: str) -> Tensors | None:
        """The `weights`, the `blueprint` or the `validation` data, if it was stored."""

    def identity(self, name: str) -> str:
        """Equal for checkpoints that share this part. It reads nothing."""

    def cached(self, key: str) -> Tensors | None:
        """What `cache` kept under this key, unless it is gone or damaged."""

    def cache(self, key: str, tensors: Tensors) -> None:
        """Keep derived arrays until the checkpoint is pruned. A read-only store keeps none."""


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint. Two are equal if they are the same commit of the same run."""

    run: str = field(compare=False)
    exact_run: str = field(compare=False)
    """A name for the run that never comes to mean another."""
    run_id: str
    sequence: int
    epoch: int | None = field(compare=False)
    """From 1. For a checkpoint within an epoch, the epoch that was under way."""
    step: int | None = field(compare=False)
    cycle: int = field(compare=False)
    time: float = field(compare=False)
    learning_rate: float | None = field(compare=False)
    metrics: Mapping[str, Any] = field(compare=False)
    directions: Mapping[str, Mode] = field(compare=False)
    """Which way each metric improves, where the framework knew."""
    tag: str | None = field(compare=False)
    """Marks extra weights at a position that has a checkpoint already, such as a final EMA."""
    ends_epoch: bool = field(compare=False)
    """Whether it is the last checkpoint of its epoch, and so the one that RUN:EPOCH means."""
    validated_on: str | None = field(compare=False)
    """A hash of the validation data, where it could be taken."""
    fingerprint: str = field(compare=False)
    """A hash of the weights."""
    nbytes: int = field(compare=False)
    contents: Contents = field(compare=False)

    @property
    def weights(self) -> Tensors:
        """A lazy mapping of NumPy arrays."""
        weights = self.contents.part("weights")
        assert weights is not None
        return weights

    @property
    def blueprint(self) -> Blueprint:
        """The architecture and vocabularies."""
        stored = self.contents.part("blueprint")
        return Blueprint() if stored is None else Blueprint.from_tensors(stored)

    @property
    def validation(self) -> Tensors | None:
        """The validation arrays, if the run was recorded with them."""
        return self.contents.part("validation")

    @property
    def order(self) -> tuple[str, int, int, int]:
        """Sorts checkpoints into training order, older runs first."""
        return (self.run_id, self.epoch or 0, self.step or 0, self.sequence)

    @property
    def diverged(self) -> bool:
        """Whether a loss that was recorded with it is NaN or infinite."""
        losses = [v for name, v in self.metrics.items() if "loss" in name and isinstance(v, float)]
        return not all(map(math.isfinite, losses))

    def row(self) -> dict[str, Any]:
        """The checkpoint as plain values."""
        names = ("run", "epoch", "step", "cycle", "tag", "time", "learning_rate")
        return {name: getattr(self, name) for name in names} | {"metrics": dict(self.metrics)}

    def __str__(self) -> str:
        if self.tag:
            return f"{self.run}:{self.tag}"
        if self.step is not None and not self.ends_epoch:
            return f"{self.run}:step={self.step}"
        return f"{self.run}:{self.epoch}"

    def __repr__(self) -> str:
        return f"<Checkpoint {self} {dict(self.metrics)}>"
