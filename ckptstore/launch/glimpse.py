"""Cheap looks at weights, to notice that a script has started a model over."""

from contextlib import suppress
from typing import Any

from ckptstore import models
from ckptstore.blocks import Slice
from ckptstore.engine.checks import are_unrelated
from ckptstore.tensors import Tensors, hash_text

_LENGTH = 64


def glimpse(weights: Tensors) -> str:
    """Hashes the first few values of every tensor."""
    starts = (Slice(name, 0, min(spec.size, _LENGTH)) for name, spec in weights.specs.items())
    return hash_text([weights.read([start]).tobytes() for start in starts])


def glimpse_of_model(model: Any) -> str | None:
    if getattr(model, "built", True):
        with suppress(Exception):  # the first checkpoint meets the same fault, and reports it
            return glimpse(models.weights_of(model))
    return None


def is_initialised_anew(model: Any, before: Tensors) -> bool:
    now = models.weights_of(model)
    return now.specs == before.specs and are_unrelated(now, before, now.specs)
