"""Cheap looks at weights, to notice that a script has started a model over."""

from contextlib import suppress
from typing import Any

from ckptstore import models
from ckptstore.blocks import Block, Slice, Spec
from ckptstore.engine.checks import are_unrelated
from ckptstore.tensors import Tensors, hash_text

_LENGTH = 64


def glimpse(weights: Tensors) -> str:
    """Hashes a few values of every tensor. An embedding's first row may never be used."""
    return hash_text([weights.read(_sample(*item)).tobytes() for item in weights.specs.items()])


def _sample(name: str, spec: Spec) -> Block:
    starts = (0, spec.size // 2) if spec.size > 2 * _LENGTH else (0,)
    return [Slice(name, start, min(spec.size, start + _LENGTH)) for start in starts]


def glimpse_of_model(model: Any) -> str | None:
    if getattr(model, "built", True):
        with suppress(Exception):  # the first checkpoint meets the same fault, and reports it
            return glimpse(models.weights_of(model))
    return None


def fingerprint_of(model: Any) -> str | None:
    with suppress(Exception):  # as above
        return models.weights_of(model).fingerprint()
    return None


def is_initialised_anew(model: Any, before: Tensors) -> bool:
    now = models.weights_of(model)
    return now.specs == before.specs and are_unrelated(now, before, now.specs)
