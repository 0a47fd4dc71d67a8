"""Adding a recorder to every `fit`, for `ckpt record` and `autorecord`."""

from typing import Any

import keras

from ckptstore.keras.recorder import Recorder
from ckptstore.launch.patching import Method, Undo, wrap_method
from ckptstore.launch.session import Session

_CALLBACKS = 5  # after x, y, batch_size, epochs and verbose


def install(session: Session) -> Undo:
    """Record every `fit` into this session, until the returned function is called."""

    def recorded(fit: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        by_position = len(args) > _CALLBACKS
        given: Any = args[_CALLBACKS] if by_position else kwargs.get("callbacks")
        listed = isinstance(given, keras.callbacks.CallbackList)
        theirs = given.callbacks if listed else keras.tree.flatten(given) if given else []
        if any(isinstance(callback, Recorder) for callback in theirs):
            return fit(model, *args, **kwargs)
        recorder = Recorder.added_to(session)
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
            return fit(model, *args, **kwargs)
        finally:
            if listed:
                given.callbacks = theirs
            recorder.leave()

    return wrap_method(keras.Model, "fit", recorded)
