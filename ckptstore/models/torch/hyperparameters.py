"""The arguments with which a `LightningModule` was made, for making it again."""

import inspect
from typing import Any

import numpy as np

from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError, some
from ckptstore.functions import signature_of
from ckptstore.models.torch.live import native, to_torch
from ckptstore.models.torch_state import tagged, unpack


def arguments(kind: type, blueprint: Blueprint) -> dict[str, Any]:
    """The recorded hyperparameters that this class takes. Its defaults may be other values."""
    packed = blueprint.facts["hyperparameters"]
    parameters = signature_of(kind).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    whole = blueprint.facts.get("hparams_name") or ""
    if whole in parameters and parameters[whole].kind is not inspect.Parameter.VAR_KEYWORD:
        nodes = {whole: packed}
    else:  # LightningCLI adds names of its own, which start with an underscore
        nodes = {
            name: node
            for name, node in packed["dict"]
            if name in parameters or (takes_any and not name.startswith("_"))
        }
    if lost := [name for name, node in nodes.items() if any(tagged("object", node))]:
        raise CkptError(
            f"{kind.__name__} was given objects that are not stored: {some(lost)}. "
            "Give --model a function that builds it with them."
        )
    return {
        name: unpack(node, lambda array: to_torch(np.asarray(array)), native)
        for name, node in nodes.items()
    }
