"""Refusing, by name, weights that it would be wrong to combine."""

import re
from collections.abc import Container, Sequence

import numpy as np

from ckptstore.blocks import Slice
from ckptstore.blueprint import Blueprint
from ckptstore.dtypes import is_inexact
from ckptstore.engine.combined import Member, signatures
from ckptstore.errors import NotApplicableError, some
from ckptstore.tensors import Tensors

_SCALE = re.compile(r"scale|absmax|SCB|quant_state", re.IGNORECASE)
_FACTOR = re.compile(
    r"(?:lora_(?:embedding_)?[AB]|hada_w[12]_[ab]|lokr_w[12](?:_[ab])?|vera_lambda_[bd])(?=\.|$)"
)
_SAMPLED_TENSORS = 12
_SAMPLE_LENGTH = 8192
_RELATED = 0.25


def varying_tensors(members: Sequence[Member], blueprint: Blueprint) -> set[str]:
    """The inexact tensors that are not the same in every member. No weights are read."""
    first = members[0]
    specs = first.weights.specs
    differing: set[str] = set()
    expected = signatures(first.weights) if len(members) > 1 else {}
    for member in members[1:]:
        _check_structure(first, member)
        if len(differing) < len(specs):
            differing.update(n for n, s in signatures(member.weights).items() if s != expected[n])
    if differing:
        _check_quantized(first.weights, differing, blueprint)
        _check_lora(differing)
    return {name for name in differing if is_inexact(specs[name].dtype)}


def check_common_origin(first: Member, other: Member, varying: set[str]) -> None:
    """Refuse two runs whose weights are unrelated: their mean is far worse than either."""
    if are_unrelated(first.weights, other.weights, varying):
        raise NotApplicableError(
            f"{first.label} and {other.label} show no common origin, so averaging their weights "
            "would ruin both. Use --strategy rie, which combines their predictions."
        )


def are_unrelated(first: Tensors, other: Tensors, varying: Container[str]) -> bool:
    """Fine-tunes of one model stay strongly correlated, and separate initialisations do not.

    Samples too small to tell the difference, and a minority of fresh layers such as a new head,
    count for nothing.
    """
    specs = first.specs
    matrices = [n for n, spec in specs.items() if len(spec.shape) > 1 and is_inexact(spec.dtype)]
    related = sum(specs[name].size for name in matrices if name not in varying)
    unrelated = 0
    candidates = [name for name in matrices if name in varying and specs[name].size >= 32]
    for name in sorted(candidates, key=lambda name: -specs[name].size)[:_SAMPLED_TENSORS]:
        size = specs[name].size
        start = max(0, (size - _SAMPLE_LENGTH) // 2)
        sample = [Slice(name, start, min(size, start + _SAMPLE_LENGTH))]
        a, b = (x.read(sample).real.astype(np.float64) for x in (first, other))
        with np.errstate(all="ignore"):
            correlation = np.corrcoef(a, b)[0, 1]
        if correlation < _RELATED + 2 / np.sqrt(a.size):
            unrelated += size
        elif np.isfinite(correlation):
            related += size
    return unrelated > related


def _check_structure(first: Member, other: Member) -> None:
    ours, theirs = first.weights.specs, other.weights.specs
    if ours is theirs or ours == theirs:
        return
    for has, lacks in ((first, other), (other, first)):
        if missing := [name for name in has.weights.specs if name not in lacks.weights.specs]:
            raise NotApplicableError(
                f"{lacks.label} lacks {some(map(repr, missing), 3)}, which {has.label} has. "
                "Only checkpoints of one architecture can be averaged."
            )
    name = next(name for name in ours if ours[name] != theirs[name])
    raise NotApplicableError(
        f"tensor {name!r} is {ours[name]} in {first.label} but {theirs[name]} in {other.label}. "
        "Only checkpoints with the same shapes and types can be averaged."
    )


def _check_quantized(weights: Tensors, differing: set[str], blueprint: Blueprint) -> None:
    """Beside those that the framework marked, a one-byte matrix with a scale is quantized."""
    quantized = differing & set(blueprint.facts.get("quantized", ()))
    for name in differing:
        shape, dtype = weights.specs[name]
        packed = name.endswith("qweight") or (dtype.itemsize == 1 and dtype.kind != "b")
        if packed and len(shape) > 1:
            layer = re.sub(r"[^./]*$", "", name)
            if any(n.startswith(layer) and _SCALE.search(n[len(layer) :]) for n in weights.specs):
                quantized.add(name)
    if quantized:
        raise NotApplicableError(
            f"tensor {min(quantized)!r} is quantized and differs between the checkpoints. "
            "Average the unquantized checkpoints, then quantize the result."
        )


def _check_lora(differing: set[str]) -> None:
    """LoHa, LoKr and VeRA multiply their factors too."""
    products: dict[str, str] = {}
    for name in sorted(filter(_FACTOR.search, differing)):
        if (partner := products.setdefault(_FACTOR.sub("", name), name)) != name:
            raise NotApplicableError(
                f"{partner!r} and {name!r} are LoRA factors, and the product of their means is not "
                "the mean of their products. Merge the adapters into the weights first, or vote "
                "with --strategy ce."
            )
