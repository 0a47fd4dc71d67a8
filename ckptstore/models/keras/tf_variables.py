"""Reading many TensorFlow variables without copying them."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

_LARGE = 1 << 15  # elements; below this, a copy costs less than the operation that avoids it


def read_together(values: list[Any]) -> list[Any]:
    """The same list, with an array or tensor that shares its buffer in place of each variable."""
    by_device: dict[str, dict[int, Any]] = {}
    read: dict[int, Any] = {}
    for at, value in enumerate(values):
        if type(value).__name__ == "ResourceVariable":
            by_device.setdefault(value.device, {})[at] = value
        elif hasattr(value, "read_value"):  # a distributed one, say, which reads in its own way
            read[at] = value.value()
    for variables in by_device.values():
        read.update(zip(variables, _read(list(variables.values())), strict=True))
    return [read.get(at, value) for at, value in enumerate(values)]


def _read(variables: list[Any]) -> list[np.ndarray]:
    for variable in variables:
        # One that has had sparse updates, as an embedding has, is copied unless told otherwise.
        if math.prod(variable.shape.as_list()) >= _LARGE:
            tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    # An operation for each variable costs three times as much. This one has no public name.
    handles = [variable.handle for variable in variables]
    attributes = "N", len(handles), "dtypes", [v.dtype.as_datatype_enum for v in variables]
    tensors = execute.execute(
        b"_ReadVariablesOp", len(handles), handles, attributes, context.context()
    )
    return [tensor._numpy() for tensor in tensors]  # `np.asarray` takes twice as long
