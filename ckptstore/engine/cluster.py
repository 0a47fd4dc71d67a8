"""Computing a lazy view's blocks on an executor's workers, which read the store themselves."""

import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ckptstore.errors import CkptError
from ckptstore.parallel import ordered_map
from ckptstore.tensors import Block, Tensors

_OUTSTANDING = 16


class OnExecutor(Tensors):
    """The same values as `tensors`, bit for bit: workers run the same code on the same blocks."""

    def __init__(self, tensors: Tensors, recipe: Any, executor: Executor) -> None:
        """`recipe` pickles small, and its `weights` are `tensors`."""
        self.specs, self.aliases = tensors.specs, tensors.aliases
        self._tensors, self._recipe, self._executor = tensors, recipe, executor

    def read_into(self, block: Block, out: np.ndarray) -> None:
        self._tensors.read_into(block, out)

    def _read_all(self, blocks: Sequence[Block]) -> Iterator[np.ndarray]:
        import cloudpickle  # a merge function may be a closure

        task = partial(_read, cloudpickle.dumps(self._recipe))
        for block, data in zip(
            blocks, ordered_map(task, blocks, _OUTSTANDING, self._executor), strict=True
        ):
            yield data.view(self.specs[block[0].name].dtype)

    def _read_all_into(self, jobs: Sequence[tuple[Block, np.ndarray]]) -> None:
        for (_, out), values in zip(jobs, self._read_all([job[0] for job in jobs]), strict=True):
            out[:] = values


def _read(recipe: bytes, block: Block) -> np.ndarray:
    return _weights(recipe).read(block).view(np.uint8)


@lru_cache(maxsize=4)
def _weights(recipe: bytes) -> Tensors:
    try:
        weights: Tensors = pickle.loads(recipe).weights
    except ImportError as error:
        raise CkptError(f"a worker lacks {error.name}. Install it on every worker.") from None
    return weights
