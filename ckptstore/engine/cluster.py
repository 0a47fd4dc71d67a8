"""Work on an executor's workers, which read the store themselves."""

import os
import pickle
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from ckptstore.blocks import Block
from ckptstore.errors import CkptError, DamageError, PrunedError, StorageError, require
from ckptstore.notices import notice
from ckptstore.parallel import ordered_map
from ckptstore.redaction import redact
from ckptstore.tensors import Tensors

_FEWEST_OUTSTANDING = 4
_MOST_OUTSTANDING = 64  # finished results wait in this process's memory
_UNKNOWN_THREADS = 8


def dumps(value: object) -> bytes:
    """Pickle for a worker. cloudpickle also takes closures, and a script's functions by value."""
    try:
        from cloudpickle import dumps as by_value
    except ImportError:
        with suppress(pickle.PicklingError, AttributeError):
            return pickle.dumps(value)
        by_value = require("cloudpickle", "dask").dumps
    try:
        return bytes(by_value(value))
    except (pickle.PicklingError, TypeError) as error:
        raise CkptError(
            f"the work cannot be sent to the workers: {error}. Keep such objects out of the "
            "functions that they run."
        ) from error


def on_workers[Item, Result](
    executor: Any, task: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `task(item)` in order, from an Executor or a Dask Client."""
    if hasattr(executor, "get_executor"):
        executor = executor.get_executor()
    if type(executor).__module__ == "distributed.cfexecutor":
        executor = _OnDask(executor)
    if not callable(getattr(executor, "submit", None)):
        raise CkptError(
            "executor must be a concurrent.futures.Executor or a Dask Client, "
            f"not {type(executor).__name__}."
        )
    unanswered: deque[Item] = deque()

    def tickets() -> Iterator[Callable[[], Result]]:
        for item in items:
            unanswered.append(item)
            yield partial(task, item)

    # Dask reuses the result of an equal task, however old, so no two calls are equal.
    attend = partial(_attend, os.urandom(16))
    try:
        outstanding = min(max(2 * _threads(executor), _FEWEST_OUTSTANDING), _MOST_OUTSTANDING)
        for result in ordered_map(attend, tickets(), outstanding, executor):
            unanswered.popleft()
            yield result
    except PrunedError, DamageError:
        # A worker without the store sees just what a pruning leaves. This machine can tell.
        task(unanswered[0])
        raise StorageError(
            "a worker cannot find checkpoints that this machine can read. Mount the store at the "
            "same path on every worker, or `ckpt copy` the runs to a bucket that all can reach."
        ) from None
    except StorageError as error:
        raise StorageError(f"on a worker, {error} Workers use their own environment.") from None
    except CkptError:
        raise
    except ImportError as error:
        lacking = error.name or "a module"
        raise CkptError(f"a worker lacks {lacking}. Install it on every worker.") from None
    except Exception as error:
        cause = redact(f"{type(error).__name__}: {error}".partition("\n")[0]).rstrip(".: ")
        raise CkptError(f"the workers failed ({cause}). See their logs.") from error


def _attend[Result](_call: bytes, ticket: Callable[[], Result]) -> Result:
    return ticket()


class _OnDask(Executor):
    """Dask's own executor takes a result for an error if its worker dies just after sending it."""

    def __init__(self, executor: Any) -> None:
        self.client, self._options = executor._client, executor._kwargs
        if self.client.status == "closed":
            raise CkptError("the Dask client is closed. Save or predict within its `with` block.")

    def submit[Result](
        self, function: Callable[..., Result], /, *args: Any, **kwargs: Any
    ) -> Future[Result]:
        from asyncio import run_coroutine_threadsafe

        async def fetch(future: Any) -> Any:
            return await future

        submitted = self.client.submit(function, *args, **kwargs, **self._options)
        return run_coroutine_threadsafe(fetch(submitted), self.client.loop.asyncio_loop)


def _threads(executor: Executor) -> int:
    """Executors have no public way to tell their size."""
    if not isinstance(executor, _OnDask):
        return int(getattr(executor, "_max_workers", _UNKNOWN_THREADS))
    if not (threads := sum(executor.client.nthreads().values())):
        notice("the cluster has no workers yet. Waiting for some.")
    return threads or _UNKNOWN_THREADS


class OnExecutor(Tensors):
    """The same values as `tensors`, bit for bit: workers run the same code on the same blocks."""

    remote = True

    def __init__(self, tensors: Tensors, recipe: Any, executor: Executor) -> None:
        """`recipe` pickles small, and its `weights` are `tensors`."""
        self.specs, self.aliases = tensors.specs, tensors.aliases
        self._recipe, self._executor = recipe, executor

    def read_into(self, block: Block, out: np.ndarray) -> None:
        self._read_all_into([(block, out)])

    @cached_property
    def _task(self) -> Callable[[Block], np.ndarray]:
        # Every task carries the recipe, whose members' records are much alike.
        return partial(_read, zlib.compress(dumps(self._recipe)))

    def _read_all(self, blocks: Sequence[Block]) -> Iterator[np.ndarray]:
        for block, data in zip(blocks, on_workers(self._executor, self._task, blocks), strict=True):
            yield data.view(self.specs[block[0].name].dtype)

    def _read_all_into(self, jobs: Sequence[tuple[Block, np.ndarray]]) -> None:
        for (_, out), values in zip(jobs, self._read_all([job[0] for job in jobs]), strict=True):
            out[:] = values


def _read(recipe: bytes, block: Block) -> np.ndarray:
    return _weights(recipe).read(block).view(np.uint8)


@lru_cache(maxsize=4)
def _weights(recipe: bytes) -> Tensors:
    weights: Tensors = pickle.loads(zlib.decompress(recipe)).weights
    return weights
