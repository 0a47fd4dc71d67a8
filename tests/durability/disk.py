"""What a folder would hold after a kill or a power cut at each step of some work.

A kill leaves what the system calls have done so far. A power cut promises only what POSIX does: a
file's bytes as of its last fsync, and a folder's entries as of its own. Any later change may be
there or not, each independently of the others.
"""

import os
import random
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

_STEPS = ("mkdir", "rename", "replace", "unlink", "rmdir", "write", "fsync")
_IGNORED = (".staging", "index.sqlite")  # nothing reads the one, or trusts the other


class Disk:
    def __init__(self, root):
        self.promised = None
        """What the work has been told is done. It is handed back with each image."""
        self._root, self._held, self._lock = root, {}, threading.Lock()
        self._random = random.Random(0)
        self._images, self._last = {}, {}
        self._synced = self._scan()

    @contextmanager
    def watching(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in _STEPS:
                patch.setattr(os, name, self._watched(name, getattr(os, name)))
            yield self
        self._step()
        for descriptor in self._held.values():
            os.close(descriptor)

    def images(self, folder):
        """Each distinct outcome, written out in a folder of its own, with what was promised."""
        for number, (tree, promised) in enumerate(self._images):
            _write(Path(folder, str(number)), tree)
            yield Path(folder, str(number)), promised

    def _watched(self, name, real):
        def call(*arguments, **options):
            with self._lock:
                self._step()
                result = real(*arguments, **options)
                if name == "fsync":
                    inode = os.fstat(arguments[0]).st_ino
                    self._synced[inode] = self._scan().get(inode)
                return result

        return call

    def _step(self):
        now = self._scan()
        outcomes = [
            lambda change: True,  # a kill
            lambda change: False,
            lambda change: change == "removed",
            lambda change: change != "written",
            lambda change: self._random.random() < 0.5,
        ]
        for survives in outcomes:
            self._images[self._tree(self._root.stat().st_ino, now, survives), self.promised] = None

    def _tree(self, inode, now, survives):
        new = now.get(inode, self._last[inode])
        if isinstance(new, bytes):
            return new if survives("written") else self._synced.get(inode, b"")
        old, entries = self._synced.get(inode, {}), []
        for name in sorted({*old, *new}.difference(_IGNORED)):
            change = "added" if name in new else "removed"
            child = (new if survives(change) else old).get(name)
            if child is not None:
                entries.append((name, self._tree(child, now, survives)))
        return tuple(entries)

    def _scan(self):
        """By inode: a file's bytes, or the inode of each of a folder's entries."""
        found = {}

        def visit(path):
            inode = os.stat(path).st_ino
            if inode not in self._held:  # so that its number is never used again
                self._held[inode] = os.open(path, os.O_RDONLY)
            if os.path.isdir(path):
                found[inode] = {name: visit(f"{path}/{name}") for name in os.listdir(path)}
            else:
                found[inode] = Path(path).read_bytes()
            return inode

        visit(self._root)
        self._last.update(found)
        return found


def _write(path, tree):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
        return
    path.mkdir(parents=True)
    for name, child in tree:
        _write(path / name, child)
