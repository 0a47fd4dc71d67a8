"""The user's choices about how models are run."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Runtime:
    """The options that `ensemble`, `predict` and `compare` share."""

    model: Callable[[], Any] | str | None = None
    """Builds the model where the store cannot: a function, or "file.py:function"."""
    task: str | None = None
    """What is predicted, where the recorded loss does not tell."""
    outputs: str | None = None
    """What the model's outputs are, where the recorded loss does not tell."""
    batch_size: int | None = None
    recalibrate: Any = None
    """Data on which to recompute the BatchNorm statistics of combined weights."""
    executor: Executor | None = None
    """Where the work runs, if not on this machine's threads."""
