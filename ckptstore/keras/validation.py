"""The validation data of a `fit` under way, whether it was passed in or split off.

Callbacks are not shown the arguments of `fit`, but the adapter of its iterator holds them.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import keras

from ckptstore.callbacks.validation import keeping_random_state, save_validation
from ckptstore.errors import CkptError
from ckptstore.recording import Recording
from ckptstore.samples import Identity, identify

_UNKNOWN = -2  # tf.data's cardinality


def before_first_validation(model: keras.Model, recording: Recording, save: bool) -> None:
    """Tell the recording which data validates it, and give it the data if the user asked."""
    if (iterator := getattr(model, "_eval_epoch_iterator", None)) is None:
        return
    adapter, steps = iterator.data_adapter, iterator.steps_per_epoch
    if save and (saved := save_validation(recording, lambda: _source(adapter, steps))):
        recording.validated_on = saved.identity
    elif hasattr(adapter, "_inputs"):
        recording.validated_on = identify(_source(adapter, steps))
    elif hasattr(adapter, "_dataloader"):
        recording.validated_on = identify(adapter._dataloader)
    elif hasattr(adapter, "py_dataset"):
        hear, standardize = _listener(recording, _count(adapter, steps)), adapter._standardize_batch
        adapter._standardize_batch = lambda batch: hear(standardize(batch))
    elif hasattr(adapter, "generator"):
        hear, generate = _listener(recording, steps), adapter.generator
        adapter.generator = lambda: map(hear, generate())
    elif _cardinality(adapter) not in (None, _UNKNOWN):
        recording.validated_on = _read_through(adapter, steps)


def after_first_validation(model: keras.Model, recording: Recording) -> None:
    """A data set of unknown length may draw on a generator, so Keras reads it first."""
    iterator = getattr(model, "_eval_epoch_iterator", None)
    if iterator is None or iterator.steps_per_epoch or recording.validation is not None:
        return
    if _cardinality(iterator.data_adapter) == _UNKNOWN:
        recording.validated_on = _read_through(iterator.data_adapter, None)


def _listener(recording: Recording, count: int | None) -> Callable[[Any], Any]:
    """Hashes batches on their way to Keras: Python's data sets may be slow, or keep a position."""
    identity = Identity()

    def hear(batch: Any) -> Any:
        if identity.batches < (count or 0):
            identity.add(batch)
            if identity.batches == count:
                recording.validated_on = identity.value
        return batch

    return hear


def _read_through(adapter: Any, steps: int | None) -> str | None:
    """Only TensorFlow sees the batches of a `tf.data.Dataset`, so it takes a pass of its own."""
    identity = Identity()
    with suppress(Exception), keeping_random_state():  # Keras will report what the data set raises
        if _is_split_after_shuffling(_dataset(adapter)):
            return None
        for batch in _source(adapter, steps):
            identity.add(batch)
            if identity.failed:
                break
        return identity.value
    return None


def _source(adapter: Any, steps: int | None) -> Any:
    """What one validation reads, in a form that `open_data` takes."""
    if hasattr(adapter, "_inputs"):
        return adapter._inputs if isinstance(adapter._inputs, tuple) else (adapter._inputs,)
    if hasattr(adapter, "py_dataset"):
        return map(adapter.py_dataset.__getitem__, range(_count(adapter, steps)))
    batches = getattr(adapter, "_dataloader", _dataset(adapter))
    if batches is not None:  # they may repeat for ever
        return islice(batches, steps) if steps else batches
    raise CkptError("a generator can be read only once.")


def _count(adapter: Any, steps: int | None) -> int:
    return min(filter(None, (steps, adapter.num_batches)), default=0)


def _dataset(adapter: Any) -> Any:
    """The `tf.data.Dataset`, if any. A pass over a distributed one would wait for other workers."""
    dataset = getattr(adapter, "_dataset", None)
    return getattr(dataset, "_original_dataset", dataset)


def _cardinality(adapter: Any) -> int | None:
    cardinality = getattr(_dataset(adapter), "cardinality", None)
    return int(cardinality()) if callable(cardinality) else None


def _is_split_after_shuffling(dataset: Any, split: bool = False) -> bool:
    """Its samples then differ in every pass, and a pass changes those of the training half too."""
    if split and getattr(dataset, "_reshuffle_each_iteration", False):
        return True
    kind = type(dataset).__name__
    split = kind != "CacheDataset" and (split or kind in ("_TakeDataset", "_SkipDataset"))
    return any(_is_split_after_shuffling(source, split) for source in dataset._inputs())
