"""The side of `ckpt record` that runs inside the training process."""

import functools
import json
import os

from ckptstore.launch.hooks import Hooks
from ckptstore.launch.session import Session
from ckptstore.store import Store

SETTINGS = "CKPT_RECORD_SETTINGS"
"""The environment variable that holds the store's location and the session's options."""


def attach(framework: str) -> None:
    """Record the training of a framework that the script has just imported."""
    _hooks().install(framework)


@functools.cache
def _hooks() -> Hooks:
    settings = json.loads(os.environ[SETTINGS])
    return Hooks(Session(Store(settings.pop("store")), **settings))
