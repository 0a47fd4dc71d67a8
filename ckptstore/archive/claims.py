"""Who writes to a run.

Each writer publishes a numbered claim, and commits only while no higher claim exists. That,
not a lock, keeps two writers apart. Knowing whether a claim's process lives is a courtesy that
lets a newcomer be refused instead of the writer already at work.
"""

import os
import platform
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

from ckptstore.archive.documents import seal, unseal
from ckptstore.tensors import hash_text

Purpose = Literal["recording", "compacting", "copying"]

# A full disk has no room for the mark that closes a claim, but this process still knows.
_released: set[tuple[int, float]] = set()


@dataclass(frozen=True)
class Claim:
    purpose: Purpose
    command: Sequence[str]
    host: str
    machine: str
    pid: int
    born: float
    time: float
    after: int = 0
    """The run's highest sequence number when it was claimed, or -1 if that is not known."""
    builds_on: Sequence[str] = ()
    """Earlier writers' packs that this one's first commit may name, which pruning must spare."""

    @classmethod
    def mine(cls, purpose: Purpose, command: Sequence[str]) -> Claim:
        pid = os.getpid()
        return cls(purpose, command, platform.node(), _machine(), pid, _born(pid) or 0, time.time())

    @classmethod
    def unknown(cls) -> Claim:
        """Stands in for a damaged claim."""
        return cls("recording", (), "", "", 0, 0, 0, after=-1)

    @property
    def alive(self) -> bool | None:
        """Whether the writer is still at work. None if that cannot be seen from here."""
        if self.machine != _machine():
            return None
        if (self.pid, self.time) in _released:
            return False
        import psutil

        try:
            born = _born(self.pid)
        except psutil.Error:  # another user's process may be hidden, and yet alive
            return None if psutil.pid_exists(self.pid) else False
        return born is not None and abs(born - self.born) < 2

    def release(self) -> None:
        _released.add((self.pid, self.time))

    def encode(self, path: str) -> bytes:
        return seal(path, asdict(self))

    @classmethod
    def decode(cls, path: str, document: bytes) -> Claim:
        attributes = unseal(path, document)["attributes"]
        return cls(**{field.name: attributes[field.name] for field in fields(cls)})


def _machine() -> str:
    """Equal for two processes only if each can see the other's process id."""
    parts = [platform.node()]
    with suppress(OSError):  # Linux: containers and clones may share a host name
        parts += [
            Path("/proc/sys/kernel/random/boot_id").read_text(),
            os.readlink("/proc/self/ns/pid"),
        ]
    return hash_text(parts)


def _born(pid: int) -> float | None:
    """When a live process started, in seconds after boot, so that setting the clock is harmless."""
    import psutil

    process = psutil.Process(pid)
    if process.status() == psutil.STATUS_ZOMBIE:
        return None
    return process.create_time() - psutil.boot_time()
