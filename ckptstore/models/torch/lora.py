"""Folding PEFT's LoRA factors into their base weights, so that averages come out right.

The mean of the products is not the product of the means. So a checkpoint holds `W + s·B·A` under
the name of `W`, and zeros under that of `B`: the same function, in tensors that can be averaged.
"""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ckptstore.models.torch.live import ties

_ADAPTERS_OWN = re.compile(r"\.(lora_(embedding_)?[AB]|original_module)\.")
_WRAPPING = re.compile(r"^base_model\.model\.|\.base_layer(?=\.)|\.modules_to_save\.[^.]+")


@dataclass(frozen=True)
class _Sum:
    """`base + scale * left @ right`, computed a few rows at a time."""

    base: torch.Tensor
    left: torch.Tensor
    right: torch.Tensor
    scale: float

    def __getattr__(self, name: str) -> Any:  # shape, dtype and device
        return getattr(self.base, name)

    def __getitem__(self, rows: slice) -> torch.Tensor:
        base, left, right = (
            t.cpu().double() for t in (self.base[rows], self.left[rows], self.right)
        )
        total = torch.addmm(base.flatten(1), left, right, alpha=self.scale)
        return total.to(self.base.dtype)


def folded(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """What to record in place of some of the tensors. Nothing, unless every adapter folds."""
    if (peft := sys.modules.get("peft")) is None:
        return {}
    tuner, aliases = peft.tuners.tuners_utils.BaseTunerLayer, ties(tensors)
    tied = {*aliases, *aliases.values()}
    changes: dict[str, Any] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, tuner):
            continue
        base = f"{path}.base_layer.weight"
        if not _is_plain(layer, peft.tuners.lora) or base not in tensors or base in tied:
            return {}
        (adapter,) = layer.scaling
        embedding = adapter in layer.lora_embedding_A
        form = "{}.lora_embedding_{}.{}" if embedding else "{}.lora_{}.{}.weight"
        a_name, b_name = (form.format(path, factor, adapter) for factor in "AB")
        a, b = tensors[a_name].flatten(1), tensors[b_name].flatten(1)
        factors = (a.T, b.T) if embedding or getattr(layer, "fan_in_fan_out", False) else (b, a)
        changes[base] = _Sum(tensors[base], *factors, layer.scaling[adapter])
        changes[b_name] = torch.zeros_like(tensors[b_name], device="cpu")
    return changes


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """The names that the model has without PEFT, each mapped to the one that it has with it."""
    return {_WRAPPING.sub("", name): name for name in names if not _ADAPTERS_OWN.search(name)}


def _is_plain(layer: Any, lora: Any) -> bool:
    """One active adapter, no variant such as DoRA, and a base of ordinary floats."""
    if type(layer) not in (lora.Linear, lora.Embedding, lora.Conv2d, lora.Conv3d):
        return False
    return (
        list(layer.scaling) == list(layer.active_adapters)
        and len(layer.scaling) == 1
        and not (layer.merged or layer.disable_adapters or layer.lora_variant)
        and not any(layer.lora_bias.values())
        and getattr(layer.base_layer, "groups", 1) == 1
        and layer.base_layer.weight.is_floating_point()
        and layer.base_layer.weight.element_size() > 1
    )
