"""Noticing that a framework has been imported, without importing it.

`boot/sitecustomize.py` loads this file by its path, so it needs only the standard library.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

FRAMEWORKS = (
    "keras",
    "tf_keras",
    "lightning.pytorch",
    "pytorch_lightning",
    "transformers.trainer",
)


class Watcher:
    """An import finder that calls back once for each of `FRAMEWORKS`, when it is ready to use."""

    def __init__(self, imported: Callable[[str], object]) -> None:
        self._imported = imported
        self._waiting = list(FRAMEWORKS)
        self._thread = threading.local()

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        self._report()

    def stop(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        # Our own modules are watched so as never to call back into one that is half imported.
        if not (name in FRAMEWORKS or name == "lightning" or name.split(".")[0] == "ckptstore"):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self._execute)
                return spec
        return None

    def _execute(self, loader: Any, module: Any) -> None:
        self._thread.depth = getattr(self._thread, "depth", 0) + 1
        try:
            loader.exec_module(module)
        finally:
            self._thread.depth -= 1
        if self._thread.depth == 0:
            self._report()

    def _report(self) -> None:
        while ready := [name for name in self._waiting if sys.modules.get(name)]:
            self._waiting.remove(ready[0])
            self._thread.depth = 1  # the call imports more, and this loop will see to that
            try:
                self._imported(ready[0])
            finally:
                self._thread.depth = 0


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, execute: Callable[[Any, Any], None]) -> None:
        self._loader, self._execute = loader, execute

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(self._loader, module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
