"""`.npz`: a zip of `.npy` files.

Its comments, which NumPy passes over, hold what `.npy` cannot: the recipe on the archive, and on
a member its tie and a type that NumPy lacks. NumPy loads such a type as raw bytes, `V2` or `V1`.
"""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from ckptstore.blocks import Slice, Spec
from ckptstore.dtypes import dtype_named, storable
from ckptstore.errors import CkptError
from ckptstore.formats import zips
from ckptstore.formats.base import RECIPE_KEY, SavedModel
from ckptstore.formats.reading import FileTensors, whole_tensors
from ckptstore.tensors import as_bytes

_LONGEST_COMMENT = 65535


def write(path: Path, saved: SavedModel) -> None:
    weights = saved.weights
    if strange := [name for name in weights if "\0" in name]:
        raise CkptError(f".npz cannot hold the name {strange[0]!r}. Export to .safetensors.")
    with zips.writing(path) as archive:
        for name, pieces in groupby(weights.pieces(), lambda pair: pair[0].name):
            _write_array(archive, name, weights.specs[name], pieces, {})
        for alias, name in weights.aliases.items():
            _write_array(archive, alias, weights.specs[name], weights.pieces([name]), {"tie": name})
        comment = json.dumps({RECIPE_KEY: saved.recipe}, default=str).encode()
        if saved.recipe is not None and len(comment) <= _LONGEST_COMMENT:
            archive.comment = comment


def _write_array(
    archive: ZipFile,
    name: str,
    spec: Spec,
    pieces: Iterable[tuple[Slice, np.ndarray]],
    notes: dict[str, str],
) -> None:
    descr = spec.dtype.str
    if spec.dtype.isbuiltin == 2:  # added by ml_dtypes
        descr, notes = f"|V{spec.dtype.itemsize}", notes | {"dtype": spec.dtype.name}
    header = io.BytesIO()
    npy.write_array_header_1_0(
        header, {"descr": descr, "fortran_order": False, "shape": spec.shape}
    )
    comment = json.dumps(notes).encode() if notes else b""
    with zips.create(archive, f"{name}.npy", header.tell() + spec.nbytes, comment) as member:
        member.write(header.getvalue())
        for _, values in pieces:
            member.write(as_bytes(values))


@contextmanager
def read(path: Path) -> Iterator[SavedModel]:
    with zips.reading(path) as archive:

        def load(member: str) -> np.ndarray:
            with archive.contents.open(member) as stream:
                array = npy.read_array(stream, allow_pickle=False)
            dtype = weights.specs[member.removesuffix(".npy")].dtype
            return array.view(dtype) if array.dtype.kind == "V" else array

        weights, ties, whole = FileTensors(), {}, whole_tensors(path, load)
        for info in archive.contents.infolist():
            if not info.filename.endswith(".npy"):
                continue
            name, notes = info.filename.removesuffix(".npy"), _notes(info.comment)
            with archive.contents.open(info) as stream:
                first = npy.read_magic(stream) == (1, 0)
                read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
                shape, fortran_order, dtype = read_header(stream)
                offset = stream.tell()
            if dtype.kind == "V" and not dtype.names and (dtype.itemsize == 2 or "dtype" in notes):
                dtype = dtype_named(notes.get("dtype", "bfloat16"))
            spec = Spec(shape, storable(name, dtype))
            in_place = zips.Member(archive, info).reader(offset, spec, not dtype.isnative)
            weights.add(name, spec, whole(info.filename) if fortran_order else in_place)
            if "tie" in notes:
                ties[name] = notes["tie"]
        for alias, name in ties.items():
            weights.tie(alias, name)
        yield SavedModel(weights, recipe=_notes(archive.contents.comment).get(RECIPE_KEY))


def _notes(comment: bytes) -> dict[str, Any]:
    with suppress(ValueError):  # another program's comment
        if comment.startswith(b"{"):
            return json.loads(comment)
    return {}
