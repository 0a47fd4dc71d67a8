"""The side of `ckpt record` that runs inside the training process."""

import functools
import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ckptstore.launch.hooks import Hooks
from ckptstore.launch.session import Session

if TYPE_CHECKING:
    from ckptstore.store import Store

SETTINGS = "CKPT_RECORD_SETTINGS"
"""The environment variable that holds the store's location and the session's options."""


def attach(open_store: Callable[[str], "Store"], framework: str) -> None:
    """Record the training of a framework that the script has just imported."""
    _hooks(open_store).install(framework)


@functools.cache
def _hooks(open_store: Callable[[str], "Store"]) -> Hooks:
    settings = json.loads(os.environ[SETTINGS])
    return Hooks(Session(open_store(settings.pop("store")), **settings))
