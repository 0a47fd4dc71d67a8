"""Giving a module weights: all of them, or none."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError, some
from ckptstore.models.torch import pretrained
from ckptstore.models.torch.capturing import whole_module
from ckptstore.models.torch.live import LiveDialect, native, ties, to_torch
from ckptstore.models.torch_state import put_together, tagged
from ckptstore.models.torch_wrappers import bare_name
from ckptstore.notices import notice
from ckptstore.tensors import Tensors

_is_tensor = LiveDialect().is_tensor


def load_into(model: Any, weights: Tensors, blueprint: Blueprint) -> None:
    module = whole_module(model)
    load(module, weights, blueprint)
    if blueprint.facts.get("folded") and any(".lora_" in key for key in module.state_dict()):
        notice(
            "the LoRA update is now in the base weights, and the adapter adds nothing. "
            "Save the whole model, as merge_and_unload() gives it, and not the adapter alone."
        )


def load(module: torch.nn.Module, weights: Tensors, blueprint: Blueprint) -> dict[str, str]:
    """Check and copy. Returns the name that each of the module's tensors has in `weights`."""
    arrays = weights.load()  # before any change, since reading may find damage

    def tensor(source: str | np.ndarray) -> torch.Tensor:
        return to_torch(arrays[source] if isinstance(source, str) else source)

    found: Mapping[str, Any] = put_together(arrays, blueprint.facts, tensor, native)
    if "adapter_config.json" in blueprint.files:
        _load_adapter(module, found)
        return {}
    own = module.state_dict()
    sources = _pair(own, found, blueprint.facts.get("pretrained"))
    if _unpaired(own, found, sources, blueprint) and pretrained.is_pretrained(module):
        found = pretrained.as_loaded(module, found)
        sources = _pair(own, found, None)
    if problem := _unpaired(own, found, sources, blueprint):
        raise _misfit(problem)
    structure = blueprint.facts.get("structure", {})
    state: Any = OrderedDict(
        # Where extra state was an object that could not be stored, the module keeps its own.
        (key, own[key] if any(tagged("object", structure.get(name))) else found[name])
        for key, name in sources.items()
    )
    _check(own, state, _observed(module))
    state._metadata = getattr(own, "_metadata", None)
    # The names have been checked against `state_dict`, which a module may override.
    module.load_state_dict(state, strict=False)
    return sources


def _pair(
    own: Mapping[str, Any], found: Collection[str], plain: Mapping[str, str] | None
) -> dict[str, str]:
    """Match names whatever wrappers either side had. One name of a tied tensor serves for all."""
    theirs, ours = bare_name(found), bare_name(own)
    known = {theirs(name): name for name in found}
    sources = {key: known[ours(key)] for key in own if ours(key) in known}
    if plain and len(sources) < len(own):
        sources = {key: plain[key] for key in own if key in plain}
    aliases = ties({key: value for key, value in own.items() if _is_tensor(value)})
    by_owner = {aliases.get(key, key): name for key, name in sources.items()}
    inherited = {key: by_owner[o] for key in own if (o := aliases.get(key, key)) in by_owner}
    return inherited | sources


def _unpaired(
    own: Mapping[str, Any], found: Collection[str], sources: Mapping[str, str], blueprint: Blueprint
) -> str:
    # Folded factors add nothing, so a model without PEFT needs no place for them.
    needed = set(blueprint.facts.get("pretrained", {}).values()) & set(found) or set(found)
    missing = [key for key in own if key not in sources]
    unused = sorted(needed - set(sources.values()))
    problems = [f"they lack {some(missing, 4)}"] if missing else []
    return "; ".join(problems + ([f"it has no {some(unused, 4)}"] if unused else []))


def _observed(module: torch.nn.Module) -> set[str]:
    """The buffers of quantization's observers, which take their shapes from what is loaded."""
    return {
        key
        for prefix, part in module.named_modules(remove_duplicate=False)
        if type(part).__module__.startswith("torch.ao.quantization.")
        for key, _ in part.named_buffers(prefix, recurse=False)
        if key.rpartition(".")[2] in ("min_val", "max_val", "scale", "zero_point")
    }


def _check(own: Mapping[str, Any], state: Mapping[str, Any], resized: Collection[str] = ()) -> None:
    targets = {k: v for k, v in own.items() if _is_tensor(v) and not k.endswith("_extra_state")}
    for key, target in targets.items():
        value = state[key]
        if not _is_tensor(value):
            raise _misfit(f"it has a tensor {key!r}, where they have a {type(value).__name__}")
        if torch.nn.parameter.is_lazy(target):
            continue
        if target.is_meta:
            raise CkptError(f"{key!r} is on the meta device. Call to_empty on the model first.")
        # One float type may take another, as in `load_state_dict`.
        floats = value.is_floating_point() and target.is_floating_point()
        fits = value.shape == target.shape or key in resized
        if not (fits and (floats or value.dtype == target.dtype)):
            raise _misfit(f"its {key!r} is {_described(target)}, and theirs {_described(value)}")
    for alias, key in ties(targets).items():
        first, second = state[key], state[alias]
        if first.data_ptr() != second.data_ptr() and not torch.equal(first, second):
            raise _misfit(f"it ties {alias!r} to {key!r}, and theirs differ")


def _load_adapter(module: torch.nn.Module, found: Mapping[str, torch.Tensor]) -> None:
    if not hasattr(module, "peft_config"):
        raise _misfit("they are a PEFT adapter. Wrap the base model with get_peft_model first")
    import peft

    adapter = module.active_adapter
    own = peft.get_peft_model_state_dict(module, adapter_name=adapter, save_embedding_layers=False)
    whole = module.state_dict()
    own |= {key: whole[key] for key in found if key in whole}  # embeddings saved with the adapter
    if problem := _unpaired(own, found, {key: key for key in own if key in found}, Blueprint()):
        raise _misfit(problem)
    _check(own, found)
    peft.set_peft_model_state_dict(module, dict(found), adapter_name=adapter)


def _described(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _misfit(problem: str) -> CkptError:
    return CkptError(
        f"these weights do not fit the model: {problem}. Build it as it was when it was trained."
    )
