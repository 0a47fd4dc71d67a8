"""Work done in order behind a training loop, and finished however the process ends."""

import _thread
import atexit
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Protocol

_WAIT, _CHAINED_WAIT = 1.0, 30.0  # seconds that a signal handler may hold up the main thread


class Line:
    """Runs jobs one after another."""

    def __init__(self) -> None:
        self.last = threading.Event()
        """Set once every job so far has ended."""
        self.last.set()

    def submit(self, job: Callable[[], object]) -> threading.Event:
        """Returns an event that is set when the job has ended."""
        before, done = self.last, threading.Event()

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
            self.last = done if thread.ident else before
        return done

    def drain(self) -> None:
        self.last.wait()


class Unfinished(Protocol):
    def finish(self) -> None:
        """Write what is pending and close, raising nothing."""


_unfinished: dict[Unfinished, Line] = {}
_due: list[threading.Event] = []  # what was pending at the first SIGTERM


def watch(work: Unfinished, line: Line) -> None:
    """Finish `work` at exit, and its `line` at a SIGTERM that the program does not handle."""
    _unfinished[work] = line
    if _in_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)


def release(work: Unfinished) -> None:
    _unfinished.pop(work, None)
    if not _unfinished and _in_main_thread() and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    # A handler installed later, such as Lightning's, may call this one. It decides what follows.
    if signal.getsignal(number) is not _on_sigterm:
        _all_set([line.last for line in _unfinished.values()], _CHAINED_WAIT)
        return
    if not _due:
        _due.extend(line.last for line in _unfinished.values())
    while not _all_set(_due, _WAIT):
        # The interrupted code may hold a lock that the writer needs, so let it run for a moment.
        with suppress(RuntimeError):  # no thread starts once the interpreter is ending
            _thread.start_new_thread(_signal_again, (number,))  # `threading` has locks too
            return
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _all_set(events: list[threading.Event], seconds: float) -> bool:
    """Whether they are within that time. It polls, since waiting on an event takes a lock."""
    deadline = time.monotonic() + seconds
    while not all(event.is_set() for event in events):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _signal_again(number: int) -> None:
    time.sleep(0.002)
    if hasattr(signal, "pthread_kill"):  # which also wakes the main thread from a sleep
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)


@atexit.register
def _at_exit() -> None:
    for work in list(_unfinished):
        work.finish()


def _after_fork() -> None:
    _unfinished.clear()
    _due.clear()
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
