"""Taking the weights and the blueprint of a module or a state dict."""

import sys
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError
from ckptstore.models import Capture
from ckptstore.models.torch import lora, pretrained
from ckptstore.models.torch.live import Live, LiveDialect, to_torch
from ckptstore.models.torch_state import pack, quantization_facts, take_apart, without_secrets
from ckptstore.models.torch_wrappers import without_wrappers

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_recent: deque[Blueprint] = deque(maxlen=8)


def capture(model: Any, files: Mapping[str, bytes] | None = None) -> Capture:
    """`files` are kept beside the architecture, as a tokenizer's are."""
    module = None if isinstance(model, Mapping) else whole_module(model)
    state = _bare_state(model) if module is None else module.state_dict()
    tensors, facts = take_apart(state, LiveDialect())
    for name, tensor in tensors.items():
        _refuse_unreadable(name, tensor)
    folded = {} if module is None else lora.folded(module, tensors)
    weights = Live(tensors | folded)
    facts |= {"version": str(torch.__version__)} | quantization_facts(weights.specs, facts)
    if folded:
        facts["folded"] = True
    if module is None:
        blueprint = Blueprint("torch", {}, facts)
    elif _is_lightning(module):
        blueprint = Blueprint("lightning", {}, facts | _hyperparameters(module))
    elif described := pretrained.describe(module, list(weights), bool(folded)):
        blueprint = Blueprint(
            "transformers", {**(files or {}), **described[0]}, facts | described[1]
        )
    else:
        blueprint = Blueprint("torch", {}, facts)
    # While nothing changes, the same object is handed out, and the writer need not look at it.
    for known in list(_recent):
        if known == blueprint and repr(known.facts) == repr(blueprint.facts):  # 1 == 1.0 == True
            return Capture(weights, known)
    _recent.appendleft(blueprint)
    return Capture(weights, blueprint)


def whole_module(model: Any) -> torch.nn.Module:
    """The module inside DDP and `torch.compile`, if this process has all of its weights."""
    if not isinstance(model, torch.nn.Module):
        raise CkptError(f"expected a torch module or its state dict, not {type(model).__name__}.")
    # Before `state_dict`, which under FSDP would wait for ever for the other processes.
    kinds = {base.__name__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    if kinds & {"FullyShardedDataParallel", "XlaFullyShardedDataParallel", "FSDPModule"}:
        refuse_sharding("FSDP")
    for parameter in model.parameters():
        if hasattr(parameter, "ds_id"):
            refuse_sharding("DeepSpeed ZeRO-3")
        _refuse_shard(parameter)
    while True:
        if isinstance(model, _PARALLEL) or type(model).__name__ == "DeepSpeedEngine":
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model._orig_mod
        elif "_forward_module" in model._modules:  # Lightning Fabric's
            model = model._original_module
        else:
            return model


def _bare_state(state: Mapping[Any, Any]) -> Mapping[Any, Any]:
    bare = without_wrappers(_with_modules_opened(state))
    bare.update({key: to_torch(v) for key, v in bare.items() if isinstance(v, np.ndarray)})
    return bare


def _with_modules_opened(state: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Modules are named as in a `ModuleDict`. Left as objects, they would not be stored."""
    others = {key: value for key, value in state.items() if not isinstance(value, torch.Tensor)}
    modules = {key: value for key, value in others.items() if _is_module(value)}
    for key, value in others.items():
        nested = value.values() if isinstance(value, Mapping) else value
        if isinstance(value, Mapping | list | tuple) and any(map(_is_module, nested)):
            raise CkptError(f"{key!r} holds modules. Put them in a ModuleList or a ModuleDict.")
    if not modules:
        return state
    opened: Any = OrderedDict((key, value) for key, value in state.items() if key not in modules)
    opened._metadata = {}
    for key, module in modules.items():
        whole_module(module).state_dict(destination=opened, prefix=f"{key}.")
    return opened


def _is_module(value: Any) -> bool:
    return isinstance(value, torch.nn.Module)


def refuse_sharding(how: str) -> NoReturn:
    raise CkptError(
        f"this model is sharded by {how}, so no one process has its weights. "
        "Train without recording, save full checkpoints, then run `ckpt import`."
    )


def _refuse_shard(tensor: torch.Tensor) -> None:
    if type(tensor).__name__ in ("DTensor", "ShardedTensor"):
        refuse_sharding(f"FSDP or tensor parallelism ({type(tensor).__name__})")


def _refuse_unreadable(name: str, tensor: torch.Tensor) -> None:
    _refuse_shard(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        raise CkptError(f"tensor {name!r} has no shape yet. Run one batch through the model first.")
    if tensor.is_meta:
        raise CkptError(
            f"tensor {name!r} is on the meta device and has no values. Load or initialise the "
            "model first; if its weights are offloaded, save them and run `ckpt import`."
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CkptError(
            f"tensor {name!r} is sparse or nested, and only dense tensors can be stored. "
            "Make it dense, or register it with persistent=False."
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise CkptError(
            f"tensor {name!r} is a {type(tensor).__name__}, whose memory cannot be read. "
            "Record a state dict of plain tensors instead."
        )


def _is_lightning(module: torch.nn.Module) -> bool:
    packages = filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning")))
    return any(isinstance(module, package.LightningModule) for package in packages)


def _hyperparameters(module: Any) -> dict[str, Any]:
    return {
        "hyperparameters": without_secrets(pack(dict(module.hparams), LiveDialect())),
        "hparams_name": getattr(module, "_hparams_name", None),
    }
