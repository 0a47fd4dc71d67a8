"""The positions that a model marks as padding, which Keras leaves out of its losses."""

from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask

from ckptstore.models.keras.losses import symbolic_outputs


def may_mask(model: keras.Model) -> bool:
    if outputs := symbolic_outputs(model):
        return any(get_keras_mask(output) is not None for output in outputs)
    return any(map(_makes_masks, model._flatten_layers()))


def _makes_masks(layer: keras.Layer) -> bool:
    own = not layer.compute_mask.__module__.startswith("keras.")
    return own or isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)


class Masks(keras.Model):
    """Gives the masks of a model's outputs, by position. `predict` would drop them."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(autocast=False)
        self.model, self.built = model, True

    def call(self, x: Any) -> dict[str, Any]:
        outputs = keras.tree.flatten(self.model(x, training=False))
        masks = enumerate(map(get_keras_mask, outputs))
        return {str(position): mask for position, mask in masks if mask is not None}
