"""A hash of the user's model factory, so that cached predictions do not outlive an edit to it."""

import ast
import importlib.util
import inspect
import re
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import xxhash

from ckptstore.functions import split_function
from ckptstore.tensors import hash_text

_PLAIN = (str, bytes, int, float, tuple, list, dict, np.ndarray, type(None))
_LIBRARIES = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])


def function_key(function: Any) -> str:
    """Covers the function's file, or else its code and the values and code that it names.

    Either way it covers the user's own modules that the file imports, and it runs none of them.
    """
    if isinstance(function, str):
        path, name = split_function(function)
        return hash_text(path.read_bytes(), name, _imported_by(path))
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
        yield _imported_by(Path(value.__code__.co_filename))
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
        for name, part in vars(value).items():  # a notebook's classes have no file
            # The annotations' function holds the class's namespace, and with it addresses.
            if isinstance(part, FunctionType) and not name.startswith("__annotate"):
                yield from _traits(part, seen)
            elif not name.startswith("_"):
                yield from _setting(part, value.__module__, seen)
    elif isinstance(value, np.ndarray):  # its repr leaves out the middle
        yield value.shape, value.dtype, xxhash.xxh3_128_hexdigest(value.tobytes())
    elif isinstance(value, _PLAIN):
        yield value
    else:
        # Without a repr of its own this holds an address, and the cache is merely missed.
        yield repr(value), _source_of(type(value))


def _setting(value: Any, module: str, seen: set[int]) -> Iterator[object]:
    """A class's attribute, as far as it reads the same in every process."""
    if isinstance(value, np.ndarray) or (isinstance(value, type) and value.__module__ == module):
        yield from _traits(value, seen)
    else:
        shown = sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
        yield re.sub(r" at 0x\w+", "", repr(shown))


def _source_of(value: Any) -> object:
    with suppress(TypeError, OSError):
        path = Path(inspect.getfile(value))
        return path.read_bytes(), _imported_by(path)
    return repr(value)


def _imported_by(start: Path) -> list[bytes]:
    """The text of the user's own modules that a file imports, directly or through others."""
    start = start.resolve()
    # The folder above is where a script's own change to `sys.path` usually leads.
    roots = [start.parent, start.parent.parent, Path.cwd()]
    found, waiting = {start}, [start] * _is_users(start)
    while waiting:
        file = waiting.pop()
        for level, names in _imports(file.read_bytes()):
            folders = file.parents[level - 1 : level] if level else [*roots, *_homes(names[0])]
            new = {path for folder in folders for path in _files(folder, names)} - found
            found |= new
            waiting += new
    return sorted(t for path in found - {start} for t in {path.read_bytes(), _first_read(path)})


@cache
def _first_read(path: Path) -> bytes:
    """A process goes on running a module as it imported it, whatever the file has become."""
    return path.read_bytes()


@lru_cache(maxsize=256)
def _imports(source: bytes) -> list[tuple[int, list[str]]]:
    """Each import's number of leading dots, and the parts of what may be a module's name."""
    found = []
    with suppress(SyntaxError, ValueError):  # importing it will say so
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                found += [(0, alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                package = node.module.split(".") if node.module else []
                found += [(node.level, [*package, alias.name]) for alias in node.names]
    return found


def _homes(name: str) -> list[Path]:
    """The folders in which Python finds a top-level module."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            return [
                Path(p).parent for p in spec.submodule_search_locations or [spec.origin or name]
            ]
    return []


def _files(folder: Path, names: list[str]) -> Iterator[Path]:
    for depth in range(1, len(names) + 1):
        stem = folder.joinpath(*names[:depth])
        files = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
        yield from filter(_is_users, map(Path.resolve, files))


def _is_users(path: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or any(map(path.is_relative_to, _LIBRARIES))) and path.is_file()
