"""Giving a live model stored weights and vocabularies."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.src.layers.preprocessing.index_lookup import IndexLookup

from ckptstore.blueprint import Blueprint
from ckptstore.dtypes import is_inexact
from ckptstore.errors import CkptError, some
from ckptstore.models.files import write_files
from ckptstore.models.keras import legacy
from ckptstore.models.keras.capturing import view
from ckptstore.models.keras.handover import for_layer, for_variable, read_for_backend
from ckptstore.models.keras.layout import Layout, own_assets, own_variables
from ckptstore.tensors import Tensors

_LOOKUPS = (IndexLookup, keras.layers.TextVectorization)


class MisfitError(CkptError):
    """The weights are those of another architecture."""


def load_into(model: keras.Layer, weights: Tensors, blueprint: Blueprint) -> bool:
    """Everything is checked and read before the first variable changes.

    Returns whether other functions that were traced from the model are stale now.
    """
    layers = Layout.of(model).layers
    if legacy.is_legacy(blueprint):
        retrace = _load_variables(model, legacy.variables(model, weights, blueprint), weights)
    else:
        retrace = _load_layers(model, layers, weights, blueprint)
    if retrace:
        # A traced function holds vocabularies and normalisation statistics as constants.
        for stage in ("train", "test", "predict"):
            if getattr(model, f"{stage}_function", None) is not None:
                getattr(model, f"make_{stage}_function")(force=True)
    return retrace


def _load_variables(model: keras.Layer, variables: Mapping[str, Any], weights: Tensors) -> bool:
    _require_fit(model, variables, weights)
    for name, values in read_for_backend(weights).items():
        if variables[name] is not None:
            variables[name].assign(for_variable(values))
    adapted = [x for x in model._flatten_layers() if isinstance(x, keras.layers.Normalization)]
    for layer in adapted:
        layer.finalize_state()
    return bool(adapted)


def _load_layers(
    model: keras.Layer, layers: Mapping[str, Any], weights: Tensors, blueprint: Blueprint
) -> bool:
    wanted = {path: _wanted(layer) for path, layer in layers.items()}
    named = {f"{path}vars/{key}": v for path, own in wanted.items() for key, v in own.items()}
    _require_fit(model, named, weights)
    arrays = read_for_backend(weights)
    retrace = False
    # Lookups first: only they can still refuse, a vocabulary that is too large for one.
    for path in sorted(layers, key=lambda path: not isinstance(layers[path], _LOOKUPS)):
        layer = layers[path]
        values = {key: for_layer(layer, arrays[f"{path}vars/{key}"]) for key in wanted[path]}
        assets = _assets_under(path, blueprint) if hasattr(layer, "load_assets") else {}
        if assets or hasattr(layer, "finalize_state"):
            retrace |= _load_adapted(layer, values, assets)
        elif values:
            layer.load_own_variables(values)
    return retrace


def _wanted(layer: Any) -> dict[str, Any]:
    if not isinstance(layer, _LOOKUPS):
        return own_variables(layer)
    # Its one tensor has no size before the vocabulary is known.
    is_tf_idf = getattr(layer, "_lookup_layer", layer).output_mode == "tf_idf"
    return {"idf_weights": None} if is_tf_idf else {}


def _require_fit(model: keras.Layer, variables: Mapping[str, Any], weights: Tensors) -> None:
    faults = [fault for name, v in variables.items() if (fault := _fault(name, v, weights))]
    faults += [f"the model has no place for {name}" for name in weights if name not in variables]
    if faults:
        built = all(layer.built for layer in model._flatten_layers())
        raise MisfitError(
            f"these weights do not fit model {model.name!r}: {some(faults, 3)}. "
            + ("Build the model as the recorded one was." if built else "Call it on a batch first.")
        )


def _fault(name: str, variable: Any, weights: Tensors) -> str | None:
    if name not in weights:
        return f"{name} is missing"
    if variable is None:
        return None
    stored = weights.specs[weights.aliases.get(name, name)]
    shape, dtype = tuple(variable.shape), keras.backend.standardize_dtype(variable.dtype)
    if stored.shape == shape and is_inexact(stored.dtype) == (
        "float" in dtype or "complex" in dtype
    ):
        return None
    return f"{name} is {stored} where the model has {dtype}{list(shape)}"


def _assets_under(path: str, blueprint: Blueprint) -> dict[str, bytes]:
    prefix = f"assets/{path}"
    return {n.removeprefix(prefix): d for n, d in blueprint.files.items() if n.startswith(prefix)}


def _load_adapted(layer: Any, values: dict[str, np.ndarray], assets: dict[str, bytes]) -> bool:
    """Load a layer whose state is not all in variables. False if it had that state already."""
    if _holds(layer, values, assets):
        return False
    with tempfile.TemporaryDirectory() as temporary:
        write_files(Path(temporary), assets)
        try:
            layer.load_own_variables(values)
            if assets:
                layer.load_assets(temporary)
        except (OSError, ValueError, RuntimeError) as error:
            raise MisfitError(f"layer {layer.name!r} refused its stored state: {error}") from error
    return True


def _holds(layer: Any, values: dict[str, np.ndarray], assets: dict[str, bytes]) -> bool:
    try:
        variables, files = own_variables(layer), own_assets(layer)
    except AttributeError:  # a tf-idf lookup that was never adapted
        return False
    if isinstance(layer, keras.layers.Normalization) and values:
        # It computes with copies, which `set_weights` leaves stale.
        layer_mean, layer_variance = (view(t).ravel() for t in (layer.mean, layer.variance))
        copies = zip((layer_mean, layer_variance), values.values(), strict=False)
        if not all(np.array_equal(a, b.ravel().astype(a.dtype)) for a, b in copies):
            return False
    same_values = all(np.array_equal(view(variables[key]), v) for key, v in values.items())
    return same_values and (not assets or files.items() <= assets.items())
