"""Results go to standard output; progress to standard error."""

import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from ckptstore.notices import Advance

_QUIET_SECONDS = 0.5


def emit(as_json: bool, payload: Any, text: str) -> None:
    click.echo(json.dumps(_strict(payload), indent=2, default=str) if as_json else text)


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Advance]:
    """A bar that appears only on a terminal, and only once the work has proved to be long."""
    started, pending, bar = time.monotonic(), 0, None
    with ExitStack() as stack:

        def advance(amount: int) -> None:
            nonlocal pending, bar
            pending += amount
            if bar is None and sys.stderr.isatty() and time.monotonic() > started + _QUIET_SECONDS:
                bar = stack.enter_context(
                    click.progressbar(length=total, label=label, file=sys.stderr)
                )
            if bar is not None:
                bar.update(pending)
                pending = 0

        yield advance


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
