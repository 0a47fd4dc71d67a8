"""Work done in order behind a training loop, and finished however the process ends."""

import atexit
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Protocol


class Line:
    """Runs jobs one after another. It holds no lock, so a signal handler may wait for it."""

    def __init__(self) -> None:
        self._last = threading.Event()
        self._last.set()

    def submit(self, job: Callable[[], object]) -> threading.Event:
        """Returns an event that is set when the job has ended."""
        before, done = self._last, threading.Event()

        def run() -> None:
            time.sleep(0.001)  # lets go of the interpreter, so that the caller gets back to work
            before.wait()
            try:
                job()
            finally:
                done.set()

        # A plain thread, because pools refuse work once the main thread has ended.
        thread = threading.Thread(target=run, name="ckptstore-writer", daemon=False)
        try:
            thread.start()
        except RuntimeError:  # so late in shutdown that no thread can start
            run()
        finally:
            self._last = done if thread.ident else before
        return done

    def drain(self) -> None:
        self._last.wait()


class Unfinished(Protocol):
    def finish(self) -> None:
        """Write what is pending and close, raising nothing."""

    def drain(self) -> None:
        """Write what is pending, raising nothing."""


_unfinished: dict[Unfinished, None] = {}


def watch(work: Unfinished) -> None:
    """Finish `work` at exit, and at a SIGTERM that the program does not handle itself."""
    _unfinished[work] = None
    if _in_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)


def release(work: Unfinished) -> None:
    _unfinished.pop(work, None)
    if not _unfinished and _in_main_thread() and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    # A handler installed later, such as Lightning's, may call this one. It decides what follows.
    ours = signal.getsignal(number) is _on_sigterm
    for work in list(_unfinished):
        work.drain()
    if ours:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


@atexit.register
def _at_exit() -> None:
    for work in list(_unfinished):
        work.finish()


def _after_fork() -> None:
    _unfinished.clear()
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
