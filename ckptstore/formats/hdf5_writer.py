"""An HDF5 file as a stream of bytes, so that it can be written straight into a zip.

h5py lays out the file in memory with every dataset's space reserved and untouched. The weights
then fill those gaps in order, without passing through HDF5.
"""

import io
from collections import defaultdict
from collections.abc import Callable
from typing import IO, Any

import h5py
import numpy as np

from ckptstore.blocks import by_dtype
from ckptstore.errors import CkptError
from ckptstore.tensors import Tensors, as_bytes

_PAGE = 4096


class Layout:
    """Contiguous datasets named as the tensors are. `annotate` may add groups and attributes."""

    def __init__(self, weights: Tensors, annotate: Callable[[h5py.File], None]) -> None:
        _check_names(weights)
        self._weights, self._skeleton = weights, _SparseFile()
        self._offsets: dict[str, int] = {}
        with h5py.File(self._skeleton, "w") as file:
            self._reserve(file)
            for alias, name in weights.aliases.items():
                file[alias] = file[name]  # a hard link
            annotate(file)
        self.size = self._skeleton.size

    def write(self, out: IO[bytes]) -> None:
        at = 0
        for piece, values in self._weights.pieces():
            if len(values):
                start = self._offsets[piece.name] + piece.start * values.itemsize
                assert start >= at, "HDF5 reserves space in the order of creation"
                out.write(self._skeleton.between(at, start))
                out.write(as_bytes(values))
                at = start + values.nbytes
        out.write(self._skeleton.between(at, self.size))

    def _reserve(self, file: h5py.File) -> None:
        # The low-level calls are several times faster, which shows with thousands of tensors.
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        creation.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        creation.set_obj_track_times(False)
        linking = h5py.h5p.create(h5py.h5p.LINK_CREATE)
        linking.set_create_intermediate_group(True)
        linking.set_char_encoding(h5py.h5t.CSET_UTF8)
        specs, root = self._weights.specs, file.id
        spaces = {
            shape: h5py.h5s.create_simple(shape) for shape in {s.shape for s in specs.values()}
        }
        for dtype, names in by_dtype(specs).items():
            opaque = dtype.isbuiltin == 2  # bfloat16 and float8, marked as Keras marks the former
            kind = h5py.h5t.py_create(np.dtype(f"V{dtype.itemsize}") if opaque else dtype, True)
            for name in names:
                space = spaces[specs[name].shape]
                dataset = h5py.h5d.create(root, name.encode(), kind, space, creation, linking)
                self._offsets[name] = dataset.get_offset()
                if opaque:
                    h5py.Dataset(dataset).attrs["dtype"] = dtype.name


def _check_names(weights: Tensors) -> None:
    groups: set[str] = set()
    for name in weights:
        parts = name.split("/")
        if "" in parts or "." in parts or "\0" in name:
            raise CkptError(f"HDF5 cannot hold the name {name!r}. Export to .safetensors instead.")
        groups.update("/".join(parts[:depth]) for depth in range(1, len(parts)))
    if clash := groups.intersection(weights):
        raise CkptError(
            f"in HDF5, {min(clash)!r} cannot be both a tensor and a group of tensors. "
            "Export to .safetensors instead."
        )


class _SparseFile(io.RawIOBase):
    """A file in memory that keeps only the pages written to."""

    def __init__(self) -> None:
        self.size = self._at = 0
        self._pages: dict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))

    def between(self, start: int, stop: int) -> bytes:
        if stop == start:
            return b""
        first = start // _PAGE
        pages = b"".join(self._pages[page] for page in range(first, -(-stop // _PAGE)))
        return pages[start - first * _PAGE : stop - first * _PAGE]

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def truncate(self, size: int | None = None) -> int:
        self.size = self._at if size is None else size
        return self.size

    def readinto(self, out: Any) -> int:
        view = memoryview(out).cast("B")
        view[:] = self.between(self._at, self._at + len(view))
        self._at += len(view)
        return len(view)

    def write(self, data: Any) -> int:
        rest = bytes(data)
        count = len(rest)
        while rest:
            page, start = divmod(self._at, _PAGE)
            part, rest = rest[: _PAGE - start], rest[_PAGE - start :]
            self._pages[page][start : start + len(part)] = part
            self._at += len(part)
        self.size = max(self.size, self._at)
        return count
