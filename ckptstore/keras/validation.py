"""The validation data of a `fit` under way, whether it was passed in or split off."""

import math
import random
from contextlib import suppress
from itertools import islice
from typing import Any

import keras
import numpy as np

from ckptstore import data
from ckptstore.launch.session import Session
from ckptstore.notices import notice
from ckptstore.recording import Recording

_DATASETS = ("_dataset", "py_dataset", "_dataloader")
_SMALL = 1 << 27  # values in a data set that is worth reading just to tell it from another fold
_UNKNOWN_SIZE = 128


def describe_validation(model: keras.Model, recording: Recording, session: Session) -> None:
    """Tell the recording which data validates it, and give it the data if the user asked."""
    source = _source(getattr(model, "_eval_epoch_iterator", None), session.save_validation)
    if session.save_validation:
        try:
            source = _read(source)
            recording.validation = source.tensors()
        except Exception as error:  # the user's data set may raise anything, and training goes on
            notice(f"the validation data was not saved: {error}. Give it to compare with --data.")
    else:
        with suppress(Exception):
            source = _read(source) if _is_small_tf_dataset(source) else source
    recording.validated_on = data.identify(source)


def _read(source: Any) -> data.Data:
    """Whatever random numbers the data set draws, the training goes as it would have."""
    if source is None:
        raise ValueError("a generator can be read only once")
    states = random.getstate(), np.random.get_state()
    try:
        return data.open_data(source)
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _is_small_tf_dataset(source: Any) -> bool:
    if not hasattr(source, "cardinality"):
        return False
    shapes = (spec.shape for spec in keras.tree.flatten(source.element_spec))
    batch = sum(math.prod(size or _UNKNOWN_SIZE for size in shape) for shape in shapes)
    return 0 < int(source.cardinality()) * batch <= _SMALL


def _source(iterator: Any, may_read: bool) -> Any:
    """Callbacks are not shown the arguments of `fit`, but its iterator holds them."""
    if iterator is None:
        return None
    adapter, steps = iterator.data_adapter, iterator.steps_per_epoch
    if hasattr(adapter, "_inputs"):
        arrays = adapter._inputs
        return arrays if isinstance(arrays, tuple) else (arrays,)
    dataset = next((getattr(adapter, name) for name in _DATASETS if hasattr(adapter, name)), None)
    if dataset is not None and steps and may_read:  # it may repeat for ever
        indexed = isinstance(dataset, keras.utils.PyDataset)
        count = min(steps, adapter.num_batches or steps)
        return map(dataset.__getitem__, range(count)) if indexed else islice(dataset, count)
    return dataset
