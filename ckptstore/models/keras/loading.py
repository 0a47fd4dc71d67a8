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
from ckptstore.models.keras.capturing import view
from ckptstore.models.keras.layout import Layout, own_assets, own_variables
from ckptstore.tensors import Tensors

_LOOKUPS = (IndexLookup, keras.layers.TextVectorization)


class MisfitError(CkptError):
    """The weights are those of another architecture."""


def load_into(model: keras.Layer, weights: Tensors, blueprint: Blueprint) -> None:
    """Everything is checked and read before the first variable changes."""
    layers = Layout.of(model).layers
    shares = _share_out(model, layers, weights)
    arrays = weights.load()
    retrace = False
    # Lookups first: only they can still refuse, a vocabulary that is too large for one.
    for path in sorted(layers, key=lambda path: not isinstance(layers[path], _LOOKUPS)):
        layer = layers[path]
        values = {key: arrays[name] for key, name in shares[path].items()}
        assets = _assets_under(path, blueprint) if hasattr(layer, "load_assets") else {}
        if assets or hasattr(layer, "finalize_state"):
            retrace |= _load_adapted(layer, values, assets)
        elif values:
            layer.load_own_variables(values)
    if retrace:
        # A traced function holds vocabularies and normalisation statistics as constants.
        for stage in ("train", "test", "predict"):
            if getattr(model, f"{stage}_function", None) is not None:
                getattr(model, f"make_{stage}_function")(force=True)


def _share_out(
    model: keras.Layer, layers: Mapping[str, Any], weights: Tensors
) -> dict[str, dict[str, str]]:
    """For each layer, the stored tensor for each of its own keys."""
    shares: dict[str, dict[str, str]] = {}
    faults = []
    for path, layer in layers.items():
        if isinstance(layer, _LOOKUPS):
            # Its one tensor has no size before the vocabulary is known.
            is_tf_idf = getattr(layer, "_lookup_layer", layer).output_mode == "tf_idf"
            wanted = {"idf_weights": None} if is_tf_idf else {}
        else:
            wanted = own_variables(layer)
        shares[path] = {key: f"{path}vars/{key}" for key in wanted}
        faults += [_fault(name, wanted[key], weights) for key, name in shares[path].items()]
    taken = {name for share in shares.values() for name in share.values()}
    faults += [f"the model has no place for {name}" for name in weights if name not in taken]
    if faults := list(filter(None, faults)):
        built = all(getattr(layer, "built", True) for layer in layers.values())
        raise MisfitError(
            f"these weights do not fit model {model.name!r}: {some(faults, 3)}. "
            + ("Build the model as the recorded one was." if built else "Call it on a batch first.")
        )
    return shares


def _fault(name: str, variable: Any, weights: Tensors) -> str | None:
    if name not in weights:
        return f"{name} is missing"
    if variable is None:
        return None
    stored = weights.specs[weights.aliases.get(name, name)]
    shape, dtype = tuple(variable.shape), keras.backend.standardize_dtype(variable.dtype)
    if stored.shape == shape and is_inexact(stored.dtype) == ("float" in dtype or "complex" in dtype):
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
        folder = Path(temporary).resolve()
        for name, data in assets.items():
            file = (folder / name).resolve()
            if not file.is_relative_to(folder):
                raise CkptError(f"the stored vocabulary {name!r} names a file outside the model.")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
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
