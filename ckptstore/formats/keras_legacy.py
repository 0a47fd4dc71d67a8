"""The `.h5` files of Keras 2, with or without an architecture. Keras 3 still reads them.

Such a file lists each layer's weights in an order that depends on what was frozen, and nothing in
it tells the paths that Keras 3 would use. So tensors are keyed by layer and weight name, the
order is kept in the blueprint, and an export is a legacy file again.
"""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError
from ckptstore.formats import keras_config
from ckptstore.formats.base import RECIPE_KEY, SavedModel
from ckptstore.formats.hdf5_reader import Hdf5, text
from ckptstore.formats.hdf5_writer import Layout
from ckptstore.formats.reading import FileTensors
from ckptstore.models.keras_files import LEGACY_ORDER, LEGACY_TOP_LEVEL
from ckptstore.new_files import new_file

_CONFIG = "legacy_config.json"


def is_legacy(source: Hdf5) -> bool:
    return (
        bool(_names(_weights_group(source.file), "layer_names")) or LEGACY_TOP_LEVEL in source.file
    )


def parse(source: Hdf5) -> SavedModel:
    root, group = source.file.attrs, _weights_group(source.file)
    layers = _names(group, "layer_names") + [LEGACY_TOP_LEVEL] * (LEGACY_TOP_LEVEL in group)
    order = {layer: _names(group[layer], "weight_names") for layer in layers}
    keys = [f"{layer}/{weight}" for layer, weights in order.items() for weight in weights]
    weights = source.tensors({key: f"{group.name}/{key}".lstrip("/") for key in keys})
    marks = {
        name: text(group.attrs[name])
        for name in ("keras_version", "backend")
        if name in group.attrs
    }
    files = {LEGACY_ORDER: json.dumps({"layers": order, "attributes": marks}).encode()}
    facts = {"layout": "legacy_h5", "version": marks.get("keras_version")}
    if "model_config" in root:
        files[_CONFIG] = text(root["model_config"]).encode()
        training = json.loads(text(root.get("training_config", "null")), object_hook=_as_loss)
        config = json.loads(files[_CONFIG])
        # Given the module of the outermost class, Keras 3 builds the layers inside as legacy ones.
        if config["class_name"] == "Sequential":
            files["config.json"] = keras_config.with_losses(config | {"module": "keras"}, training)
        elif config["class_name"] in ("Functional", "Model"):
            outermost = {"module": "keras.src.models.functional", "class_name": "Functional"}
            files["config.json"] = keras_config.with_losses(config | outermost, training)
    recipe = json.loads(text(root.get(RECIPE_KEY, "null")))
    return SavedModel(weights, Blueprint("keras", files, facts), recipe)


def write(path: Path, saved: SavedModel) -> None:
    files = saved.blueprint.files
    if LEGACY_ORDER not in files:
        raise CkptError(
            "only a run imported from legacy .h5 files can be exported as one. "
            "End the name in .weights.h5 or .keras."
        )
    stored = json.loads(files[LEGACY_ORDER])
    prefix = "model_weights/" if _CONFIG in files else ""

    def annotate(file: h5py.File) -> None:
        group = file.require_group(prefix or "/")
        for target in (file, group):
            target.attrs.update(stored["attributes"])
        _set_names(
            group, "layer_names", [name for name in stored["layers"] if name != LEGACY_TOP_LEVEL]
        )
        for layer, weights in stored["layers"].items():
            _set_names(group.require_group(layer), "weight_names", weights)
        if _CONFIG in files:
            file.attrs["model_config"] = files[_CONFIG].decode()
        if saved.recipe is not None:
            file.attrs[RECIPE_KEY] = json.dumps(saved.recipe, default=str)

    weights = FileTensors().include(saved.weights, lambda name: prefix + name)
    with new_file(path) as file:
        Layout(weights, annotate).write(file)


def _as_loss(node: dict[str, Any]) -> dict[str, Any]:
    """A legacy loss as Keras 3 describes one: with its module, and no `auto` reduction."""
    if "class_name" in node:
        return {"module": "keras.losses"} | node
    return {key: v for key, v in node.items() if key != "fn" and (key, v) != ("reduction", "auto")}


def _weights_group(file: h5py.File) -> h5py.Group:
    return file.get("model_weights", file)


def _names(group: h5py.Group, attribute: str) -> list[str]:
    """A list of names, which Keras cuts into `name0`, `name1` and so on when it is long."""
    names = list(group.attrs.get(attribute, ()))
    part = 0
    while f"{attribute}{part}" in group.attrs:
        names.extend(group.attrs[f"{attribute}{part}"])
        part += 1
    return [text(name) for name in names]


def _set_names(group: h5py.Group, attribute: str, names: list[str]) -> None:
    encoded = np.array([name.encode() for name in names], dtype="S")
    parts = encoded.nbytes // 32_000 + 1  # an attribute must stay under 64 kB
    for number, part in enumerate(np.array_split(encoded, parts)):
        group.attrs[attribute if parts == 1 else f"{attribute}{number}"] = part
