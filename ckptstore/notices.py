"""What the library says while it works: notices and progress, both on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache

Advance = Callable[[int], object]
Bar = Callable[[str, int], AbstractContextManager[Advance]]


def _print(message: str) -> None:
    print(f"ckpt: {message}", file=sys.stderr, flush=True)


def _no_bar(label: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda amount: None)


_listener: ContextVar[Callable[[str], object]] = ContextVar("listener", default=_print)
bar: ContextVar[Bar] = ContextVar("bar", default=_no_bar)


def notice(message: str) -> None:
    """Tell the user something that is not an error."""
    _listener.get()(message)


@contextmanager
def collected() -> Iterator[list[str]]:
    """Gather this thread's notices in a list instead of printing them."""
    messages: list[str] = []
    with _listener.set(messages.append):
        yield messages


@contextmanager
def without_repeats() -> Iterator[None]:
    """Pass on each of this thread's notices only the first time."""
    with _listener.set(cache(_listener.get())):
        yield


@contextmanager
def progress(label: str, total: int) -> Iterator[Advance]:
    """Report long work. The command line draws the outermost one; the library is silent."""
    with bar.get()(label, total) as advance, bar.set(_no_bar):
        yield advance
