"""The user's data, in whatever form it comes, as batches of NumPy arrays in a fixed order."""

import operator
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from os import PathLike, fspath
from typing import Any

import numpy as np

from ckptstore.batches import (
    Batch,
    as_batch,
    collated,
    from_flat,
    in_memory,
    is_flat,
    join,
    streamed_batch,
)
from ckptstore.errors import CkptError, StorageError, some
from ckptstore.functions import load_function
from ckptstore.models import Inputs
from ckptstore.notices import without_repeats
from ckptstore.samples import identity_of, sample_hashes
from ckptstore.tensors import Arrays, Tensors

_TEXT = ":text"  # marks strings, which are stored as their code points
_VALUES_A_BATCH = 1 << 19
_USUAL_ROWS, _MOST_ROWS = 256, 2048
_WORK_A_BATCH = 1 << 30  # rows times bytes of weights. With less, calling the model costs most
_USUAL_TYPES = ("float32", "float64", "int32", "int64", "uint8")
_INFINITE = -1  # tf.data's cardinality
# Past these, a data set that has outrun any length that it gave is taken to be endless.
_MOST_BATCHES = 100_000
_MOST_BYTES = 8 << 30


class Data:
    """Inputs, with any labels and sample weights. Every pass gives the same samples in order."""

    def __init__(self, batches: Sequence[Batch], streamed: bool = False) -> None:
        self._batches, self._streamed = [b for b in batches if b.size], streamed
        if not self._batches:
            raise CkptError("the data holds no samples. A generator can be read only once.")

    def __len__(self) -> int:
        return sum(batch.size for batch in self._batches)

    def inputs(self, batch_size: int | None = None) -> Iterator[Inputs]:
        return (batch.x for batch in self.batches(batch_size))

    def batches(self, batch_size: int | None = None, model_bytes: int = 0) -> Iterator[Batch]:
        """Without a size, a data set keeps its own. A small model takes more rows at a time."""
        if batch_size is not None and batch_size < 1:
            raise CkptError(f"the batch size must be 1 or more, not {batch_size}.")
        most = _USUAL_ROWS
        if model_bytes:
            most = max(most, min(_MOST_ROWS, _WORK_A_BATCH // model_bytes, len(self) // 128))
        for batch in self._batches:
            size = batch_size or (batch.size if self._streamed else _natural_size(batch, most))
            for start in range(0, batch.size, size):
                yield batch.rows(slice(start, start + size))

    @property
    def has_labels(self) -> bool:
        return self._batches[0].y is not None

    def targets(self) -> Batch:
        """Every label and sample weight, without the inputs."""
        return join([batch._replace(x=None) for batch in self._batches])

    def tensors(self) -> Tensors:
        """The arrays under the names that they would have in an `.npz`."""
        flat = join(self._batches).flat()
        return Arrays(dict(map(_encoded, flat, flat.values(), strict=True)), {})

    @property
    def order(self) -> np.ndarray | slice:
        """Puts samples in an order that a data set's reshuffling does not change."""
        return self._by_content[0] if self._streamed else slice(None)

    @cached_property
    def digest(self) -> str:
        """A hash of the inputs, taken in `order`."""
        if self._streamed:
            return self._by_content[1]
        arrays = Batch(self._batches[0].x).flat()
        return Arrays(dict(map(_encoded, arrays, arrays.values(), strict=True)), {}).fingerprint()

    @property
    def identity(self) -> str:
        """A hash of the inputs, whatever their order."""
        return self._by_content[1]

    def identities(self) -> Iterator[str]:
        """`identity`, then what it would be in each of the other usual number types."""
        yield self.identity
        for dtype in _USUAL_TYPES:
            recast = (Batch(batch.x).map(partial(_recast, dtype)) for batch in self._batches)
            yield identity_of(np.concatenate(list(map(sample_hashes, recast))))

    @cached_property
    def _by_content(self) -> tuple[np.ndarray, str]:
        hashes = np.concatenate([sample_hashes(batch) for batch in self._batches])
        return np.argsort(hashes, kind="stable"), identity_of(hashes)


def open_data(source: Any) -> Data:
    """Read an `.npz`, an `.npy`, `file.py:function`, arrays, or a data set of batches.

    As in Keras, a tuple is `(x, y)` or `(x, y, sample_weight)`, and a list or dict is several
    inputs. A data set is read once, x and y together, into a temporary file.
    """
    if isinstance(source, Data):
        return source
    if isinstance(source, str | PathLike):
        return _open_path(fspath(source))
    if isinstance(source, Tensors):
        arrays = source.load()
        return Data([from_flat(dict(map(_decoded, arrays, arrays.values(), strict=True)))])
    if in_memory(source):
        return Data([as_batch(source)])
    if isinstance(source, Iterable) or hasattr(source, "__getitem__"):
        with without_repeats():
            return Data(_spooled(_read(source)), streamed=True)
    if callable(source):
        return open_data(source())
    raise CkptError(
        f"expected arrays, a data set, a file or file.py:function, not {type(source).__name__}."
    )


def _open_path(path: str) -> Data:
    if re.search(r"\.py(:[^/\\]*)?$", path):
        return open_data(load_function(path)())
    if not path.endswith((".npz", ".npy")):
        raise CkptError(f"data is an .npz, an .npy or file.py:function, and {path!r} is none.")
    try:
        if path.endswith(".npy"):
            return Data([as_batch(np.load(path, mmap_mode="r"))])
        with open(path, "rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            arrays = dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise CkptError(f"cannot read arrays from {path}: {error}") from error
    if not is_flat(arrays):
        raise CkptError(
            f"{path} holds {some(arrays) or 'nothing'}. Expected x and y (x_0, x_1 or x_NAME for "
            "several inputs, the same for y) and perhaps sample_weight."
        )
    return Data([from_flat(arrays)])


def _read(dataset: Any) -> Iterator[Batch]:
    count = getattr(dataset, "num_batches", 0)  # a PyDataset's own iterator may never end
    if count is None or (hasattr(dataset, "cardinality") and dataset.cardinality() == _INFINITE):
        raise CkptError("this data set repeats for ever. Give one that ends.")
    try:
        promised, nbytes = count or operator.length_hint(dataset), 0
        items = map(dataset.__getitem__, range(count)) if count else dataset
        if hasattr(dataset, "collate_fn"):
            items = (collated(x) if isinstance(x, list | tuple) else x for x in items)
        for number, batch in enumerate(map(streamed_batch, items), 1):
            nbytes += sum(array.nbytes for array in batch.flat().values())
            if number > promised and (number > _MOST_BATCHES or nbytes > _MOST_BYTES):
                raise CkptError(
                    f"this data set has not ended within {_MOST_BATCHES:,} batches or "
                    f"{_MOST_BYTES >> 30} GiB, so it may repeat for ever. Give one that ends, "
                    "or one that has a length."
                )
            yield batch
    except CkptError:
        raise
    except Exception as error:
        raise CkptError(f"reading the data set raised {error!r}. Fix that data set.") from error


def _spooled(batches: Iterable[Batch]) -> list[Batch]:
    """The same batches, mapped from a temporary file so that they take no memory."""
    with tempfile.TemporaryFile() as file:

        def write(array: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
            offset, shape, dtype = file.tell(), array.shape, array.dtype
            try:
                file.write(array.tobytes() + bytes(64 - array.nbytes % 64))
                file.flush()
            except OSError as error:
                raise StorageError(
                    f"cannot hold the data set in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room."
                ) from error
            return lambda memory: np.ndarray(shape, dtype, memory, offset)

        placed = [batch.map(write) for batch in batches]
        memory = np.memmap(file, mode="c") if placed else None
    return [batch.map(lambda view: view(memory)) for batch in placed]


def _natural_size(batch: Batch, most: int) -> int:
    # A token id grows into a whole vector at the first layer.
    values = sum(
        array[:1].size * (32 if array.dtype.kind == "i" else 1)
        for array in Batch(batch.x).flat().values()
    )
    return min(max(_VALUES_A_BATCH // max(values, 1), 8), most)


def _recast(dtype: str, array: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return array.astype(dtype, copy=False) if array.dtype.kind in "iuf" else array


def _encoded(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    if array.dtype.kind != "U":
        return name, array
    return name + _TEXT, np.ascontiguousarray(array)[..., None].view(np.uint32)


def _decoded(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    if not name.endswith(_TEXT):
        return name, array
    return name.removesuffix(_TEXT), array.view(f"U{array.shape[-1]}")[..., 0]
