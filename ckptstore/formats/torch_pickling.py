"""Writing what `torch.load` reads, streamed and without torch: a zip of a pickle and storages."""

import json
import pickle
import struct
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np

from ckptstore.blocks import Spec
from ckptstore.errors import CkptError
from ckptstore.formats import zips
from ckptstore.formats.torch_unpickling import RECIPE_MEMBER, STORAGES
from ckptstore.models.torch_state import QuantizedTensor, TorchName
from ckptstore.tensors import Tensors, as_bytes

_ALIGNMENT = 64  # so that `torch.load(mmap=True)` gives aligned tensors
_ZIP64_FIELD = 20


@dataclass(frozen=True)
class _Storage:
    key: int
    spec: Spec


@dataclass(frozen=True)
class StateDict:
    """An `OrderedDict` with the `_metadata` that torch hangs on it."""

    items: Mapping[str, Any]
    versions: Any


class TorchWriter:
    """Hands out a stand-in for each tensor, then writes a value that holds those stand-ins."""

    def __init__(self, weights: Tensors) -> None:
        self._weights = weights
        self._storages = {n: _Storage(i, s) for i, (n, s) in enumerate(weights.specs.items())}
        self._loose: list[tuple[_Storage, np.ndarray]] = []

    def tensor(self, source: str | np.ndarray) -> _Storage:
        """Tied names get one storage, and so are tied again once loaded."""
        if isinstance(source, str):
            return self._storages[self._weights.aliases.get(source, source)]
        storage = _Storage(len(self._storages) + len(self._loose), Spec(source.shape, source.dtype))
        self._loose.append((storage, source))
        return storage

    def write(self, path: Path, value: Any, recipe: Mapping[str, Any] | None) -> None:
        pickled = b"".join((pickle.PROTO, b"\x02", *_opcodes(value), pickle.STOP))
        small = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
        small |= {f"data/{storage.key}": array.tobytes() for storage, array in self._loose}
        if recipe is not None:
            small[RECIPE_MEMBER] = json.dumps(recipe, default=str).encode()
        with zips.writing(path) as archive:
            for name, data in small.items():
                with _create(archive, name) as member:
                    member.write(data)
            for name, pieces in groupby(self._weights.pieces(), lambda item: item[0].name):
                with _create(archive, f"data/{self._storages[name].key}") as member:
                    for _, values in pieces:
                        member.write(as_bytes(values))


def _create(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    info = zipfile.ZipInfo(f"archive/{name}")
    padding = -(archive.start_dir + 30 + len(info.filename) + 4 + _ZIP64_FIELD) % _ALIGNMENT
    info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    return archive.open(info, "w", force_zip64=True)


def _opcodes(value: Any) -> Iterator[bytes]:
    """Python's pickler insists on importing what it names. These are all `weights_only` takes."""
    match value:
        case None:
            yield pickle.NONE
        case bool():
            yield pickle.NEWTRUE if value else pickle.NEWFALSE
        case int() | float():
            yield pickle.dumps(value, protocol=2)[2:-1]
        case str():
            text = value.encode(errors="surrogatepass")
            yield pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        case bytes():
            yield from _call("_codecs", "encode", value.decode("latin1"), "latin1")
        case tuple():
            yield from _marked(value, pickle.TUPLE)
        case list():
            yield pickle.EMPTY_LIST
            yield from _marked(value, pickle.APPENDS)
        case set():
            yield from _call("builtins", "set", list(value))
        case dict():
            yield pickle.EMPTY_DICT
            yield from _items(value)
        case StateDict(items, versions):
            yield from _call("collections", "OrderedDict")
            yield from _items(items)
            if versions:
                yield from (*_opcodes({"_metadata": versions}), pickle.BUILD)
        case TorchName(name):
            yield _global("torch", name)
        case QuantizedTensor(integers, dtype, parameters):
            yield from _tensor(integers, "_rebuild_qtensor", dtype, (parameters, False, _HOOKS))
        case _Storage(_, Spec(_, dtype)) if dtype.name in STORAGES:
            yield from _tensor(value, "_rebuild_tensor_v2", dtype.name, (False, _HOOKS))
        case _Storage(_, Spec(_, dtype)) if _torch_has(dtype):
            rest = (False, _HOOKS, TorchName(dtype.name))
            yield from _tensor(value, "_rebuild_tensor_v3", None, rest)
        case _:
            raise CkptError(f"torch has no type for {value.spec} tensors. Export to .npz instead.")


_HOOKS = StateDict({}, None)


def _torch_has(dtype: np.dtype) -> bool:
    floats = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    return dtype.kind == "u" or dtype.name in [f"float8_{kind}" for kind in floats]


def _tensor(storage: _Storage, rebuild: str, dtype: str | None, rest: Any) -> Iterator[bytes]:
    """Newer types have no storage class of their own, and lie in one of bytes."""
    spec = storage.spec
    strides = [1]
    for extent in spec.shape[:0:-1]:
        strides.insert(0, strides[0] * max(extent, 1))
    yield from (_global("torch._utils", rebuild), pickle.MARK, pickle.MARK, *_opcodes("storage"))
    yield _global("torch", STORAGES[dtype]) if dtype else _global("torch.storage", "UntypedStorage")
    for item in (str(storage.key), "cpu", spec.size if dtype else spec.nbytes):
        yield from _opcodes(item)
    yield pickle.TUPLE + pickle.BINPERSID
    for argument in (0, tuple(map(int, spec.shape)), tuple(strides[: len(spec.shape)]), *rest):
        yield from _opcodes(argument)
    yield pickle.TUPLE + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _call(module: str, name: str, *arguments: Any) -> Iterator[bytes]:
    yield from (_global(module, name), *_opcodes(arguments), pickle.REDUCE)


def _items(mapping: Mapping[Any, Any]) -> Iterator[bytes]:
    return _marked([part for item in mapping.items() for part in item], pickle.SETITEMS)


def _marked(items: Any, closing: bytes) -> Iterator[bytes]:
    yield pickle.MARK
    for item in items:
        yield from _opcodes(item)
    yield closing
