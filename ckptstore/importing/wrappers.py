"""Taking out of tensor names what DistributedDataParallel and torch.compile put there."""

import json
from dataclasses import replace
from typing import Any

from ckptstore.formats.base import SavedModel
from ckptstore.formats.reading import FileTensors
from ckptstore.models.torch_wrappers import bare_name


def unwrapped(saved: SavedModel, inner: bool = False) -> SavedModel:
    """A model that compiles a part of itself needs the `inner` marks in order to load."""
    bare = bare_name(list(saved.weights), inner)
    if all(bare(name) == name for name in saved.weights):
        return saved

    def retag(node: dict[str, Any]) -> dict[str, Any]:
        return {"tensor": bare(node["tensor"])} if node.keys() == {"tensor"} else node

    facts = json.loads(json.dumps(saved.blueprint.facts), object_hook=retag)
    if "structure" in facts:
        facts["structure"] = {bare(key): node for key, node in facts["structure"].items()}
    if "quantized" in facts:
        facts["quantized"] = list(map(bare, facts["quantized"]))
    if "versions" in facts:  # keyed by layer. A wrapper comes before the layer that it wraps
        layers = {bare(f"{layer}.")[:-1]: version for layer, version in facts["versions"]["dict"]}
        facts["versions"] = {"dict": [list(pair) for pair in layers.items()]}
    weights = FileTensors().include(saved.weights, bare)
    return replace(saved, weights=weights, blueprint=replace(saved.blueprint, facts=facts))
