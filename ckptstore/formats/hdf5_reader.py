"""Datasets of an HDF5 file as tensors, never following anything that leads out of the file."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import h5py
import numpy as np

from ckptstore.blocks import Spec
from ckptstore.dtypes import dtype_named, storable
from ckptstore.errors import CkptError
from ckptstore.formats.reading import MAX_EXPANSION, FileTensors, Reader, Region, explained


class Hdf5:
    """An open file and its datasets by path."""

    def __init__(self, region: Region, file: h5py.File) -> None:
        self.region, self.file = region, file
        self.datasets: dict[str, h5py.h5d.DatasetID] = {}
        links: list[tuple[bytes, int]] = []
        file.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
        for name, kind in links:
            if kind != h5py.h5l.TYPE_HARD:
                raise self._outside(name.decode())
            if isinstance(found := h5py.h5o.open(file.id, name), h5py.h5d.DatasetID):
                self.datasets[name.decode()] = found

    def tensors(self, paths: Mapping[str, str]) -> FileTensors:
        """The datasets at these paths, by the names given. Hard links to one dataset are ties."""
        weights = FileTensors()
        first: dict[h5py.h5d.DatasetID, str] = {}
        for name, path in paths.items():
            dataset = self.datasets[path]
            if (owner := first.setdefault(dataset, name)) != name:
                weights.aliases[name] = owner
            else:
                weights.add(name, *self._open(path, dataset))
        return weights

    def _open(self, path: str, dataset: h5py.h5d.DatasetID) -> tuple[Spec, Reader]:
        creation = dataset.get_create_plist()
        if creation.get_external_count() or creation.get_layout() == h5py.h5d.VIRTUAL:
            raise self._outside(path)
        dtype = dataset.dtype
        if dtype.kind == "V" and (marked := h5py.Dataset(dataset).attrs.get("dtype")):
            dtype = dtype_named(text(marked))
        spec = Spec(dataset.shape, storable(path, dtype))
        stored = dataset.get_storage_size()
        expansion = MAX_EXPANSION if creation.get_nfilters() else 1
        if stored > self.region.size or spec.nbytes > stored * expansion:
            raise ValueError(f"{path!r} claims {spec.nbytes:,} bytes that the file does not hold")
        if stored == spec.nbytes and (offset := dataset.get_offset()) is not None:
            return spec, self.region.reader(offset, spec, not dtype.isnative)
        return spec, partial(self._read_rows, h5py.Dataset(dataset))

    def _read_rows(self, dataset: h5py.Dataset, start: int, out: np.ndarray) -> None:
        """For chunked and compressed datasets, which only HDF5 can decode."""
        with explained(self.region.path):
            self.region.check()
            row = dataset.size // len(dataset) if dataset.shape else 1
            rows = slice(start // row, -(-(start + len(out)) // row)) if dataset.shape else ...
            values = dataset[rows].reshape(-1)[start % row :][: len(out)]
            out[:] = values.view(out.dtype) if values.dtype.kind == "V" else values

    def _outside(self, path: str) -> CkptError:
        return CkptError(
            f"in {str(self.region.path)!r}, {path!r} is a link or keeps its data in another file, "
            "which is never followed. Save the model again as one file."
        )


@contextmanager
def open_hdf5(region: Region) -> Iterator[Hdf5]:
    with explained(region.path):
        file = h5py.File(_Cursor(region), "r")
    with file:
        with explained(region.path):
            opened = Hdf5(region, file)
        yield opened


def text(attribute: Any) -> str:
    """A string attribute, which h5py gives as text or bytes according to who wrote it."""
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


class _Cursor(io.RawIOBase):
    """A region as a file. Through one, HDF5 takes no lock that a training script could meet."""

    def __init__(self, region: Region) -> None:
        self._region, self._at = region, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._region.size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def readinto(self, out: Any) -> int:
        view = memoryview(out).cast("B")[: max(0, self._region.size - self._at)]
        self._region.fill(self._at, view)
        self._at += len(view)
        return len(view)
