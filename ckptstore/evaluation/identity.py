"""A hash of the user's model factory, so that cached predictions do not outlive an edit to it."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from ckptstore.data import split_function
from ckptstore.tensors import hash_text

_PLAIN = (str, bytes, int, float, tuple, list, dict, type(None))


def function_key(function: Any) -> str:
    """Covers the function's file, or else its code and the values and code that it names."""
    if isinstance(function, str):
        path, name = split_function(function)
        return hash_text(path.read_bytes(), name)
    return hash_text(*_traits(function, set()))


def _traits(value: Any, seen: set[int]) -> Iterator[object]:
    if id(value) in seen:
        return
    if isinstance(value, CodeType):
        yield value.co_code, value.co_names
        for constant in value.co_consts:
            yield from _traits(constant, seen)
    elif isinstance(value, partial):
        for part in (value.func, *value.args, value.keywords):
            yield from _traits(part, seen)
    elif isinstance(value, FunctionType):
        seen.add(id(value))
        named = inspect.getclosurevars(value)
        for part in (value.__code__, value.__defaults__, value.__kwdefaults__):
            yield from _traits(part, seen)
        for part in named.nonlocals.values():
            yield from _traits(part, seen)
        for _, part in sorted(named.globals.items()):
            # A library's functions lead on through all of the library.
            if isinstance(part, _PLAIN) or getattr(part, "__module__", None) == value.__module__:
                yield from _traits(part, seen)
            else:
                yield _source_of(part)
    elif isinstance(value, type):
        seen.add(id(value))
        yield value.__qualname__, _source_of(value)
        for method in vars(value).values():  # a notebook's classes have no file
            if isinstance(method, FunctionType):
                yield from _traits(method, seen)
    elif isinstance(value, _PLAIN):
        yield value
    else:
        # Without a repr of its own this holds an address, and the cache is merely missed.
        yield repr(value), _source_of(type(value))


def _source_of(value: Any) -> object:
    with suppress(TypeError, OSError):
        return Path(inspect.getfile(value)).read_bytes()
    return repr(value)
