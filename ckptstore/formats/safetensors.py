"""`.safetensors`: a JSON header, then every tensor's bytes end to end."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptstore.blocks import Spec, by_dtype, split
from ckptstore.blueprint import Blueprint
from ckptstore.dtypes import dtype_named
from ckptstore.errors import CkptError
from ckptstore.formats.base import RECIPE_KEY, SavedModel
from ckptstore.formats.reading import (
    FileTensors,
    Region,
    explained,
    joined_shards,
    open_region,
    shard_files,
)
from ckptstore.new_files import new_file
from ckptstore.tensors import as_bytes

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _DTYPES.items()}
_METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000  # the format's own limit


def write(path: Path, saved: SavedModel) -> None:
    """The format cannot share bytes, so a tied tensor is written under each of its names."""
    weights = saved.weights
    if _METADATA in weights:
        raise CkptError(f"safetensors reserves the name {_METADATA!r}. Export to .npz instead.")
    metadata = dict(weights.aliases)
    if saved.blueprint.framework in ("torch", "lightning", "transformers"):
        metadata["format"] = "pt"
    if saved.recipe is not None:
        metadata[RECIPE_KEY] = json.dumps(saved.recipe, default=str)
    header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    specs = {**weights.specs, **{a: weights.specs[name] for a, name in weights.aliases.items()}}
    starts: dict[str, int] = {}
    end = 0
    for dtype, names in by_dtype(specs).items():
        if (code := _CODES.get(dtype.name)) is None:
            raise CkptError(
                f"safetensors cannot hold {dtype.name}, the type of {names[0]!r}. "
                "Export to .npz instead."
            )
        for name in names:
            starts[name], end = end, end + specs[name].nbytes
            offsets = (starts[name], end)
            header[name] = {"dtype": code, "shape": specs[name].shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    copies: dict[str, list[int]] = {}
    for alias, name in weights.aliases.items():
        copies.setdefault(name, []).append(starts[alias])

    with new_file(path) as file:
        base = file.write(len(text).to_bytes(8, "little") + text)
        for block, values in weights.blocks():
            file.seek(base + starts[block[0].name] + block[0].start * values.itemsize)
            file.write(as_bytes(values))
            for piece, part in split(block, values) if copies else ():
                for start in copies.get(piece.name, ()):
                    file.seek(base + start + piece.start * values.itemsize)
                    file.write(as_bytes(part))


@contextmanager
def read(path: Path) -> Iterator[SavedModel]:
    """One file, or a sharded set by its `.safetensors.index.json`."""
    if not path.name.lower().endswith(".json"):
        with open_region(path) as region:
            yield _parse(region)
        return
    with ExitStack() as stack:
        shards = [stack.enter_context(_read_shard(file)) for file in shard_files(path)]
        weights = joined_shards(path, (shard.weights for shard in shards))
        yield replace(shards[0], weights=weights)


@contextmanager
def _read_shard(path: Path) -> Iterator[SavedModel]:
    with open_region(path) as region:
        with explained(path):
            saved = _parse(region)
        yield saved


def _parse(region: Region) -> SavedModel:
    length = int.from_bytes(region.read(0, 8), "little")
    if length > _LARGEST_HEADER:
        raise ValueError("it does not start as a safetensors file does")
    header = json.loads(region.read(8, length))
    metadata = header.pop(_METADATA, None) or {}
    weights = FileTensors()
    end = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPES:
            raise CkptError(
                f"tensor {name!r} of {str(region.path)!r} has the type {entry['dtype']}, which "
                "cannot be stored. Convert it to a type of 8 bits or more."
            )
        spec = Spec(tuple(entry["shape"]), dtype_named(_DTYPES[entry["dtype"]]))
        weights.add(name, spec, region.reader(8 + length + end, spec))
        if entry["data_offsets"] != [end, end + spec.nbytes]:
            raise ValueError(f"the offsets of {name!r} do not fit its shape and its neighbours")
        end += spec.nbytes
    for alias, name in metadata.items():  # as `safetensors.torch.save_model` notes ties
        if alias != "format":
            weights.tie(alias, name)
    blueprint = Blueprint("torch" if metadata.get("format") == "pt" else "numpy")
    return SavedModel(weights, blueprint, json.loads(metadata.get(RECIPE_KEY, "null")))
