"""A torch state dict as tensors and JSON, for live models and for files. It never imports torch.

These keys of `Blueprint.facts` belong to torch, and each is optional:

structure        state dict key -> a value that is no plain tensor, packed
versions         the state dict's `_metadata`, by which some layers tell how to load
hyperparameters  Lightning's, packed; `hparams_name` is the argument that takes them all
wrapped          in a Lightning file, the keys that `import` shortens, by their short forms
pretrained       name in a Hugging Face folder -> name here, where PEFT makes them differ
retied           the names that `from_pretrained` ties by itself, each with its source
as_saved         true if the tensors are a Hugging Face folder's, not a live model's
custom_class     true if transformers does not have the model's class
folded           true if LoRA's factors were added to the base weights
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Protocol

import numpy as np

from ckptstore.blocks import Spec
from ckptstore.dtypes import dtype_named
from ckptstore.errors import CkptError
from ckptstore.redaction import is_secret

TORCH_NAME = re.compile(
    r"(q?u?int|b?float|complex)\d\w*|bool|per_(tensor|channel)_(affine|symmetric)(_float_qparams)?"
)
QUANTIZED_AS = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}

_QUANTIZED_WEIGHT = re.compile(r"q?weight(_packed)?|.*_blocks")
_QUANTIZER_STATE = re.compile(r"scale|zero|absmax|quant|SCB|g_idx")


@dataclass(frozen=True)
class TorchName:
    """A dtype or a quantization scheme, by its name in the `torch` module."""

    name: str


@dataclass(frozen=True)
class QuantizedTensor:
    """One of torch's own quantized tensors: its integers, and what gives them their meaning."""

    integers: Any
    dtype: str
    parameters: tuple[Any, ...]


class Dialect(Protocol):
    """How tensors appear in a live model, or in a file."""

    def is_tensor(self, value: Any) -> bool: ...

    def neutral(self, value: Any) -> Any:
        """A `TorchName` or `QuantizedTensor` for torch's own types; anything else as it is."""

    def array(self, tensor: Any) -> np.ndarray: ...


def take_apart(state: Mapping[str, Any], dialect: Dialect) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors by name, and facts with all the rest. Nested tensors are named `key#0`, ..."""
    tensors: dict[str, Any] = {}
    structure: dict[str, Any] = {}
    for key, value in state.items():
        if not isinstance(key, str):
            raise CkptError(f"tensor names must be text, and {key!r} is not.")
        if dialect.is_tensor(value):
            tensors[key] = value
            continue

        def keep(tensor: Any, key: str = key, first: int = len(tensors)) -> Any:
            name = f"{key}#{len(tensors) - first}"
            tensors[name] = tensor
            return {"tensor": name}

        structure[key] = _pack(value, dialect, keep)
    versions = getattr(state, "_metadata", None)
    facts = {"structure": structure, "versions": versions and pack(versions, dialect)}
    return tensors, {name: fact for name, fact in facts.items() if fact}


def put_together(
    names: Collection[str],
    facts: Mapping[str, Any],
    tensor: Callable[[str | np.ndarray], Any],
    native: Callable[[Any], Any] = lambda value: value,
) -> dict[str, Any]:
    """The reverse of `take_apart`. `tensor` makes one from its name or from its values."""
    structure = facts.get("structure", {})
    nested = set(tagged("tensor", structure))
    state = {name: tensor(name) for name in names if name not in nested}
    return state | {key: unpack(node, tensor, native) for key, node in structure.items()}


def pack(value: Any, dialect: Dialect) -> Any:
    """A small value as JSON, with any tensors inside it."""

    def inline(tensor: Any) -> Any:
        array = dialect.array(tensor)
        return {"array": [array.dtype.name, list(array.shape), array.tobytes().hex()]}

    return _pack(value, dialect, inline)


def without_secrets(node: Any, name: str = "") -> Any:
    """Packed settings, with each secret marked as an object that is not stored."""
    match node:
        case str() if is_secret("" if node.startswith("--") else name, node):
            return {"object": "secret"}
        case list():
            # In a command line, an option names the word after it.
            names = [x if isinstance(x, str) and x.startswith("-") else name for x in node]
            return list(map(without_secrets, node, [name, *names], strict=False))
        case {"tuple": items}:
            return {"tuple": without_secrets(items, name)}
        case {"dict": items}:
            return {"dict": [[key, without_secrets(item, str(key))] for key, item in items]}
    return node


def unpack(
    node: Any,
    tensor: Callable[[str | np.ndarray], Any],
    native: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """The reverse of `pack`. `native` undoes `Dialect.neutral`."""
    if isinstance(node, list):
        return [unpack(item, tensor, native) for item in node]
    match node:
        case {"tensor": name}:
            return tensor(name)
        case {"array": [dtype, shape, data]}:
            return tensor(np.frombuffer(bytearray.fromhex(data), dtype_named(dtype)).reshape(shape))
        case {"dict": items}:
            return dict(unpack(items, tensor, native))
        case {"tuple": items}:
            return tuple(unpack(items, tensor, native))
        case {"set": items}:
            return set(unpack(items, tensor, native))
        case {"bytes": data}:
            return bytes.fromhex(data)
        case {"torch": name} if TORCH_NAME.fullmatch(name):
            return native(TorchName(name))
        case {"quantized": parts}:
            return native(QuantizedTensor(*unpack(parts, tensor, native)))
        case {"object": kind}:
            # Not left out: a constructor would then take its default, and be wrong in silence.
            return f"<a {kind} that was not stored>"
        case dict():
            raise CkptError(f"the stored model state holds {node}, which is not understood.")
    return node


def tagged(tag: str, node: Any) -> Iterator[Any]:
    """Everything of one kind in a packed value, such as each `object` that could not be kept."""
    if isinstance(node, dict) and node.keys() == {tag}:
        yield node[tag]
    elif isinstance(node, list | dict):
        for item in node.values() if isinstance(node, dict) else node:
            yield from tagged(tag, item)


def quantization_facts(specs: Mapping[str, Spec], facts: Mapping[str, Any]) -> dict[str, Any]:
    """Marks weights in few bits, and the scales without which they mean nothing."""
    scales: dict[str, list[str]] = {}
    for name in specs:
        layer, _, leaf = name.rpartition(".")
        if _QUANTIZER_STATE.search(leaf):
            # bitsandbytes keeps them under the weight's own name.
            scales.setdefault(re.sub(r"\.weight(\.quant_state)?$", "", layer), []).append(name)
    names = list(tagged("tensor", list(tagged("quantized", facts.get("structure")))))
    for name, (_, dtype) in specs.items():
        layer, _, leaf = name.rpartition(".")
        narrow = dtype.kind in "iu" or (layer in scales and dtype.name.startswith("float8"))
        if narrow and _QUANTIZED_WEIGHT.fullmatch(leaf):
            names += [name, *scales.get(layer, ())]
    return {"quantized": sorted(set(names))} if names else {}


def _pack(value: Any, dialect: Dialect, keep: Callable[[Any], Any]) -> Any:
    def each(items: Any) -> list[Any]:
        return [_pack(item, dialect, keep) for item in items]

    if dialect.is_tensor(value):
        return keep(value)
    match value := dialect.neutral(value):
        case None | bool():
            return value
        case np.bool_() | np.integer() | np.floating():
            return value.item()
        case int():
            return int(value)
        case float():
            return float(value)
        case str():
            return str.__str__(value)  # an enum's value, not its name
        case PurePath():
            return str(value)
        case bytes():
            return {"bytes": value.hex()}
        case TorchName(name):
            return {"torch": name}
        case QuantizedTensor(integers, dtype, parameters):
            return {"quantized": each((integers, dtype, parameters))}
        case Mapping():
            return {"dict": [each(item) for item in value.items()]}
        case tuple():
            return {"tuple": each(value)}
        case Set():
            return {"set": sorted(each(value), key=repr)}
        case Sequence():
            return each(value)
    return {"object": getattr(value, "__name__", type(value).__name__)}
