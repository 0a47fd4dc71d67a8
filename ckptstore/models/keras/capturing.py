"""A live model's weights, as views of its memory, and its blueprint."""

import json
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import keras
import numpy as np
from keras.src.saving.saving_lib import _serialize_model_as_json

from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError
from ckptstore.models import Capture
from ckptstore.models.keras.layout import Layout, own_variables, shadowed
from ckptstore.models.keras.losses import loss_facts
from ckptstore.models.keras_files import LARGEST_CONSTANT, without_secrets
from ckptstore.tensors import Arrays, Tensors

_BACKEND = keras.backend.backend()


def capture(model: keras.Layer) -> Capture:
    """The weights are good until the model next trains, so copy them before it does."""
    layout = Layout.of(model)
    variables = layout.variables()
    if not variables and not model.built:
        raise CkptError(
            f"model {model.name!r} has no weights yet. Build it, or call it on a batch, first."
        )
    if layout.blueprint is None:
        layout.blueprint = _blueprint(model, layout, variables)
    return Capture(_as_tensors(variables), layout.blueprint)


def weights_of(model: keras.Layer) -> Tensors:
    return _as_tensors(Layout.of(model).variables())


def _as_tensors(variables: dict[str, Any]) -> Tensors:
    return Arrays(dict(zip(variables, _views(variables.values()), strict=True)), {})


def view(value: Any) -> np.ndarray:
    """A variable or tensor as an array: its own memory if that is on the CPU, else a copy."""
    return _views([value])[0]


def _views(values: Iterable[Any]) -> list[np.ndarray]:
    tensors = [value.value if isinstance(value, keras.Variable) else value for value in values]
    if _BACKEND == "tensorflow":
        from ckptstore.models.keras.tf_variables import read_together

        return list(map(np.asarray, read_together(tensors)))
    return list(map(_as_array, tensors))


def _as_array(tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    if _BACKEND == "torch":
        with suppress(AttributeError, RuntimeError, TypeError):  # a device, or bfloat16
            return tensor.detach().numpy()
        return keras.ops.convert_to_numpy(tensor)
    if not getattr(tensor, "is_fully_addressable", True) and not tensor.is_fully_replicated:
        raise CkptError(
            "this model is sharded over several hosts, so no one process can read its weights. "
            "Save it with Keras's own checkpoints, then run `ckpt import`."
        )
    return np.asarray(tensor)


def _blueprint(model: keras.Layer, layout: Layout, variables: dict[str, Any]) -> Blueprint:
    layers = layout.layers
    facts = loss_facts(model, list(layers.values())) | {
        "version": keras.version(),
        "quantized": [
            f"{path}vars/{key}"
            for path, layer in layers.items()
            for key, value in own_variables(layer).items()
            if _is_quantized(layer, value)
        ],
        "labels": {n: v.path for n, v in variables.items() if isinstance(v, keras.Variable)},
    }
    with ExitStack() as stack:
        for constant in _large_constants(layers.values()):
            stack.enter_context(shadowed(constant, get_config=lambda: {"value": 0.0}))
        return Blueprint("keras", _architecture(model) | layout.assets(), facts)


def _large_constants(layers: Iterable[Any]) -> Iterator[keras.initializers.Constant]:
    for layer in layers:
        if type(layer).__module__.startswith("keras."):  # a custom one may use it for more
            for part in vars(layer).values():
                is_constant = isinstance(part, keras.initializers.Constant)
                if is_constant and math.prod(np.shape(part.value)) > LARGEST_CONSTANT:
                    yield part


def _is_quantized(layer: Any, value: Any) -> bool:
    if getattr(layer, "quantization_mode", None) in (None, "float8"):
        return getattr(value, "overwrite_with_gradient", False)  # float8's scales
    return value is not getattr(layer, "bias", None)


def _architecture(model: keras.Layer) -> dict[str, bytes]:
    # A loss that cannot be serialized, such as a partial function, must not cost the architecture.
    for attempt in (nullcontext(), shadowed(model, get_compile_config=dict)):
        # The user's `get_config` may fail in any way, and the weights are still worth keeping.
        with suppress(Exception), attempt, warnings.catch_warnings(action="ignore"):
            config, metadata = _serialize_model_as_json(model)
            return {"config.json": without_secrets(config), "metadata.json": metadata.encode()}
    return {"metadata.json": json.dumps({"keras_version": keras.version()}).encode()}
