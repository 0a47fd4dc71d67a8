"""Exact BatchNorm statistics: each batch's moments, pooled in float64."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any

import keras
import numpy as np
from keras.src.backend.common.stateless_scope import get_stateless_scope

from ckptstore.models.keras.capturing import view
from ckptstore.models.keras.layout import shadowed
from ckptstore.notices import notice

_Call = Callable[[Callable[[Any], Any], Any], Any]
"""Applies a function to a batch, and explains any error to the user."""


class Moments(keras.Model):
    """Gives the count, mean and variance of what these layers of a model see, call by call."""

    def __init__(self, model: keras.Model, layers: list[Any], training: bool) -> None:
        super().__init__(autocast=False)
        self.model, self.built = model, True
        self._watched, self._training = layers.copy, training  # out of Keras's tracking
        self.jit_compile = model.jit_compile

    def call(self, x: Any) -> dict[str, list[Any]]:
        seen: dict[str, list[Any]] = {}

        def watch(number: int, layer: Any, moments: Any, inputs: Any, mask: Any) -> Any:
            found = moments(inputs, mask)
            count = keras.ops.size(inputs) // layer.moving_mean.shape[0]
            count = count if mask is None else keras.ops.sum(keras.ops.cast(mask, "int32"))
            seen.setdefault(str(number), []).append((keras.ops.convert_to_tensor(count), *found))
            return found

        # A scope of its own drops every update. On JAX, the one round it has the weights.
        outer = get_stateless_scope()
        given = [(v, outer.get_current_value(v)) for v in self.model.variables] if outer else []
        with ExitStack() as stack:
            for number, layer in enumerate(self._watched()):
                call = layer.call if self._training else _in_training(layer.call)
                watching = partial(watch, number, layer, layer._moments)
                stack.enter_context(shadowed(layer, _moments=watching, call=call))
            with keras.StatelessScope([pair for pair in given if pair[1] is not None]):
                self.model(x, training=self._training)
        return seen


class Recalibrator:
    """For one model, which it traces once for any number of sets of weights."""

    def __init__(self, model: keras.Model, first: Any, call: _Call) -> None:
        everything = list(model._flatten_layers())
        if any(map(_wraps_a_norm, everything)):
            notice("BatchNorm inside a wrapped torch module is not recalibrated.")
        norms = [x for x in everything if isinstance(x, keras.layers.BatchNormalization)]
        # One batch in training mode shows which layers learn: not the frozen ones, nor those under
        # `base(x, training=False)`. Only those then run in training mode, which keeps dropout off.
        seen = call(Moments(model, norms, training=True), first) if norms else {}
        self._layers = [norms[int(number)] for number in seen]
        self._moments, self._call = Moments(model, self._layers, training=False), call
        self._traces = not model.run_eagerly

    def statistics(
        self, variables: Mapping[str, Any], first: Any, rest: Iterable[Any]
    ) -> dict[str, np.ndarray]:
        """Means and variances by the names in `variables`. The model's own do not change."""
        pools: dict[int, Any] = {}
        for batch in chain([first], rest) if self._layers else ():
            for number, calls in self._measure(batch).items():
                for count, *moments in calls:
                    mean, variance = (moment.astype(np.float64).ravel() for moment in moments)
                    terms = np.stack([np.ones_like(mean), mean, variance + mean**2])
                    pools[int(number)] = pools.get(int(number), 0) + float(count) * terms
        names = {id(variable): name for name, variable in variables.items()}
        found = {}
        for number, (count, total, squares) in pools.items():
            if count.any():
                layer, mean = self._layers[number], total / count
                variance = np.maximum(squares / count - mean**2, 0)
                for variable, values in (
                    (layer.moving_mean, mean),
                    (layer.moving_variance, variance),
                ):
                    found[names[id(variable)]] = values.astype(view(variable).dtype)
        return found

    def _measure(self, batch: Any) -> Any:
        if self._traces:
            with suppress(Exception):  # a layer within a loop of the graph can give nothing out
                return self._call(self._moments.predict_on_batch, batch)
            self._traces = False
        return self._call(lambda x: keras.tree.map_structure(view, self._moments(x)), batch)


def _wraps_a_norm(layer: Any) -> bool:
    modules = layer.module.modules() if isinstance(layer, keras.layers.TorchModuleWrapper) else ()
    return any(getattr(module, "track_running_stats", False) for module in modules)


def _in_training(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: call(*args, **kwargs | {"training": True})
