"""What every recipe has: members, coefficients and a description of itself."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from ckptstore import formats
from ckptstore.blueprint import Blueprint
from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import CkptError, NotApplicableError
from ckptstore.runtime import Runtime
from ckptstore.tables import html_table


class Recipe(ABC):
    """Members and how to combine them. It reads nothing until it is used."""

    members: tuple[Checkpoint | Recipe, ...]
    strategy: str | None = None
    options: Mapping[str, Any] = MappingProxyType({})
    runtime = Runtime()

    def __init__(
        self, members: Iterable[Checkpoint | Recipe], coefficients: Iterable[float] | None = None
    ) -> None:
        self.members = tuple(members)
        if not self.members:
            raise NotApplicableError("the strategy chose no checkpoints. Check its options.")
        if strange := [m for m in self.members if not isinstance(m, Checkpoint | Recipe)]:
            raise CkptError(
                f"a recipe's members are checkpoints or recipes, not {type(strange[0]).__name__}."
            )
        count = len(self.members)
        self._shares = (1.0,) * count if coefficients is None else tuple(map(float, coefficients))
        if len(self._shares) != count:
            raise CkptError(f"{count} members need {count} coefficients, not {len(self._shares)}.")
        if not all(map(math.isfinite, self._shares)) or math.fsum(self._shares) <= 0:
            raise CkptError(
                f"coefficients must be finite, with a positive sum; got {list(self._shares)}."
            )

    @property
    def coefficients(self) -> tuple[float, ...]:
        """Each member's share. They sum to 1."""
        total = math.fsum(self._shares)
        return tuple(share / total for share in self._shares)

    @property
    def checkpoints(self) -> list[tuple[Checkpoint, float]]:
        """Every checkpoint under this recipe, nested ones too, with its share of the whole."""
        return [
            (checkpoint, share * inner)
            for member, share in zip(self.members, self.coefficients, strict=True)
            for checkpoint, inner in (
                member.checkpoints if isinstance(member, Recipe) else [(member, 1.0)]
            )
        ]

    @property
    def latest(self) -> Checkpoint:
        return max((checkpoint for checkpoint, _ in self.checkpoints), key=lambda c: c.order)

    @property
    def blueprint(self) -> Blueprint:
        return self.latest.blueprint

    @property
    def natural_ending(self) -> str:
        """The ending of the format that suits the result best. A folder has none."""
        return formats.natural_ending(self.blueprint)

    @abstractmethod
    def save(self, path: str | PathLike[str]) -> Path:
        """Write the result atomically, in the format that the path's ending names."""

    def check(self) -> None:
        """Raise now whatever can be refused without reading the weights through."""
        for member in self.members:
            if isinstance(member, Recipe):
                member.check()

    def using(
        self,
        runtime: Runtime,
        strategy: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Self:
        """The same recipe, knowing how to run and, if they are given, what made it."""
        bound = copy.copy(self)
        bound.runtime = runtime
        bound.members = tuple(
            m.using(runtime) if isinstance(m, Recipe) else m for m in self.members
        )
        if strategy is not None:
            bound.strategy, bound.options = strategy, dict(options or {})
        return bound

    def describe(self) -> dict[str, Any]:
        """The recipe as JSON values. Exported files carry it."""
        return {
            "strategy": self.strategy,
            "options": {
                name: value if isinstance(value, str | int | float | None) else str(value)
                for name, value in self.options.items()
            },
            "recipe": type(self).__name__.lower(),
            "members": [
                {"run": c.run, "run_id": c.run_id, "epoch": c.epoch, "step": c.step}
                | {"coefficient": share}
                for c, share in self.checkpoints
            ],
        }

    def __repr__(self) -> str:
        members = ", ".join(f"{share:.3g} {c}" for c, share in self.checkpoints)
        return f"<{type(self).__name__} of {members}>"

    def _repr_html_(self) -> str:
        return html_table(
            [{"checkpoint": str(c), "coefficient": s, **c.metrics} for c, s in self.checkpoints]
        )
