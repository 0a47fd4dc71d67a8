"""The singular vectors that torch's `spectral_norm` keeps beside a weight.

A layer divides its weight by `u·Wv`. The mean of unit vectors is shorter than they are, and points
elsewhere, so a combined weight needs vectors of its own.
"""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ckptstore.blocks import Block, Spec, split
from ckptstore.checkpoint import Checkpoint
from ckptstore.engine.arithmetic import wide_dtype
from ckptstore.tensors import Overlay, Tensors

# The name of `u`, and from it the weight's: as a parametrization, and as the older hook.
_FORMS = ((re.compile(r"\.0\._u$"), ".original"), (re.compile(r"_u$"), "_orig"))
_KRYLOV_STEPS = 24


class _Layer(NamedTuple):
    weight: str
    u: str
    v: str


def with_own_vectors(combined: Tensors, checkpoints: Sequence[Checkpoint]) -> Tensors:
    """`combined`, with new vectors for each normalised layer in which the checkpoints differ."""
    if not (layers := list(_layers(combined.specs))):
        return combined
    members = [checkpoint.weights for checkpoint in checkpoints]
    layers = [x for x in layers if any(m.digests(x) != members[0].digests(x) for m in members)]
    return Overlay(combined, _Vectors(combined, members[-1], layers))


def _layers(specs: Mapping[str, Spec]) -> Iterator[_Layer]:
    for u in (name for name in specs if name.endswith("_u")):
        for pattern, ending in _FORMS:
            layer = _Layer(pattern.sub(ending, u), u, f"{u[:-1]}v")
            if all(name in specs for name in layer):
                weight, left, right = (specs[name] for name in layer)
                if left.size in weight.shape and 0 < weight.size == left.size * right.size:
                    yield layer


class _Vectors(Tensors):
    """Found when they are first read, with one layer's weight in memory at a time."""

    def __init__(self, combined: Tensors, member: Tensors, layers: Sequence[_Layer]) -> None:
        self._combined, self._member = combined, member
        self._layers = {name: layer for layer in layers for name in (layer.u, layer.v)}
        self.specs = {name: combined.specs[name] for name in self._layers}
        self._found: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()

    def read_into(self, block: Block, out: np.ndarray) -> None:
        for (name, start, stop), target in split(block, out):
            with self._lock:
                if name not in self._found:
                    self._find(self._layers[name])
            target[:] = self._found[name][start:stop]

    def _find(self, layer: _Layer) -> None:
        u, v = (_computable(self._member[name]).ravel() for name in (layer.u, layer.v))
        shape = self._combined.specs[layer.weight].shape
        axis, *others = (axis for axis, size in enumerate(shape) if size == u.size)
        if others:  # which one is not stored, but only along it do a member's vectors fit
            weight = self._member[layer.weight]
            axis = max([axis, *others], key=lambda at: np.vdot(u, _matrix(weight, at) @ v).real)
            del weight
        matrix = _matrix(self._combined[layer.weight], axis)
        self._found[layer.u], self._found[layer.v] = _leading_pair(matrix, v)


def _computable(values: np.ndarray) -> np.ndarray:
    return values if values.itemsize >= 4 else values.astype(np.float32)


def _matrix(weight: np.ndarray, axis: int) -> np.ndarray:
    return _computable(np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1))


def _leading_pair(matrix: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best of the vectors that power iteration spans. Normalised training crowds the leading
    singular values together, so its last vector alone would take hundreds of steps.
    """
    basis = [start.astype(wide_dtype(matrix.dtype))]
    images = []
    for _ in range(min(_KRYLOV_STEPS, start.size)):
        basis[-1] = np.linalg.qr(np.transpose(basis)).Q[:, -1]
        images.append(matrix @ basis[-1].astype(matrix.dtype))
        basis.append((images[-1].conj() @ matrix).conj())
    left, _, right = np.linalg.svd(np.transpose(images), full_matrices=False)
    return left[:, 0], right[0].conj() @ basis[:-1]
