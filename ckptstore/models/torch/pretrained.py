"""Hugging Face models: describing one, rebuilding it, and reading the names that it saves."""

import copy
import json
import sys
from collections.abc import Mapping
from typing import Any

import torch

from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError, require
from ckptstore.models import USE_A_FACTORY
from ckptstore.models.files import saved_by, without_tokens
from ckptstore.models.torch import lora

_LOSSES = {
    "regression": "mean_squared_error",
    "single_label_classification": "sparse_categorical_crossentropy",
    "multi_label_classification": "binary_crossentropy",
}


def is_pretrained(module: Any) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def describe(
    module: Any, names: list[str], folded: bool
) -> tuple[dict[str, bytes], dict[str, Any]] | None:
    """The files and facts that make these tensors a folder for `from_pretrained`, if any do."""
    model = module.get_base_model() if folded and hasattr(module, "get_base_model") else module
    if not is_pretrained(model) or (hasattr(model, "peft_config") and not folded):
        return None
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = str(model.dtype).removeprefix("torch.")
    files = {"config.json": config.to_json_string().encode()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string().encode()
    facts = {
        "version": sys.modules["transformers"].__version__,
        "retied": dict(getattr(model, "all_tied_weights_keys", {})),
        "custom_class": not type(model).__module__.startswith("transformers."),
    }
    if folded:
        facts["pretrained"] = lora.plain_names(names)
    return files, facts | scoring_facts(model)


def scoring_facts(model: Any) -> dict[str, Any]:
    """The loss of the usual heads, which their class names tell."""
    kind, config = type(model).__name__, model.config
    output: dict[str, Any] = {"name": "logits", "from_logits": True, "weight": 1.0}
    if kind.endswith("Classification"):
        usual = "regression" if config.num_labels == 1 else "single_label_classification"
        output["loss"] = _LOSSES.get(config.problem_type or usual)
        output["from_logits"] = output["loss"] != _LOSSES["regression"]
    elif kind.endswith(("ForMaskedLM", "ForMultipleChoice")) or model.can_generate():
        output["loss"] = _LOSSES["single_label_classification"]
        if model.can_generate() and not config.is_encoder_decoder:
            output["shifted"] = True
    else:
        return {}
    # The Trainer takes a mean of batches' means, which is not the mean over tokens.
    by_token = not kind.endswith(("Classification", "MultipleChoice")) or "Token" in kind
    return {"outputs": [output], "penalised": by_token}


def processor_files(processor: Any) -> dict[str, bytes]:
    """What a tokenizer or a processor saves, apart from code."""
    files = saved_by(processor.save_pretrained)
    return {n: without_tokens(n, data) for n, data in files.items() if not n.endswith(".py")}


def rebuild(blueprint: Blueprint) -> torch.nn.Module:
    """The stored architecture, if transformers itself has its code."""
    if blueprint.framework != "transformers" or "config.json" not in blueprint.files:
        raise CkptError(f"a torch model's code is not stored with its weights. {USE_A_FACTORY}")
    transformers = require("transformers", "transformers")
    settings = json.loads(blueprint.files["config.json"], object_hook=_without_hub_code)
    name = (settings.get("architectures") or ["this model"])[0]
    kind = None if blueprint.facts.get("custom_class") else getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CkptError(
            f"transformers has no {name} of its own, and stored code is never run. {USE_A_FACTORY}"
        )
    if settings.get("quantization_config"):
        raise CkptError(f"a quantized {name} cannot be rebuilt from its config. {USE_A_FACTORY}")
    with torch.random.fork_rng(devices=[]):
        model = kind._from_config(kind.config_class.from_dict(settings))  # type: ignore[attr-defined]
    if blueprint.facts.get("folded"):  # PEFT's `modules_to_save` trains tied weights apart
        for name in blueprint.facts["retied"]:
            layer, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(layer), leaf, copy.deepcopy(model.get_parameter(name)))
    return model


def as_loaded(model: Any, saved: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """A folder's tensors as `from_pretrained` renames and joins them, if that leaves no gap."""
    try:
        twin, report = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(saved),
            dtype=model.dtype,
            output_loading_info=True,
        )
    except RuntimeError, ValueError, TypeError:
        return saved
    return saved if any(report.values()) else twin.state_dict()


def _without_hub_code(settings: dict[str, Any]) -> dict[str, Any]:
    # An attention implementation may name a kernel to download and run.
    return {k: v for k, v in settings.items() if k != "auto_map" and "_implementation" not in k}
