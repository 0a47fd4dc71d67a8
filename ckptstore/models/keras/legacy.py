"""Matching the tensors of Keras 2's `.h5` files and TensorFlow checkpoints to a live model."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import keras

from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError
from ckptstore.models.keras_files import LEGACY_ORDER, LEGACY_TOP_LEVEL


def is_legacy(blueprint: Blueprint) -> bool:
    return blueprint.facts.get("layout") in ("legacy_h5", "tensorflow")


def variables(model: keras.Model, names: Iterable[str], blueprint: Blueprint) -> dict[str, Any]:
    """The model's variables by stored name. One with no counterpart keeps its own path.

    What was saved beside the model, such as a step counter, maps to None.
    """
    in_h5 = blueprint.facts["layout"] == "legacy_h5"
    matched = _by_layer_order(model, blueprint) if in_h5 else _by_object_path(model, list(names))
    found = set(map(id, matched.values()))
    return matched | {v.path: v for v in model.weights if id(v) not in found}


def _by_object_path(model: keras.Model, names: list[str]) -> dict[str, Any]:
    """The model may be the checkpoint's root, or one of its children under any name."""

    def under(root: str) -> dict[str, Any]:
        paths = {name: name.removeprefix(root) for name in names if name.startswith(root)}
        return {n: v for n, path in paths.items() if (v := _follow(model, path)) is not None}

    roots = ["", *dict.fromkeys(name.partition("/")[0] + "/" for name in names)]
    ranked = sorted(roots, key=lambda root: -len(under(root)))
    root = ranked[0]
    if root and len(ranked) > 1 and ranked[1] and len(under(ranked[1])) == len(under(root)) > 0:
        raise CkptError(
            f"this checkpoint holds both {root} and {ranked[1]}, and either may be the model. "
            "Export it, and restore it with tf.train.Checkpoint."
        )
    beside = [n for n in names if not n.startswith(root) or n.startswith("save_counter/")]
    return dict.fromkeys(beside) | under(root)


def _follow(node: Any, path: str) -> Any:
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        for step in path.partition("/.ATTRIBUTES/")[0].split("/"):
            kind, _, number = step.partition("-")
            if kind == "layer_with_weights":  # Keras 2
                node = [layer for layer in node.layers if layer.weights][int(number)]
            elif isinstance(node, dict):
                node = node[step]
            else:
                node = node[int(step)] if isinstance(node, list | tuple) else getattr(node, step)
        return node if isinstance(node, keras.Variable) else None
    return None


def _by_layer_order(model: keras.Model, blueprint: Blueprint) -> dict[str, Any]:
    stored: dict[str, list[str]] = json.loads(blueprint.files[LEGACY_ORDER])["layers"]
    own = (LEGACY_TOP_LEVEL, stored.pop(LEGACY_TOP_LEVEL, []))
    # As in Keras, the layers that have weights are paired in order, whatever they are called.
    groups = [(layer, names) for layer, names in stored.items() if names]
    live = [layer.trainable_weights + layer.non_trainable_weights for layer in model.layers]
    pairs = [
        *zip(groups, filter(None, live), strict=False),
        (own, model._trainable_variables + model._non_trainable_variables),
    ]
    return {
        f"{layer}/{name}": variable
        for (layer, names), weights in pairs
        for name, variable in _paired(names, weights).items()
    }


def _paired(names: list[str], weights: list[Any]) -> dict[str, Any]:
    """By name where the names agree: the order within a nested model depends on what is frozen."""
    by_name = {_short(variable.path): variable for variable in weights}
    if len(by_name) == len(weights) and sorted(by_name) == sorted(map(_short, names)):
        return {name: by_name[_short(name)] for name in names}
    return dict(zip(names, weights, strict=False))


def _short(path: str) -> str:
    return "/".join(path.removesuffix(":0").split("/")[-2:])
