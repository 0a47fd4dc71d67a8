"""What every file format reads and writes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptstore.blueprint import Blueprint
from ckptstore.tensors import Tensors

RECIPE_KEY = "ckptstore_recipe"
"""Where a file's own metadata holds the recipe."""


@dataclass(frozen=True)
class SavedModel:
    """One model in a file, or on its way into one."""

    weights: Tensors
    blueprint: Blueprint = field(default_factory=Blueprint)
    recipe: Mapping[str, Any] | None = None
    """How the weights were made, as JSON values."""
    epoch: int | None = None
    """From 1, if the file itself tells."""
    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    unvalidated: bool = False
    """Whether it was saved before these weights could be validated."""
