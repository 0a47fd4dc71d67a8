"""The validation data of a `fit` under way, whether it was passed in or split off."""

from itertools import islice
from typing import Any

import keras

from ckptstore import data
from ckptstore.launch.session import Session
from ckptstore.notices import notice
from ckptstore.recording import Recording

_DATASETS = ("_dataset", "py_dataset", "_dataloader")


def describe_validation(model: keras.Model, recording: Recording, session: Session) -> None:
    """Tell the recording which data validates it, and give it the data if the user asked."""
    source = _source(getattr(model, "_eval_epoch_iterator", None), session.save_validation)
    if session.save_validation:
        try:
            if source is None:
                raise ValueError("a generator can be read only once")
            source = data.open_data(source)
            recording.validation = source.tensors()
        except Exception as error:  # the user's data set may raise anything, and training goes on
            notice(f"the validation data was not saved: {error}. Give it to compare with --data.")
    recording.validated_on = None if source is None else data.identify(source)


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
