"""Telling a run's validation data from another fold's, and keeping it if the user asked."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import xxhash

from ckptstore import data
from ckptstore.notices import notice
from ckptstore.recording import Recording


class Identity:
    """`Data.identity` of batches that pass by one at a time. It keeps 16 bytes a sample."""

    def __init__(self) -> None:
        self._hashes: list[np.ndarray] = []
        self.batches, self.failed = 0, False

    def add(self, batch: Any) -> None:
        self.batches += 1
        if self.failed:
            return
        try:
            self._hashes.append(data._sample_hashes(data._stream_batch(batch)))
        except Exception:  # data that only its framework understands must not end the training
            self.failed = True

    @property
    def value(self) -> str | None:
        if self.failed or not self._hashes:
            return None
        return xxhash.xxh3_128_hexdigest(np.sort(np.concatenate(self._hashes)).tobytes())


def save_validation(recording: Recording, source: Callable[[], Any]) -> data.Data | None:
    """Give the recording what `source` returns, or say why that cannot be done."""
    try:
        with keeping_random_state():
            opened = data.open_data(source())
        recording.validation = opened.tensors()
    except Exception as error:  # the user's data set may raise anything, and training goes on
        cause = str(error).rstrip(".")
        notice(f"the validation data was not saved: {cause}. Give it to compare with --data.")
        return None
    return opened


def identify(source: Any) -> str | None:
    """`data.identify`, which also tells apart folds that a sampler draws from one data set."""
    if (rows := sampled_rows(source)) is not None:
        loading = sys.modules["torch.utils.data"]
        source = loading.DataLoader(loading.Subset(source.dataset, rows))
    return data.identify(source)


def sampled_rows(loader: Any) -> list[int] | None:
    """The rows to which a `SubsetRandomSampler` limits a torch `DataLoader`."""
    sampler: Any = getattr(loader, "sampler", None)
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # DDP wraps it
    with suppress(AttributeError, TypeError, ValueError):  # any other kind of sampler
        rows = sorted(map(int, sampler.indices))
        return rows if len(rows) < len(loader.dataset) else None
    return None


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """So that the training goes as it would have, whatever a data set draws."""
    python, numpy, torch = random.getstate(), np.random.get_state(), sys.modules.get("torch")
    try:
        with torch.random.fork_rng(devices=[]) if torch else nullcontext():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
