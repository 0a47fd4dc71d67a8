"""`.pt`, `.pth` and Lightning's `.ckpt`: finding the model in what was saved, and writing one."""

import copy
import json
import math
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptstore import models
from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError, require, some
from ckptstore.formats.base import SavedModel
from ckptstore.formats.reading import FileTensors, whole_tensors
from ckptstore.formats.torch_pickling import StateDict, TorchWriter
from ckptstore.formats.torch_unpickling import Opaque, Stored, TorchFile, open_torch
from ckptstore.models.torch_state import (
    QuantizedTensor,
    pack,
    put_together,
    quantization_facts,
    tagged,
    take_apart,
    unpack,
    without_secrets,
)
from ckptstore.models.torch_wrappers import bare_name, without_wrappers
from ckptstore.notices import notice

_LIGHTNING = "pytorch-lightning_version"
_LIGHTNING_LAYOUT = "2.0.0"  # an older version would have Lightning migrate what is not there
_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module")
_TRAINING_STATE = re.compile(r"optim|(^|_)opt(_|$)|sched|scaler|rng|random|amp$", re.IGNORECASE)
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num", "num_updates")
# `best_acc` is the best so far, and need not be this checkpoint's.
_NO_METRIC = re.compile(r"best|^(min|max|lowest|highest)_|version|^(lr|learning_rate)$")


@contextmanager
def read(path: Path) -> Iterator[SavedModel]:
    with open_torch(path) as file:
        top = file.contents if isinstance(file.contents, dict) else {"model": file.contents}
        state = _find_model(path, top)
        tensors, facts = take_apart(state if _LIGHTNING in top else without_wrappers(state), file)
        weights = _weights(path, file, tensors)
        facts |= quantization_facts(weights.specs, facts)
        saved = SavedModel(weights, Blueprint("torch", {}, facts), json.loads(file.recipe))
        if _LIGHTNING in top:
            saved = _with_lightning_details(saved, path, file)
        else:
            beside = {key: value for key, value in top.items() if key not in state}
            saved = _with_loop_details(saved, file, beside)
        yield saved


def write(path: Path, saved: SavedModel) -> None:
    saved = _under_live_names(saved)
    facts, writer = saved.blueprint.facts, TorchWriter(saved.weights)
    _announce_objects("extra state", facts.get("structure", {}), "set it after loading")
    state, wrapped = put_together(saved.weights, facts, writer.tensor), facts.get("wrapped", {})
    value: Any = StateDict(
        {wrapped.get(key, key): item for key, item in state.items()},
        unpack(facts.get("versions"), writer.tensor),
    )
    if path.name.lower().endswith(".ckpt"):
        value = {_LIGHTNING: _LIGHTNING_LAYOUT, "state_dict": value}
        if packed := facts.get("hyperparameters"):
            remedy = "pass them to load_from_checkpoint"
            _announce_objects("hyperparameters", {str(k): v for k, v in packed["dict"]}, remedy)
            value["hyper_parameters"] = unpack(packed, writer.tensor)
            value["hparams_name"] = facts.get("hparams_name")
    writer.write(path, value, saved.recipe)


def _under_live_names(saved: SavedModel) -> SavedModel:
    """A Hugging Face folder drops tied names and changes others. Only its model knows which."""
    if not saved.blueprint.facts.get("as_saved") or "config.json" not in saved.blueprint.files:
        return saved
    try:
        require("transformers", "transformers")
        require("torch", "transformers")
    except CkptError as error:
        raise CkptError(f"{error} Or export to a folder, which needs no framework.") from error
    try:
        runner = models.runner(saved.blueprint)
    except CkptError:
        notice(
            "transformers cannot build this model, so the tensors keep the names that "
            "save_pretrained gave them, and tied ones may be missing. A folder loads as it is."
        )
        return saved
    runner.load(saved.weights)
    weights, blueprint = models.capture(runner.model)
    return replace(saved, weights=weights, blueprint=blueprint)


def _announce_objects(what: str, packed: Mapping[str, Any], remedy: str) -> None:
    if names := [name for name, node in packed.items() if any(tagged("object", node))]:
        notice(f"objects in the {what} were not stored ({some(names)}): {remedy}.")


def _find_model(path: Path, top: dict[Any, Any]) -> Mapping[str, Any]:
    if _LIGHTNING in top:
        return _checked(path, top["state_dict"])
    found = {
        key: state
        for key, value in top.items()
        if isinstance(key, str) and not _TRAINING_STATE.search(key)
        if not key.endswith("_extra_state") and (state := _as_state(key, value))
    }
    if not found or hasattr(top, "_metadata"):
        # A loop may add its epoch or its loss to the state dict itself.
        state = copy.copy(top)
        for key, value in top.items():
            if isinstance(value, int | float) and not re.search(r"\.|_extra_state", str(key)):
                del state[key]
        return _checked(path, state)
    if key := next((key for key in _MODEL_KEYS if key in found), None):
        if others := [other for other in found if other != key]:
            notice(f"taking the weights under {key!r}, and leaving out {some(others)}.")
        return _checked(path, found[key])
    if len(found) == 1:
        return _checked(path, *found.values())
    # Several networks, as of a GAN: named as a ModuleDict of them would name them.
    joined = {f"{key}.{name}": v for key, state in found.items() for name, v in state.items()}
    return _checked(path, joined)


def _as_state(key: str, value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, Opaque) and isinstance(value.state, dict) and "_modules" in value.state:
        return OrderedDict(_module_state(value, ""))
    weights = list(filter(_is_weight, value.values())) if isinstance(value, dict) else []
    metrics = key not in _MODEL_KEYS and all(getattr(w, "shape", None) == () for w in weights)
    return value if weights and not metrics else None


def _is_weight(value: Any) -> bool:
    return isinstance(value, Stored | QuantizedTensor)


def _module_state(module: Opaque, prefix: str) -> Iterator[tuple[str, Any]]:
    """The state dict of a whole pickled module, from its attributes."""
    attributes = module.state
    passing = attributes.get("_non_persistent_buffers_set", ())
    for name, value in (attributes["_parameters"] | attributes["_buffers"]).items():
        if value is not None and name not in passing:
            yield prefix + name, value
    for name, child in attributes["_modules"].items():
        if child is not None:
            yield from _module_state(child, f"{prefix}{name}.")


def _checked(path: Path, state: Mapping[Any, Any]) -> Mapping[str, Any]:
    for name, value in state.items():
        kind = type(value).__name__
        if isinstance(value, Opaque) and (kind.startswith("_rebuild") or "Tensor" in kind):
            raise CkptError(
                f"{name!r} in {str(path)!r} is a sharded, sparse, meta or wrapped tensor, which "
                "cannot be read. Save a full state dict of dense tensors."
            )
    if not any(map(_is_weight, state.values())):
        raise CkptError(
            f"{str(path)!r} holds no model's tensors, only {some(state, 6) or 'an empty dict'}. "
            "Leave it out, or save model.state_dict() in it."
        )
    return state


def _weights(path: Path, file: TorchFile, tensors: Mapping[str, Stored]) -> FileTensors:
    weights = FileTensors()
    strided = whole_tensors(path, lambda name: file.array(tensors[name]))
    owners: dict[Stored, str] = {}
    for name, tensor in tensors.items():
        if tensor in owners and 0 not in tensor.shape:
            weights.aliases[name] = owners[tensor]
        else:
            weights.add(name, file.spec(tensor), file.reader(tensor) or strided(name))
            owners[tensor] = name
    return weights


def _number(file: TorchFile, value: Any) -> Any:
    if isinstance(value, Stored) and file.spec(value).size == 1:
        return file.array(value).item()
    return value


def _with_loop_details(saved: SavedModel, file: TorchFile, top: Mapping[Any, Any]) -> SavedModel:
    """What a hand-written loop saved beside its weights. Its epochs keep their own numbers."""
    nested = top.get("metrics")
    entries = {**top, **nested} if isinstance(nested, dict) else top
    numbers = {str(key): _number(file, value) for key, value in entries.items()}
    counts = {key: value for key, value in numbers.items() if type(value) is int and value >= 0}
    return replace(
        saved,
        epoch=counts.get("epoch"),
        step=next((counts[key] for key in _STEP_KEYS if key in counts), None),
        metrics={
            key: value
            for key, value in numbers.items()
            if isinstance(value, float) and key != "epoch" and not _NO_METRIC.search(key)
        },
    )


def _with_lightning_details(saved: SavedModel, path: Path, file: TorchFile) -> SavedModel:
    top = file.contents
    facts = {**saved.blueprint.facts, "version": str(top[_LIGHTNING])}
    # A module that compiles its own parts expects those names back.
    bare = bare_name(top["state_dict"])
    facts["wrapped"] = {bare(key): key for key in top["state_dict"] if bare(key) != key}
    if isinstance(hyperparameters := top.get("hyper_parameters"), dict):
        facts["hyperparameters"] = without_secrets(pack(hyperparameters, file))
        facts["hparams_name"] = pack(top.get("hparams_name"), file)
    elif hyperparameters is not None:
        notice(
            "hyperparameters saved as an object are left out: pass them to load_from_checkpoint."
        )
    # `epoch` counts from 0 during `fit`, but is the number of epochs done after it.
    loop = top.get("loops", {}).get("fit_loop", {})
    started = loop.get("epoch_progress", {}).get("current", {}).get("started")
    epoch = started or ("epoch" in top and top["epoch"] + 1)
    return replace(
        saved,
        blueprint=Blueprint("lightning", {}, facts),
        epoch=epoch or None,
        step=top.get("global_step"),
        metrics=_monitored(path, file),
        unvalidated=_is_between_validations(loop),
    )


def _is_between_validations(loop: Mapping[str, Any]) -> bool:
    """Whether it was saved as a training batch ended, or in an epoch without a validation."""
    trained = loop.get("epoch_loop.batch_progress", {}).get("current", {})
    validated = loop.get("epoch_loop.val_loop.batch_progress", {})
    # Each epoch resets the total, and each validation the current count.
    this_epoch, last = (validated.get(span, {}).get("completed") for span in ("total", "current"))
    return trained.get("processed") != trained.get("completed") or bool(last and not this_epoch)


def _monitored(path: Path, file: TorchFile) -> dict[str, float]:
    """The scores listed for this very file. `current_score` is stale in any other, as last.ckpt."""
    ours = path.absolute().parts[::-1]
    listed = []
    for callback in file.contents.get("callbacks", {}).values():
        if isinstance(callback, dict) and isinstance(callback.get("monitor"), str):
            for name, score in callback.get("best_k_models", {}).items():
                pairs = zip(re.split(r"[/\\]", str(name))[::-1], ours, strict=False)
                shared = [*(theirs == part for theirs, part in pairs), False].index(False)
                listed.append((shared, callback["monitor"], float(_number(file, score))))
    # Two callbacks may each have a best.ckpt, in different folders.
    closest = max((shared for shared, _, _ in listed), default=0)
    return {
        monitor: score if math.isfinite(score) else math.nan  # Lightning lists NaN as infinity
        for shared, monitor, score in listed
        if shared == closest > 0
    }
