"""Exact BatchNorm statistics: each batch's moments, pooled in float64."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any

import keras
import numpy as np

from ckptstore.models.keras.capturing import view
from ckptstore.models.keras.layout import shadowed
from ckptstore.notices import notice


class _Pool:
    """Stands in for one layer's `_moments`, adding up what that returns."""

    def __init__(self, layer: keras.layers.BatchNormalization) -> None:
        self._moments, self._channels = layer._moments, layer.moving_mean.shape[0]
        self.count = 0.0
        self._sums = np.zeros((2, self._channels))

    def __call__(self, inputs: Any, mask: Any) -> Any:
        moments = self._moments(inputs, mask)
        mean, variance = (view(moment).astype(np.float64).ravel() for moment in moments)
        count = np.prod(tuple(inputs.shape)) / self._channels if mask is None else view(mask).sum()
        self.count += float(count)
        self._sums += count * np.stack([mean, variance + mean**2])
        return moments

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        mean, square = self._sums / self.count
        return mean, np.maximum(square - mean**2, 0)


def recalibrate(
    model: keras.Model,
    variables: Mapping[str, Any],
    first: Any,
    rest: Iterable[Any],
    call: Callable[[Any, bool], object],
) -> dict[str, np.ndarray]:
    """Means and variances over these batches, by tensor name. The model's own do not change.

    `variables` gives those names, and `call(batch, training)` runs the model eagerly.
    """
    layers = [x for x in model._flatten_layers() if isinstance(x, keras.layers.BatchNormalization)]
    if any(map(_wraps_a_norm, model._flatten_layers())):
        notice("BatchNorm inside a wrapped torch module is not recalibrated.")
    if not layers:
        return {}

    def measure(layers: list[Any], batches: Iterable[Any], training: bool) -> dict[Any, _Pool]:
        pools = {layer: _Pool(layer) for layer in layers}
        with ExitStack() as stack:
            for layer, pool in pools.items():
                call_layer = layer.call if training else _in_training(layer.call)
                stack.enter_context(shadowed(layer, _moments=pool, call=call_layer))
            for batch in batches:
                with keras.StatelessScope():  # drops every update
                    call(batch, training)
        return {layer: pool for layer, pool in pools.items() if pool.count}

    # One batch in training mode shows which layers learn: not the frozen ones, nor those under
    # `base(x, training=False)`. Only those then run in training mode, which keeps dropout off.
    learning = list(measure(layers, [first], training=True))
    names = {id(variable): name for name, variable in variables.items()}
    return {
        names[id(variable)]: values.astype(view(variable).dtype)
        for layer, pool in measure(learning, chain([first], rest), training=False).items()
        for variable, values in zip(
            (layer.moving_mean, layer.moving_variance), pool.statistics(), strict=True
        )
    }


def _wraps_a_norm(layer: Any) -> bool:
    modules = layer.module.modules() if isinstance(layer, keras.layers.TorchModuleWrapper) else ()
    return any(getattr(module, "track_running_stats", False) for module in modules)


def _in_training(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: call(*args, **kwargs | {"training": True})
