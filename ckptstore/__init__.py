"""Keep every checkpoint of a training run, and combine them into a better model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckptstore.checkpoint import Checkpoint as Checkpoint
    from ckptstore.comparison import Comparison as Comparison
    from ckptstore.comparison import compare as compare
    from ckptstore.errors import CkptError as CkptError
    from ckptstore.errors import DamageError as DamageError
    from ckptstore.errors import NotApplicableError as NotApplicableError
    from ckptstore.errors import PrunedError as PrunedError
    from ckptstore.errors import StorageError as StorageError
    from ckptstore.history import History as History
    from ckptstore.notices import notice as notice
    from ckptstore.recipes.base import Recipe as Recipe
    from ckptstore.recipes.vote import Vote as Vote
    from ckptstore.recipes.weights import Average as Average
    from ckptstore.recipes.weights import Merge as Merge
    from ckptstore.recording import Recording as Recording
    from ckptstore.registry import Strategy as Strategy
    from ckptstore.registry import strategy as strategy
    from ckptstore.runs import Run as Run
    from ckptstore.scoring.holdout import Holdout as Holdout
    from ckptstore.store import Store as Store
    from ckptstore.store import open as open
    from ckptstore.tensors import Tensors as Tensors
    from ckptstore.vote_files.folder import load_vote as load_vote

# Names load on first use: `ckpt record` imports this package into every child process.
_EXPORTS = {
    "checkpoint": ["Checkpoint"],
    "comparison": ["Comparison", "compare"],
    "errors": ["CkptError", "DamageError", "NotApplicableError", "PrunedError", "StorageError"],
    "scoring.holdout": ["Holdout"],
    "vote_files.folder": ["load_vote"],
    "history": ["History"],
    "notices": ["notice"],
    "recipes.base": ["Recipe"],
    "recipes.vote": ["Vote"],
    "recipes.weights": ["Average", "Merge"],
    "recording": ["Recording"],
    "registry": ["Strategy", "strategy"],
    "runs": ["Run"],
    "store": ["Store", "open"],
    "tensors": ["Tensors"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'ckptstore' has no attribute {name!r}")
        return getattr(importlib.import_module(f"ckptstore.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
