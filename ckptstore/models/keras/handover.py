"""Giving TensorFlow a large array for the price of one copy.

It calls `copy` on every array that it converts. It keeps that copy if it is aligned, and otherwise
copies it again, into memory whose page faults take most of a restore's time.
"""

from typing import Any

import keras
import numpy as np

from ckptstore.alignment import aligned

_LARGE = 4 << 20  # bytes; from here on NumPy asks for huge pages


class _CopiedAligned(np.ndarray):
    def copy(self, order: Any = "C") -> Any:
        if order != "C":
            return np.array(self, order=order)
        result = aligned(self.size, self.dtype).reshape(self.shape)
        result[...] = self
        return result


def for_backend(array: np.ndarray) -> np.ndarray:
    """The same values in the same memory."""
    gains = array.nbytes >= _LARGE and keras.backend.backend() == "tensorflow"
    return array.view(_CopiedAligned) if gains else array
