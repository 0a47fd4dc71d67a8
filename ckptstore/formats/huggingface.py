"""Hugging Face folders, as the `Trainer` saves them and `from_pretrained` takes them."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ckptstore.blocks import Block, Slice
from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError, some
from ckptstore.formats import safetensors, torch
from ckptstore.formats.base import SavedModel
from ckptstore.formats.reading import explained, joined_shards, read_json, shard_files
from ckptstore.models.files import without_tokens, write_files
from ckptstore.models.torch_state import quantization_facts
from ckptstore.notices import notice
from ckptstore.redaction import holds_secret
from ckptstore.tensors import Tensors

SHARD_BYTES = 5_000_000_000

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
# Configs and vocabularies. Never code, pickles or the state of the training.
_KEPT = re.compile(
    r"(additional_chat_templates/|\d+_\w+/)?(?!trainer_state|.*_results\.json|.*\.index\.json)"
    r"[^/.][^/]*\.(json|txt|model|jinja|spm|tiktoken|codes|tokenizer)"
)
# A vocabulary or a template may hold any word, and a model cannot load without its config.
_MODELS_OWN = re.compile(
    r"((adapter|generation|tokenizer|\w*processor)_)?config\.json|.*(vocab|merges|chat_template).*"
    r"|(tokenizer|added_tokens|special_tokens_map)\.json|.*(?<!\.json)(?<!\.txt)"
)
_LARGEST_SETTINGS = 1 << 20
_BOOKKEEPING = re.compile(r"epoch|step|learning_rate|total_flos|.*_(runtime|per_second|time)")


@contextmanager
def read(path: Path) -> Iterator[SavedModel]:
    source = next((path / name for name in _WEIGHTS if (path / name).is_file()), None)
    if source is None:
        raise CkptError(
            f"{str(path)!r} has none of {', '.join(_WEIGHTS)}. Shards need their index beside them."
        )
    with ExitStack() as stack:
        with explained(source):
            saved = _open_weights(source, stack)
        files = dict(_kept_files(path))
        facts = {"as_saved": True} | quantization_facts(saved.weights.specs, {})
        # The Trainer also trains plain modules, and then saves their state dict alone.
        described = files.keys() & {"config.json", "adapter_config.json"}
        blueprint = Blueprint("transformers" if described else "torch", files, facts)
        yield _with_progress(replace(saved, blueprint=blueprint), path / "trainer_state.json")


def write(path: Path, saved: SavedModel) -> None:
    files = saved.blueprint.files
    write_files(path, files)
    names = _folder_names(saved.weights, saved.blueprint.facts)
    # PEFT reads an adapter from one file only.
    adapter = "adapter_config.json" in files
    shards = [names] if adapter else _shards(saved.weights, names)
    placed: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        stem = "model" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}"
        file = f"{'adapter_model' if adapter else stem}.safetensors"
        safetensors.write(path / file, replace(saved, weights=_Selection(saved.weights, shard)))
        placed |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        size = _Selection(saved.weights, names).nbytes
        index = {"metadata": {"total_size": size}, "weight_map": placed}
        (path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def logged_metrics(entry: Mapping[str, Any]) -> dict[str, Any]:
    """One entry of the Trainer's log, without its counters and timings."""
    if "train_runtime" in entry:  # the summary of the whole training
        return {}
    return {name: value for name, value in entry.items() if not _BOOKKEEPING.fullmatch(name)}


def epoch_under_way(epochs_done: float) -> int:
    """The Trainer counts in fractions: 1.5 is in epoch 2, and 2.0 is that epoch's end."""
    return max(math.ceil(round(epochs_done, 9)), 1)


class _Selection(Tensors):
    """Some of the tensors, each under a name of its own."""

    def __init__(self, source: Tensors, names: Mapping[str, str]) -> None:
        self._source, self.remote = source, source.remote
        self._names = {name: source.aliases.get(old, old) for name, old in names.items()}
        self.specs = {name: source.specs[old] for name, old in self._names.items()}

    def read_into(self, block: Block, out: np.ndarray) -> None:
        self._source.read_into(self._renamed(block), out)

    def _read_all(self, blocks: Sequence[Block]) -> Iterator[np.ndarray]:
        return self._source._read_all([self._renamed(block) for block in blocks])

    def _renamed(self, block: Block) -> Block:
        return [Slice(self._names[name], start, stop) for name, start, stop in block]


def _folder_names(weights: Tensors, facts: Mapping[str, Any]) -> dict[str, str]:
    """Each name to write, with the tensor that it gets. What loading ties again is left out."""
    names = dict(facts.get("pretrained") or {name: name for name in weights})
    owners = {name: weights.aliases.get(old, old) for name, old in names.items()}
    for name, source in facts.get("retied", {}).items():
        if name in names and source in names and owners[name] == owners[source]:
            del names[name]
    return names


def _shards(weights: Tensors, names: Mapping[str, str]) -> list[dict[str, str]]:
    shards: list[dict[str, str]] = [{}]
    room = SHARD_BYTES
    for name, spec in _Selection(weights, names).specs.items():
        if spec.nbytes > room and shards[-1]:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = names[name]
        room -= spec.nbytes
    return shards


def _kept_files(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Scripts save their arguments beside a model, tokens and all, and exports get published."""
    entries = [*folder.glob("*"), *folder.glob("*/*")]
    if parts := sorted(e.parent.name for e in folder.glob("[0-9]*_*/*") if e.name in _WEIGHTS):
        notice(f"leaving out the weights in {some(parts)}: keep those folders, to load a result.")
    for name in filter(_KEPT.fullmatch, sorted(e.relative_to(folder).as_posix() for e in entries)):
        data = (folder / name).read_bytes()
        is_settings = len(data) <= _LARGEST_SETTINGS and not _MODELS_OWN.fullmatch(name)
        if is_settings and holds_secret(data.decode(errors="replace")):
            notice(f"leaving out {name!r}, which seems to hold a password or a token.")
        else:
            yield name, without_tokens(name, data)


def _open_weights(source: Path, stack: ExitStack) -> SavedModel:
    if ".safetensors" in source.name:
        return stack.enter_context(safetensors.read(source))
    if source.suffix == ".bin":
        return stack.enter_context(torch.read(source))
    shards = (stack.enter_context(torch.read(file)).weights for file in shard_files(source))
    return SavedModel(joined_shards(source, shards))


def _with_progress(saved: SavedModel, state_file: Path) -> SavedModel:
    if not state_file.exists():
        return saved
    with explained(state_file):
        state = read_json(state_file)
        step = int(state["global_step"])
        metrics: dict[str, Any] = {}
        # An evaluation at any other step was of other weights.
        for entry in state.get("log_history", ()):
            if entry.get("step") == step:
                metrics |= logged_metrics(entry)
        epoch = epoch_under_way(state["epoch"]) if state.get("epoch") else None
    return replace(saved, epoch=epoch, step=step, metrics=metrics)
