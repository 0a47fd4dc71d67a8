"""Doing work concurrently, with a bounded amount outstanding."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice

# Memory bandwidth runs out at about four threads, and each one holds its own buffers.
THREADS = min(os.process_cpu_count() or 1, 4)
WAITING_THREADS = min(2 * THREADS, 4)
"""For work that also waits on a disk."""
REMOTE_THREADS = 8
"""For reading blocks over a network."""

_thread = threading.local()


def together(remote: bool) -> int:
    """How many small requests to have under way at once."""
    return REMOTE_THREADS if remote else 1


def is_abandoned() -> bool:
    """Whether nothing waits for this thread's result any more, as after Ctrl-C."""
    return any(ended.is_set() for ended in getattr(_thread, "callers", ()))


@contextmanager
def _pool(threads: int) -> Iterator[Executor]:
    """Leaving it waits for its threads, whose work counts as abandoned from then on."""
    callers = (*getattr(_thread, "callers", ()), ended := threading.Event())
    with ThreadPoolExecutor(threads, "ckptstore", setattr, (_thread, "callers", callers)) as pool:
        try:
            yield pool
        finally:
            ended.set()


def ordered_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int = THREADS,
    executor: Executor | None = None,
    threads: int | None = None,
) -> Generator[Result]:
    """Yield `function(item)` in order, with at most `workers + 1` results outstanding.

    They are computed on `executor`, or else on `threads` threads: by default, `workers`.
    """
    items = iter(items)
    first = list(islice(items, 2))
    inline = executor is None and (workers == 1 or len(first) < 2)
    items = chain(iter(first), items)
    del first
    if inline:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    with ExitStack() as stack:
        pool = executor or stack.enter_context(_pool(threads or workers))
        stack.callback(lambda: [future.cancel() for future in pending])
        for item in items:
            try:
                pending.append(pool.submit(function, item))
            except RuntimeError:
                if executor:
                    raise
                # Thread pools refuse work once the main thread has ended; writers drain then.
                pending.append(Future())
                pending[-1].set_result(function(item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def for_each[Item](function: Callable[[Item], object], items: Iterable[Item], workers: int) -> None:
    """Call `function` on every item, concurrently. Of those that fail, the earliest is raised.

    No result is waited for, so each thread, this one too, takes another item as soon as it is free.
    """
    todo = deque(enumerate(items))
    failures: dict[int, BaseException] = {}

    def work() -> None:
        while not failures:
            try:
                number, item = todo.popleft()
            except IndexError:
                return
            try:
                function(item)
            except BaseException as error:
                failures[number if isinstance(error, Exception) else -1] = error  # Ctrl-C is first

    with _pool(workers) as pool:
        try:
            with suppress(RuntimeError):  # as above
                for _ in range(min(workers, len(todo)) - 1):
                    pool.submit(work)
            work()
        finally:
            todo.clear()
        if -1 not in failures:
            pool.shutdown()
    if failures:
        raise failures[min(failures)]
