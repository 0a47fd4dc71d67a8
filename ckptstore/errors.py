"""The errors meant for users. Each message names the cause and the remedy."""

import importlib
from collections.abc import Iterable
from types import ModuleType


class CkptError(Exception):
    """The base of every error that ckptstore explains to its user."""


class NotApplicableError(CkptError):
    """A strategy or recipe does not suit these checkpoints. `compare` leaves such a row out."""


class DamageError(CkptError):
    """Stored bytes are missing or are not those that were written."""


class PrunedError(CkptError):
    """A checkpoint was removed after it had been chosen."""


class StorageError(CkptError):
    """The disk or the bucket refused an operation."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        from ckptstore.installing import extra_command

        raise CkptError(
            f"this needs {error.name}, which is not installed. Run `{extra_command(extra)}`."
        ) from error


def some(names: Iterable[object], limit: int = 12) -> str:
    """List names for a message, cutting a long list short."""
    words = [str(name) for name in names]
    more = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more
