"""A batch of inputs, labels and sample weights, each an array or a list or dict of arrays."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptstore.errors import CkptError, some
from ckptstore.notices import notice

_FLAT_NAME = re.compile(r"(x|y|sample_weight)(?:_(.+))?")


class Batch(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None

    @property
    def size(self) -> int:
        return len(next(iter(self.flat().values())))

    def flat(self) -> dict[str, np.ndarray]:
        """Every array under its `.npz` name: x, or x_0 and x_1, or x_NAME."""
        named: dict[str, np.ndarray] = {}
        for field, part in self._asdict().items():
            if isinstance(part, list | dict):
                items = part.items() if isinstance(part, dict) else enumerate(part)
                named |= {f"{field}_{key}": array for key, array in items}
            elif part is not None:
                named[field] = part
        return named

    def map(self, function: Callable[[Any], Any]) -> Batch:
        """The same structure, with `function` applied to each array."""
        return _structured({name: function(array) for name, array in self.flat().items()})

    def rows(self, rows: slice | np.ndarray) -> Batch:
        return self.map(lambda array: array[rows])


def as_batch(item: Any) -> Batch:
    """Convert x, (x, y), (x, y, sample_weight) or a dict, from any framework's tensors."""
    # In a plain dict without labels, x_left and x_right are the inputs' own names.
    are_inputs = isinstance(item, dict) and all(str(name).startswith("x_") for name in item)
    if isinstance(item, Mapping) and is_flat(item) and not are_inputs:
        return from_flat(item)
    if isinstance(item, Mapping) and "labels" in item:  # how Hugging Face data comes
        item = ({name: value for name, value in item.items() if name != "labels"}, item["labels"])
    parts = item if isinstance(item, tuple) else (item,)
    if not 1 <= len(parts) <= 3 or parts[0] is None:
        raise CkptError(
            f"expected x, (x, y) or (x, y, sample_weight), and found {len(parts)} parts. "
            "Put several inputs in a list or a dict."
        )
    return from_flat(Batch(*map(_container, parts)).flat())


def streamed_batch(item: Any) -> Batch:
    """One item of a data set. A DataLoader collates (x, y) into a list."""
    return as_batch(tuple(item) if isinstance(item, list) else item)


def collated(batch: Sequence[Any]) -> tuple[Any, ...]:
    """A torch `DataLoader`'s batch, without a row number, group or file name after its labels."""
    if len(batch) == 3 and not _could_weigh(batch[2]):
        notice("the third item of each sample is left out: it is no sample weight.")
        return tuple(batch[:2])
    return tuple(batch)


def _could_weigh(item: Any) -> bool:
    if hasattr(item, "dtype"):
        return item.ndim > 1 or "float" in str(item.dtype)
    if isinstance(item, Mapping | list | tuple):
        return all(map(_could_weigh, item.values() if isinstance(item, Mapping) else item))
    return isinstance(item, float)


def in_memory(source: Any) -> bool:
    """Whether this is one batch, and not a data set of them."""
    if isinstance(source, list):  # of tuples or dicts, it is a list of batches
        return not (source and isinstance(source[0], tuple | Mapping))
    return isinstance(source, tuple | Mapping) or hasattr(source, "shape")


def is_flat(names: Iterable[Any]) -> bool:
    """Whether these are the names of a batch in an `.npz`."""
    matches = [_FLAT_NAME.fullmatch(str(name)) for name in names]
    return all(matches) and any(match and match[1] == "x" for match in matches)


def from_flat(named: Mapping[str, Any]) -> Batch:
    """The batch that these `.npz` names describe, checked for one length."""
    arrays = {name: _array(name, value) for name, value in named.items()}
    lengths = {array.shape[:1] for array in arrays.values()}
    if len(lengths) != 1 or () in lengths:
        found = some(f"{name} {array.shape}" for name, array in arrays.items())
        raise CkptError(
            f"expected arrays of one length, a row for each sample, and found {found or 'none'}. "
            "A data set must be batched."
        )
    return _structured(arrays)


def join(batches: Sequence[Batch]) -> Batch:
    """Batches end to end."""
    flats = [batch.flat() for batch in batches]
    if odd := [flat for flat in flats if flat.keys() != flats[0].keys()]:
        raise CkptError(
            f"expected the same arrays in every batch, and found {some(flats[0]) or 'none'} in "
            f"one but {some(odd[0]) or 'none'} in another."
        )
    return _structured({name: concatenate(name, [f[name] for f in flats]) for name in flats[0]})


def concatenate(name: str, arrays: Sequence[np.ndarray]) -> np.ndarray:
    if len(shapes := dict.fromkeys(array.shape[1:] for array in arrays)) > 1:
        raise CkptError(
            f"expected one shape for {name} in every batch, and found {some(shapes, 3)}. "
            "Pad the batches to one shape."
        )
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _structured(named: Mapping[str, Any]) -> Batch:
    groups: dict[str, dict[Any, Any]] = {"x": {}, "y": {}, "sample_weight": {}}
    for name, array in named.items():
        match = _FLAT_NAME.fullmatch(name)
        assert match
        groups[match[1]][match[2]] = array
    parts: list[Any] = []
    for field, group in groups.items():
        positions = [str(position) for position in range(len(group))]
        if None in group and len(group) > 1:
            raise CkptError(f"expected {field} or {field}_NAME arrays, and found both.")
        if None in group or not group:
            parts.append(group.get(None))
        else:
            parts.append([group[p] for p in positions] if set(group) == set(positions) else group)
    return Batch(*parts)


def _container(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {name: value for name, value in part.items() if value is not None}
    if not isinstance(part, list | tuple):
        return part
    several = part and all(getattr(item, "shape", ()) != () for item in part)
    return list(part) if several else _array("a list", part)


def _array(name: str, value: Any) -> np.ndarray:
    try:
        if hasattr(value, "detach"):  # torch, which cannot hand bfloat16 to NumPy
            value = value.detach().cpu()
            value = value.float() if "bfloat" in str(value.dtype) else value
        array = np.asarray(value)
        if array.dtype.kind in "OS":
            items = [v.decode() if isinstance(v, bytes) else v for v in array.ravel().tolist()]
            array = np.array(items).reshape(array.shape)
    except (TypeError, ValueError) as error:
        raise CkptError(f"expected {name} to be an array of numbers or text: {error}") from error
    if array.dtype.kind == "O":
        raise CkptError(f"expected {name} to be an array, and found {type(value).__name__}.")
    return array
