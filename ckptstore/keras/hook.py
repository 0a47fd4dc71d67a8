"""Adding a recorder to every `fit`, for `ckpt record` and `autorecord`."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from ckptstore.keras.recorder import AddedRecorder, Recorder
from ckptstore.launch.session import Session

_CALLBACKS = 5  # after x, y, batch_size, epochs and verbose


def install(session: Session) -> Callable[[], None]:
    """Record every `fit` into this session, until the returned function is called."""
    inherited = "fit" not in vars(keras.Model)
    original = keras.Model.fit
    installed = True

    @functools.wraps(original)
    def fit(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        by_position = len(args) > _CALLBACKS
        given: Any = args[_CALLBACKS] if by_position else kwargs.get("callbacks")
        listed = isinstance(given, keras.callbacks.CallbackList)
        theirs = given.callbacks if listed else keras.tree.flatten(given) if given else []
        if not installed or any(isinstance(callback, Recorder) for callback in theirs):
            return original(model, *args, **kwargs)
        recorder = AddedRecorder(session)
        ours = [*theirs, recorder]  # last, so that it sees what other callbacks add to the logs
        if listed:
            recorder.set_model(model)
            recorder.set_params(given.params)
            given.callbacks = ours
        elif by_position:
            args = (*args[:_CALLBACKS], ours, *args[_CALLBACKS + 1 :])
        else:
            kwargs["callbacks"] = ours
        try:
            return original(model, *args, **kwargs)
        finally:
            if listed:
                given.callbacks = theirs
            recorder.leave()

    def undo() -> None:
        nonlocal installed
        installed = False
        if keras.Model.fit is not fit:  # another library has wrapped it since
            return
        if inherited:
            del keras.Model.fit
        else:
            keras.Model.fit = original

    keras.Model.fit = fit
    return undo
