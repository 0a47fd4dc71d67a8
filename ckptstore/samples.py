"""The identity of validation data: a hash of its inputs in any order, which tells folds apart."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import numpy as np
import xxhash

from ckptstore.batches import Batch, as_batch, in_memory, streamed_batch
from ckptstore.errors import CkptError
from ckptstore.tensors import hash_text

_MOST_ROWS_READ = 5000
_HASHED_BYTES = 1 << 18
_LABELS = ("label", "labels", "label_ids")


def sample_hashes(batch: Batch) -> np.ndarray:
    arrays = sorted(Batch(batch.x).flat().items())
    # The width of a string array depends on which samples share its batch.
    kinds = [(name, a.shape[1:], a.dtype.kind == "U" or a.dtype.name) for name, a in arrays]
    start, hashes = ascii(kinds).encode(), np.empty(batch.size, "S16")
    step = max(1, _HASHED_BYTES // (64 + sum(array[:1].nbytes for _, array in arrays)))
    for at in range(0, batch.size, step):
        columns = (_row_bytes(array[at : at + step]) for _, array in arrays)
        rows = map(b"".join, zip(repeat(start), *columns, strict=False))
        hashes[at : at + step] = list(map(xxhash.xxh3_128_digest, rows))
    return hashes


def _row_bytes(array: np.ndarray) -> list[bytes]:
    if array.dtype.kind == "U":
        return [ascii([sample]).encode() for sample in array.tolist()]
    if not array.size:
        return [b""] * len(array)
    return list(np.frombuffer(array.tobytes(), f"V{array[:1].nbytes}").tolist())


def identity_of(hashes: np.ndarray) -> str:
    # Their first halves give the order of the whole, and sort many times faster.
    order = np.ascontiguousarray(hashes).view(">u8")[::2].astype(np.uint64).argsort()
    return xxhash.xxh3_128_hexdigest(hashes[order].tobytes())


class Identity:
    """The identity of batches that pass by one at a time. It keeps 16 bytes a sample."""

    def __init__(self) -> None:
        self._hashes: list[np.ndarray] = []
        self.batches, self.failed = 0, False

    def add(self, batch: Any) -> None:
        self.batches += 1
        if self.failed:
            return
        try:
            self._hashes.append(sample_hashes(streamed_batch(batch)))
        except Exception:  # data that only its framework understands must not end the training
            self.failed = True

    @property
    def value(self) -> str | None:
        if self.failed or not self._hashes:
            return None
        return identity_of(np.concatenate(self._hashes))


def identify(source: Any) -> str | None:
    """The identity of arrays or a torch `DataLoader`, if it can be had without iterating."""
    with suppress(Exception):  # as in `Identity.add`
        if in_memory(source):
            return identity_of(sample_hashes(as_batch(source)))
        dataset, rows = source.dataset, sampled_rows(source)
        if rows is None and hasattr(dataset, "indices"):  # a Subset
            dataset, rows = dataset.dataset, dataset.indices
        if isinstance(tensors := getattr(dataset, "tensors", None), tuple):
            chosen = slice(None) if rows is None else np.asarray(rows)
            return identity_of(sample_hashes(as_batch(tensors[0]).rows(chosen)))
        if rows is not None:
            return hash_text(np.sort(rows).tolist())
    return None


def identify_rows(dataset: Any) -> str | None:
    """The identity of a Hugging Face data set, a dict a sample. Of a long one, some are read.

    The rows are taken before the collator, whose padding and masking vary from run to run.
    """
    identity = Identity()
    with suppress(Exception):  # as in `Identity.add`
        for number in range(0, len(dataset), -(-len(dataset) // _MOST_ROWS_READ)):
            row: Mapping[str, Any] = dataset[number]
            identity.add({k: np.asarray(v)[None] for k, v in row.items() if k not in _LABELS})
            if identity.failed:
                break
        return identity.value
    return None


def sampled_rows(loader: Any) -> list[int] | None:
    """The rows to which its sampler limits a torch `DataLoader`, or None if it takes them all."""
    batches = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(batches, "sampler", getattr(loader, "sampler", None))
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # DDP wraps it
    if isinstance(batches, list):
        sampler = list(chain.from_iterable(batches))
    listed = sampler if hasattr(sampler, "__getitem__") else getattr(sampler, "indices", None)
    with suppress(AttributeError, TypeError, ValueError):  # any other kind of sampler
        if listed is not None:
            rows = sorted(map(int, listed))
            return rows if len(rows) < len(loader.dataset) else None
        if len(sampler) < len(loader.dataset) and not hasattr(sampler, "num_replicas"):
            raise CkptError("its sampler takes only some rows, and does not list them.")
    return None
