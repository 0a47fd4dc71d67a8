"""Keras's JSON description of a model, read without Keras."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ckptstore.models.keras_files import LARGEST_CONSTANT, uncompiled, without_secrets

Config = Mapping[str, Any]


def with_losses(config: Config, compiled: Config | None) -> bytes:
    """A config as a blueprint keeps it. Of what `compile` was given, only the losses stay.

    They tell how to score the outputs. The rest holds the learning rate of the moment, and would
    make every checkpoint's blueprint differ.
    """
    for _, layer in _layers(config):
        if layer.get("module") == "keras.layers":
            for part in filter(_is_large_constant, layer["config"].values()):
                part["config"] = {"value": 0.0}
    kept = uncompiled(without_secrets(json.dumps(config)))
    if compiled and compiled.get("loss"):
        kept["compile_config"] = {name: compiled.get(name) for name in ("loss", "loss_weights")}
    return json.dumps(kept).encode()


def misloaded_layer(config: Config) -> str | None:
    """A layer that Keras would not rebuild as one, because several nested models share it."""
    uses: dict[tuple[str, str], list[tuple[Config, Config]]] = {}
    for model, layer in _layers(config):
        if layer.get("class_name") != "InputLayer":
            key = (layer.get("class_name", ""), layer["config"].get("name", ""))
            uses.setdefault(key, []).append((model, layer))
    for (_, name), found in uses.items():
        ids = {layer.get("shared_object_id") for _, layer in found}
        is_shared = len({id(model) for model, _ in found}) > 1 and ids != {None}
        # Sharing survives only if the first use is marked too, and needs no node numbers.
        if is_shared and (len(ids) > 1 or found[0][0].get("class_name") != "Sequential"):
            return name
    return None


def _is_large_constant(part: Any) -> bool:
    match part:
        case {"class_name": "Constant", "config": {"value": {"config": {"value": values}}}}:
            return np.size(values) > LARGEST_CONSTANT
    return False


def _layers(model: Config) -> Iterator[tuple[Config, Config]]:
    layers = model.get("config", {}).get("layers")
    for layer in layers if isinstance(layers, list) else ():
        if isinstance(layer, dict) and isinstance(layer.get("config"), dict):
            yield model, layer
            yield from _layers(layer)
