"""The user's own functions, named as "file.py:name"."""

import functools
import importlib.util
import inspect
import sys
from annotationlib import Format
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckptstore.errors import CkptError, some
from ckptstore.tensors import hash_text


def load_function(function: str | Callable[..., Any]) -> Callable[..., Any]:
    """The function that "file.py:name" names. Its file can import its neighbours."""
    if callable(function):
        return function
    path, name = split_function(function)
    module_name = f"_ckpt_{path.stem}_{hash_text(path, path.read_bytes())[:12]}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec is not None
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            # Not the loader's own exec: its bytecode cache misses an edit made within a second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[module_name]
            raise CkptError(f"importing {path} raised {error!r}. Fix that file.") from error
    found = getattr(sys.modules[module_name], name, None)
    if not callable(found):
        public = [n for n, v in vars(sys.modules[module_name]).items() if callable(v)]
        raise CkptError(f"{path} has no function {name!r}. It has: {some(public) or 'none'}.")

    @functools.wraps(found, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return found(*args, **kwargs)
        except CkptError:
            raise
        except Exception as error:
            raise CkptError(f"{function} raised {error!r}. Fix that function.") from error

    return call


def split_function(text: str) -> tuple[Path, str]:
    """The file and the name in "file.py:name"."""
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise CkptError(f"expected file.py:function, not {text!r}.")
    if not Path(file).is_file():
        raise CkptError(f"there is no file {file}.")
    return Path(file).resolve(), name


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations may name what is imported only for a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
