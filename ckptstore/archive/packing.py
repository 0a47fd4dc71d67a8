"""Writing one pack: of plain values, of compressed differences, or of another pack's chunks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ckptstore.archive import compression
from ckptstore.archive.documents import seal
from ckptstore.archive.packs import Pack, Packed, Shelf
from ckptstore.archive.shards import Shards
from ckptstore.archive.storage import DOCUMENT
from ckptstore.errors import DamageError
from ckptstore.tensors import Digester, Tensors, as_bytes


@dataclass(frozen=True)
class Original:
    """What spares work when the tensors being written are in a store already."""

    before: Tensors | None = None
    """The checkpoint before, where it reads faster than its new chain does."""
    sound_packs: Sequence[Pack] = ()
    """Those of the tensors' own packs that are compressed, and have been held to their digests."""


def write_pack(
    shelf: Shelf,
    name: str,
    tensors: Tensors,
    names: Sequence[str],
    *,
    compress: bool = False,
    base: Packed | None = None,
    original: Original | None = None,
) -> Pack:
    """Write tensors of one dtype, and sync all but the pack's entry in the shelf's folder.

    With `base`, store differences from it.
    """
    folder, original = f"{shelf.folder}/{name}", original or Original()
    twins = (p for p in original.sound_packs if compress and _is_twin(p, tensors, names, base))
    shards = None
    with suppress(DamageError):  # moved or pruned meanwhile, which `tensors` can follow
        if twin := next(twins, None):
            shards, digests = twin.shards.copied(shelf.storage, folder), tensors.digests(names)
    if shards is None:
        subtracted = None if base is None else original.before or base
        shards, digests = _encoded(shelf, folder, tensors, names, compress, subtracted)
    document = seal(folder, _attributes(tensors, names, digests, shards, base), **shards.metadata())
    shelf.storage.put(f"{folder}/{DOCUMENT}", [document])
    shelf.storage.sync(folder)
    return shelf.hold(Pack(shelf, name, document))


def _is_twin(pack: Pack, tensors: Tensors, names: Sequence[str], base: Packed | None) -> bool:
    """Whether the pack holds the very numbers that would be compressed."""
    if list(pack.layout.specs) != list(names):
        return False
    if Packed([pack]).digests() != tensors.digests(names):
        return False
    if pack.base is None or base is None:
        return pack.base is base
    return pack.base.digests(names) == base.digests(names)


def _encoded(
    shelf: Shelf,
    folder: str,
    tensors: Tensors,
    names: Sequence[str],
    compress: bool,
    subtracted: Tensors | None,
) -> tuple[Shards, dict[str, str]]:
    stored = _stored_dtype(tensors.specs[names[0]].dtype, compress)
    digester = Digester(tensors.specs)

    def stream() -> Iterator[memoryview]:
        for block, values in tensors.blocks(names):
            digester.add(block, values)
            if subtracted is not None:
                values = values.view(stored) - subtracted.read(block).view(stored)
            yield as_bytes(values)

    nbytes = sum(tensors.specs[tensor].nbytes for tensor in names)
    encode = partial(compression.encode, are_differences=subtracted is not None)
    shards = Shards.write(
        shelf.storage, folder, stored, nbytes, stream(), encode if compress else None
    )
    return shards, digester.digests


def _attributes(
    tensors: Tensors,
    names: Sequence[str],
    digests: Mapping[str, str],
    shards: Shards,
    base: Packed | None,
) -> dict[str, Any]:
    positions = {tensor: position for position, tensor in enumerate(tensors.specs)}
    attributes: dict[str, Any] = {
        "dtype": tensors.specs[names[0]].dtype.name,
        "names": names,
        "shapes": [tensors.specs[tensor].shape for tensor in names],
        "positions": [positions[tensor] for tensor in names],
        "digests": "".join(digests[tensor] for tensor in names),
        **shards.attributes(),
    }
    if base is not None:
        attributes["base"] = [pack.ref for pack in base.packs]
        attributes["depth"] = 1 + max(pack.depth for pack in base.packs)
    return attributes


def _stored_dtype(dtype: np.dtype, compress: bool) -> np.dtype:
    """The type that zarr sees: the true one if zarr has it, else whole numbers of the same bits."""
    word = min(dtype.itemsize // (2 if dtype.kind == "c" else 1), 8)
    if compress:
        return np.dtype(f"i{word}")
    known = re.fullmatch(r"bool|u?int\d+|float(16|32|64)|complex(64|128)", dtype.name)
    return dtype if known else np.dtype(f"u{word}")
