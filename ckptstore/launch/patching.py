"""Wrapping a framework's method for a while."""

import functools
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]
Undo = Callable[[], None]


def wrap_method(kind: type, name: str, wrapper: Method) -> Undo:
    """Until it is undone, a call of the method is `wrapper(method, *args, **kwargs)`."""
    original, inherited = getattr(kind, name), name not in vars(kind)
    current: Method = functools.partial(wrapper, original)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return current(*args, **kwargs)

    def undo() -> None:
        nonlocal current
        current = original
        if getattr(kind, name) is not method:  # another library has wrapped it since
            return
        if inherited:
            delattr(kind, name)
        else:
            setattr(kind, name, original)

    setattr(kind, name, method)
    return undo
