"""Hooking each framework's training into a session, as the framework is imported."""

import functools
import importlib
import sys
from typing import Any

from ckptstore.launch.patching import Method, Undo, wrap_method
from ckptstore.launch.session import Session
from ckptstore.notices import notice

_RECORDERS = {
    "keras": "ckptstore.keras",
    "lightning.pytorch": "ckptstore.lightning",
    "pytorch_lightning": "ckptstore.lightning",
    "transformers.trainer": "ckptstore.transformers",
}
_LEGACY = (
    "this model is legacy Keras 2 (tf_keras), which cannot be recorded as it trains. Save each "
    "epoch with ModelCheckpoint and the metrics with CSVLogger, then run "
    "`ckpt import FOLDER --metrics log.csv`."
)


class Hooks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._undo: dict[str, Undo] = {}

    def install(self, framework: str) -> None:
        """Hook one of `watcher.FRAMEWORKS`, which has been imported."""
        module = sys.modules[framework]
        if framework == "tf_keras" or (framework == "keras" and module.__version__[:2] == "2."):
            self._undo[framework] = _point_to_import(module.Model)
            return
        name = _RECORDERS[framework]
        if name in self._undo:  # Lightning's other package has come too: hook both afresh
            self._undo.pop(name)()
        self._undo[name] = importlib.import_module(name).install(self._session)

    def remove(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()


def _point_to_import(model_class: Any) -> Undo:
    say_once = functools.cache(lambda: notice(_LEGACY))

    def announced(fit: Method, /, *args: Any, **kwargs: Any) -> Any:
        say_once()
        return fit(*args, **kwargs)

    return wrap_method(model_class, "fit", announced)
