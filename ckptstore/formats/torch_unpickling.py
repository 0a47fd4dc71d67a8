"""What `torch.save` wrote, read without torch and without running anything that a file names.

Each name in the pickle gets a stand-in from this module. Tensors become `Stored` descriptions,
and objects of any other class become inert `Opaque` records.
"""

import codecs
import io
import mmap
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ckptstore.blocks import Spec
from ckptstore.dtypes import dtype_named
from ckptstore.errors import CkptError
from ckptstore.formats import zips
from ckptstore.formats.reading import Reader, Region, open_region
from ckptstore.models.torch_state import QUANTIZED_AS, TORCH_NAME, QuantizedTensor, TorchName

RECIPE_MEMBER = "ckptstore_recipe.json"
STORAGES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
    "qint8": "QInt8Storage",
    "quint8": "QUInt8Storage",
    "qint32": "QInt32Storage",
}
_STORAGE_DTYPES = {name: dtype for dtype, name in STORAGES.items()} | {"UntypedStorage": "uint8"}
_LEGACY_START = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_LARGEST_EXPANDED = 64 << 20


@dataclass(frozen=True)
class Stored:
    """A tensor in the file. Two that are equal are one tensor under two names."""

    storage: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Opaque:
    """Stands for an object whose class is never imported."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def __call__(self, *arguments: Any) -> Opaque:
        return self

    append = extend = add = __call__


@dataclass
class TorchFile:
    """An open file. It is also the `Dialect` in which its tensors appear."""

    contents: Any
    place: Callable[[str], tuple[Region, int, int]]
    """Where a storage is: its region, start and length."""
    swapped: bool = False
    recipe: bytes = b"null"

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Stored)

    def neutral(self, value: Any) -> Any:
        return value

    def spec(self, tensor: Stored) -> Spec:
        return Spec(tensor.shape, dtype_named(tensor.dtype))

    def array(self, tensor: Stored) -> np.ndarray:
        """The tensor with its strides, in memory."""
        dtype, (span, read) = self.spec(tensor).dtype, self._span(tensor)
        flat = np.empty(span, dtype)
        read(0, flat)
        return np.ndarray(
            tensor.shape, dtype, flat, 0, [s * dtype.itemsize for s in tensor.strides]
        )

    def reader(self, tensor: Stored) -> Reader | None:
        """Reads any part of the tensor, if its elements lie in C order. Its claims are checked."""
        read, step = self._span(tensor)[1], 1
        for extent, stride in zip(tensor.shape[::-1], tensor.strides[::-1], strict=True):
            if extent > 1 and stride != step:
                return None
            step *= extent
        return read

    def _span(self, tensor: Stored) -> tuple[int, Reader]:
        if not all(
            type(n) is int and n >= 0 for n in (tensor.offset, *tensor.shape, *tensor.strides)
        ):
            raise ValueError(
                f"it claims a tensor of shape {tensor.shape}, strides {tensor.strides}"
            )
        spec = self.spec(tensor)
        region, start, length = self.place(tensor.storage)
        steps = zip(tensor.shape, tensor.strides, strict=True)
        span = spec.size and 1 + sum((extent - 1) * stride for extent, stride in steps)
        offset = span and tensor.offset * spec.dtype.itemsize
        # `expand` makes a tensor larger than its storage, but no real one by much.
        if offset + span * spec.dtype.itemsize > length or spec.nbytes > length + _LARGEST_EXPANDED:
            raise ValueError(f"it claims a tensor of {spec} in a storage of {length:,} bytes")
        return span, region.reader(start + offset, Spec((span,), spec.dtype), self.swapped)


@contextmanager
def open_torch(path: Path) -> Iterator[TorchFile]:
    with open_region(path) as region:
        start = region.read(0, min(region.size, len(_LEGACY_START)))
        if start == _LEGACY_START:
            yield _legacy(region)
        elif start.startswith(b"PK"):
            with zips.reading(path) as archive:
                yield _zipped(archive)
        else:
            raise ValueError("it is not a file that torch.save wrote")


class _Unsummed(zips.Member):
    """torch can be told to write no checksums."""

    def check(self) -> None: ...


def _zipped(archive: zips.Archive) -> TorchFile:
    members = {info.filename.partition("/")[2]: info for info in archive.contents.infolist()}
    if "constants.pkl" in members:
        raise CkptError(
            f"{str(archive.region.path)!r} is a TorchScript program. "
            "Load it with torch.jit.load, and save its state_dict() instead."
        )
    regions = {name: _member(archive, info) for name, info in members.items()}

    def whole(name: str, default: bytes | None = None) -> bytes:
        if default is not None and name not in regions:
            return default
        regions[name].check()
        return regions[name].read(0, regions[name].size)

    return TorchFile(
        _Unpickler(io.BytesIO(whole("data.pkl"))).load(),
        lambda key: (regions[f"data/{key}"], 0, regions[f"data/{key}"].size),
        whole("byteorder", b"little") == b"big",
        whole(RECIPE_MEMBER, b"null"),
    )


def _member(archive: zips.Archive, info: zipfile.ZipInfo) -> Region:
    return (zips.Member if info.CRC or info.compress_type else _Unsummed)(archive, info)


def _legacy(region: Region) -> TorchFile:
    """Before torch 1.6: five pickles, then each storage after a count of its elements."""
    with (
        region.path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view,
    ):
        for _ in range(3):  # magic number, protocol and platform
            _Unpickler(view).load()
        unpickler = _Unpickler(view)
        contents, keys, at = unpickler.load(), _Unpickler(view).load(), view.tell()
    places = {}
    for key in keys:
        count = int.from_bytes(region.read(at, 8), "little")
        length = count * dtype_named(unpickler.dtypes[key]).itemsize
        places[key], at = (region, at + 8, length), at + 8 + length
    return TorchFile(contents, places.__getitem__)


class _Unpickler(pickle.Unpickler):
    """For the next pickle of a stream, whose lengths and memo indices are checked first."""

    def __init__(self, stream: Any) -> None:
        start = stream.tell()
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if opcode.name.endswith("PUT") and int(argument or 0) > count:
                raise ValueError("its pickle is damaged")
        length = stream.tell() - start
        stream.seek(start)
        super().__init__(io.BytesIO(stream.read(length)), encoding="utf-8")
        self.dtypes: dict[str, str] = {}

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":  # the legacy format notes each module's source this way
            return saved[1]
        if not isinstance(saved[1], TorchName) or any(saved[5:]):
            raise ValueError("it holds a kind of storage that cannot be read")
        self.dtypes[saved[2]] = QUANTIZED_AS.get(saved[1].name, saved[1].name)
        return saved[2], saved[1].name

    def find_class(self, module: str, name: str) -> Any:
        """Always a new or an immutable object, since a pickle can set attributes on it."""
        if module in ("torch", "torch.storage", "torch.cuda") and name in _STORAGE_DTYPES:
            return TorchName(_STORAGE_DTYPES[name])
        if module == "torch" and TORCH_NAME.fullmatch(name):
            return TorchName(name)
        if name in ("OrderedDict", "AttributeDict"):
            return OrderedDict
        if stand_in := _STAND_INS.get(name):
            return partial(stand_in)
        return type(name, (Opaque,), {})


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Stored:
    key, dtype = storage
    # The third version has the dtype here, and a conjugated or negated view has flags.
    dtype = next((extra.name for extra in rest if isinstance(extra, TorchName)), dtype)
    if any(isinstance(extra, dict) and any(extra.values()) for extra in rest):
        raise ValueError("it holds a conjugated or negated view; resolve that before saving")
    return Stored(key, QUANTIZED_AS.get(dtype, dtype), offset, tuple(shape), tuple(strides))


def _quantized(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> QuantizedTensor:
    return QuantizedTensor(_tensor(storage, offset, shape, strides), storage[1], rest[0])


def _number(dtype: Any, data: bytes) -> Any:
    kind = dtype.arguments[0]
    return np.frombuffer(data, kind)[0].item() if kind[0] in "biuf" else dtype


_STAND_INS: Mapping[str, Callable[..., Any]] = {
    "_rebuild_tensor": _tensor,
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_tensor_v3": _tensor,
    "_rebuild_qtensor": _quantized,
    "_rebuild_parameter": lambda data, *_: data,
    "_rebuild_parameter_with_state": lambda data, *_: data,
    "_rebuild_from_type_v2": lambda rebuild, _kind, arguments, _state: rebuild(*arguments),
    "scalar": _number,
    "encode": lambda text, _: codecs.latin_1_encode(text)[0],  # how protocol 2 writes bytes
    "bytes": lambda: b"",
    "set": lambda items=(): set(items),
    "defaultdict": lambda *_: {},
    "Size": lambda sizes: tuple(sizes),
    "PosixPath": lambda *parts: str(Path(*parts)),
}
