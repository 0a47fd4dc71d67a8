"""The user's data, in whatever form it comes, as batches of NumPy arrays in a fixed order."""

import importlib.util
import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ckptstore.batches import Batch, as_batch, from_flat, is_flat, join
from ckptstore.errors import CkptError, StorageError, some
from ckptstore.models import Inputs
from ckptstore.tensors import Arrays, Tensors, hash_text

_TEXT = ":text"  # marks strings, which are stored as their code points
_VALUES_A_BATCH = 1 << 19
_INFINITE = -1  # tf.data's cardinality


class Data:
    """Inputs, with any labels and sample weights. Every pass gives the same samples in order."""

    def __init__(self, batches: Sequence[Batch], streamed: bool = False) -> None:
        self._batches, self._streamed = [b for b in batches if b.size], streamed
        if not self._batches:
            raise CkptError("the data holds no samples. A generator can be read only once.")

    def __len__(self) -> int:
        return sum(batch.size for batch in self._batches)

    def inputs(self, batch_size: int | None = None) -> Iterator[Inputs]:
        """The inputs by batch. Without a size, a data set keeps its own batches."""
        if batch_size is not None and batch_size < 1:
            raise CkptError(f"the batch size must be 1 or more, not {batch_size}.")
        for batch in self._batches:
            size = batch_size or (batch.size if self._streamed else _natural_size(batch))
            for start in range(0, batch.size, size):
                yield Batch(batch.x).rows(slice(start, start + size)).x

    def targets(self) -> Batch:
        """Every label and sample weight, without the inputs."""
        return join([batch._replace(x=None) for batch in self._batches])

    def tensors(self) -> Tensors:
        """The arrays under the names that they would have in an `.npz`."""
        flat = join(self._batches).flat()
        return Arrays(dict(map(_encoded, flat, flat.values())), {})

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
        return Arrays(dict(map(_encoded, arrays, arrays.values())), {}).fingerprint()

    @property
    def identity(self) -> str:
        """A hash of the inputs, whatever their order."""
        return self._by_content[1]

    @cached_property
    def _by_content(self) -> tuple[np.ndarray, str]:
        hashes = np.concatenate([_sample_hashes(batch) for batch in self._batches])
        order = np.argsort(hashes, kind="stable")
        return order, xxhash.xxh3_128_hexdigest(hashes[order].tobytes())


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
        return Data([from_flat(dict(map(_decoded, arrays, arrays.values())))])
    if _in_memory(source):
        return Data([as_batch(source)])
    if isinstance(source, Iterable) or hasattr(source, "__getitem__"):
        return Data(_spooled(map(_stream_batch, _items(source))), streamed=True)
    if callable(source):
        return open_data(source())
    raise CkptError(
        f"expected arrays, a data set, a file or file.py:function, not {type(source).__name__}."
    )


def identify(source: Any) -> str | None:
    """A hash of which samples these are, if it can be had without iterating over a data set."""
    dataset = getattr(source, "dataset", None)  # a torch DataLoader's
    rows = getattr(dataset, "indices", None)  # a Subset, which is how folds are made
    whole = dataset if rows is None else getattr(dataset, "dataset", None)
    try:
        if isinstance(tensors := getattr(whole, "tensors", None), tuple):
            chosen = slice(None) if rows is None else np.asarray(rows)
            return Data([as_batch(tensors[0]).rows(chosen)]).identity
        if rows is not None:
            return hash_text(np.sort(rows).tolist())
        return (
            open_data(source).identity if isinstance(source, Data) or _in_memory(source) else None
        )
    except Exception:  # data that only its framework understands must not end the training
        return None


def load_function(function: str | Callable[..., Any]) -> Callable[..., Any]:
    """The function that "file.py:name" names. Its file can import its neighbours."""
    if callable(function):
        return function
    path, name = split_function(function)
    module_name = f"_ckpt_{path.stem}_{hash_text(path, path.read_bytes())[:12]}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec is not None
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            # Not the loader's own exec: its bytecode cache misses an edit made within a second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[module_name]
            raise CkptError(f"importing {path} raised {error!r}. Fix that file.") from error
    found = getattr(sys.modules[module_name], name, None)
    if not callable(found):
        public = [n for n, v in vars(sys.modules[module_name]).items() if callable(v)]
        raise CkptError(f"{path} has no function {name!r}. It has: {some(public) or 'none'}.")

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return found(*args, **kwargs)
        except CkptError:
            raise
        except Exception as error:
            raise CkptError(f"{function} raised {error!r}. Fix that function.") from error

    return call


def split_function(text: str) -> tuple[Path, str]:
    """The file and the name in "file.py:name"."""
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise CkptError(f"expected file.py:function, not {text!r}.")
    if not Path(file).is_file():
        raise CkptError(f"there is no file {file}.")
    return Path(file).resolve(), name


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


def _in_memory(source: Any) -> bool:
    if isinstance(source, list):  # of tuples or dicts, it is a list of batches
        return not (source and isinstance(source[0], tuple | Mapping))
    return isinstance(source, tuple | Mapping) or hasattr(source, "shape")


def _items(dataset: Any) -> Iterable[Any]:
    count = getattr(dataset, "num_batches", 0)  # a PyDataset's own iterator may never end
    if count is None or (hasattr(dataset, "cardinality") and dataset.cardinality() == _INFINITE):
        raise CkptError("this data set repeats for ever. Give one that ends.")
    return map(dataset.__getitem__, range(count)) if count else dataset


def _stream_batch(item: Any) -> Batch:
    # A DataLoader collates (x, y) into a list.
    return as_batch(tuple(item) if isinstance(item, list) else item)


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


def _natural_size(batch: Batch) -> int:
    # A token id grows into a whole vector at the first layer.
    values = sum(
        array[:1].size * (32 if array.dtype.kind == "i" else 1)
        for array in Batch(batch.x).flat().values()
    )
    return min(max(_VALUES_A_BATCH // max(values, 1), 8), 256)


def _sample_hashes(batch: Batch) -> np.ndarray:
    arrays = sorted(Batch(batch.x).flat().items())
    # The width of a string array depends on which samples share its batch.
    kinds = [(name, a.shape[1:], a.dtype.kind == "U" or a.dtype.name) for name, a in arrays]
    start = xxhash.xxh3_128(ascii(kinds).encode())
    hashes = np.empty(batch.size, "S16")
    for row in range(batch.size):
        hasher = start.copy()
        for _, array in arrays:
            sample = array[row : row + 1]
            text = array.dtype.kind == "U"
            hasher.update(ascii(sample.tolist()).encode() if text else sample.tobytes())
        hashes[row] = hasher.digest()
    return hashes


def _encoded(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    if array.dtype.kind != "U":
        return name, array
    return name + _TEXT, np.ascontiguousarray(array)[..., None].view(np.uint32)


def _decoded(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    if not name.endswith(_TEXT):
        return name, array
    return name.removesuffix(_TEXT), array.view(f"U{array.shape[-1]}")[..., 0]
