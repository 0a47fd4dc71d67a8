"""Running a command so that signals reach it as they would without us: once each."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from ckptstore.errors import CkptError

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FORWARDED = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The command's exit code, or minus the signal that ended it."""
    with _forwarding() as children:
        try:
            children.append(subprocess.Popen(command, env=environment, close_fds=False))
        except OSError as error:
            hint = f" Try `ckpt record -- python {command[0]}`." * command[0].endswith(".py")
            if len(command) == 1 and " " in command[0] and not os.path.exists(command[0]):
                hint = " Leave out the quotes round the command."
            raise CkptError(f"cannot run {command[0]!r}: {error.strerror}.{hint}") from error
        return children[0].wait()


def exit_like(code: int) -> NoReturn:
    """End this process as the command ended. A shell stops its loop only if Ctrl-C killed us."""
    if code < 0 and -code in (signal.SIGINT, signal.SIGTERM):
        sys.stdout.flush()
        signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(128 - code if code < 0 else code)


@contextmanager
def _forwarding() -> Iterator[list[subprocess.Popen[bytes]]]:
    """Pass on signals that were sent to this process alone.

    Ctrl-C and job schedulers signal the whole group, the command included, and a second Ctrl-C
    would cut its clean-up short. An idle witness in the group tells which it was, by dying.
    """
    children: list[subprocess.Popen[bytes]] = []
    witnesses: list[subprocess.Popen[bytes]] = []
    with ExitStack() as stack:

        def summon() -> subprocess.Popen[bytes]:
            idle = [sys.executable, "-IS", "-c", "import sys; sys.stdin.read()"]
            quiet = subprocess.DEVNULL
            process = subprocess.Popen(idle, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
            return stack.enter_context(process)

        def forward(number: int, frame: object) -> None:
            try:
                witnesses[-1].wait(0.25)
                witnesses.append(summon())
            except subprocess.TimeoutExpired:
                if not children:
                    exit_like(-number)
                children[0].send_signal(number)

        if threading.current_thread() is threading.main_thread():
            witnesses.append(summon())
            for number in _FORWARDED:
                if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, forward))
        yield children
