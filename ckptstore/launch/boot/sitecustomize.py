"""Python runs this as it starts under `ckpt record`, which puts this folder on PYTHONPATH.

Any Python that the command starts may run it, so it needs only the standard library, and it
imports ckptstore (and with it NumPy) only once the script has imported a framework.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _watch() -> None:
    spec: Any = importlib.util.spec_from_file_location(
        "_ckpt_watcher", os.path.join(os.path.dirname(_HERE), "watcher.py")
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.Watcher(_imported).start()


def _imported(framework: str) -> None:
    try:
        importlib.import_module("ckptstore.launch.child").attach(framework)
    except ImportError as error:
        _complain(_why_missing(error))
    except Exception as error:  # the script's own import must succeed
        _complain(f"training with {framework} is not recorded: {error}")


def _why_missing(error: ImportError) -> str:
    if sys.version_info < (3, 14):
        return (
            f"{sys.executable} is Python 3.{sys.version_info[1]}, and ckptstore needs 3.14, so its "
            "training is not recorded. Train with 3.14, or save checkpoints and run `ckpt import`."
        )
    import shlex

    remedy = os.environ["CKPT_RECORD_INSTALL"].replace("PYTHON", shlex.quote(sys.executable), 1)
    return (
        f"{sys.executable} cannot import ckptstore ({error}), so its training is not recorded. "
        f"Run `{remedy}`."
    )


def _complain(message: str) -> None:
    print(f"ckpt: {message}", file=sys.stderr, flush=True)
    folder = os.environ["CKPT_RECORD"]
    if os.path.isdir(folder):
        with open(os.path.join(folder, f"{os.getpid()}.fault"), "w", encoding="utf-8") as file:
            file.write(message)


def _run_the_users_own() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if importlib.machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    if "CKPT_RECORD" in os.environ:
        _watch()
    _run_the_users_own()
