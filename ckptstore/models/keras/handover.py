"""Giving TensorFlow a large array without its being copied.

It calls `copy` on every array that it converts. It keeps that copy if it is aligned, and otherwise
copies it again, into memory whose page faults take most of a restore's time. It never writes to
memory that it keeps: a variable moves to its own when it is next trained.
"""

from typing import Any

import keras
import numpy as np

from ckptstore.alignment import aligned
from ckptstore.tensors import Tensors, load_apart

_LARGE = 4 << 20  # bytes; from here on NumPy asks for huge pages


class _CopiedAligned(np.ndarray):
    def copy(self, order: Any = "C") -> Any:
        if order != "C":
            return np.array(self, order=order)
        result = aligned(self.size, self.dtype).reshape(self.shape)
        result[...] = self
        return result


class _Uncopied(np.ndarray):
    def copy(self, order: Any = "C") -> Any:
        return np.asarray(self, order=order)


def read_for_backend(weights: Tensors) -> dict[str, np.ndarray]:
    """Each tensor that a variable may keep has memory of its own, which is freed along with it."""
    kept = {n: aligned(s.size, s.dtype) for n, s in weights.specs.items() if _may_keep(s.nbytes)}
    return load_apart(weights, kept)


def for_variable(array: np.ndarray) -> np.ndarray:
    """The same values in the same memory, which nothing may write to afterwards."""
    return array.view(_Uncopied) if _may_keep(array.nbytes) else array


def for_layer(layer: keras.Layer, array: np.ndarray) -> np.ndarray:
    """The same values in the same memory. A layer that loads in its own way may write to them."""
    if not _may_keep(array.nbytes):
        return array
    is_stock = getattr(layer.load_own_variables, "__module__", "").startswith("keras.src.")
    return array.view(_Uncopied if is_stock else _CopiedAligned)


def _may_keep(nbytes: int) -> bool:
    return nbytes >= _LARGE and keras.backend.backend() == "tensorflow"
