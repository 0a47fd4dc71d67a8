"""A disposable SQLite cache of runs' documents. It saves reads and changes no answer."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ckptstore.archive.documents import is_intact
from ckptstore.archive.layout import folder_of
from ckptstore.archive.storage import Entry

_SCHEMA = "CREATE TABLE IF NOT EXISTS documents (key TEXT PRIMARY KEY, stamp TEXT, body BLOB)"
_WITHIN = "key > :folder || '/' AND key < :folder || '0'"  # '0' follows '/'


def create(path: Path) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)


def lookup(path: Path, folder: str, entries: Sequence[Entry]) -> dict[str, bytes]:
    """The cached documents below `folder` that are intact and whose files have not changed."""
    with _tolerant(path), _connected(path) as database:
        rows = database.execute(
            f"SELECT key, stamp, body FROM documents WHERE {_WITHIN}", {"folder": folder}
        )
        bodies = {(key, stamp): body for key, stamp, body in rows}
        return {
            entry.key: body
            for entry in entries
            if isinstance(body := bodies.get((entry.key, entry.stamp)), bytes)
            and is_intact(body)
            and f'"path":"{folder_of(entry)}"'.encode() in body
        }
    return {}


def remember(path: Path, documents: Mapping[Entry, bytes]) -> None:
    with _tolerant(path), _connected(path) as database, database:
        database.execute(_SCHEMA)
        rows = [(entry.key, entry.stamp, body) for entry, body in documents.items()]
        database.executemany("INSERT OR REPLACE INTO documents VALUES (?, ?, ?)", rows)


def forget(path: Path, folder: str) -> None:
    with _tolerant(path), _connected(path) as database, database:
        database.execute(f"DELETE FROM documents WHERE {_WITHIN}", {"folder": folder})


@contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    if path.is_symlink():
        raise sqlite3.OperationalError("a link could lead writes out of the store")
    # No WAL, which fails on network file systems; no journal file; no waiting for a lock.
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=0)) as database:
        database.executescript("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF")
        yield database


@contextmanager
def _tolerant(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError:  # absent, empty, locked, read-only or on a full disk
        pass
    except sqlite3.Error, UnicodeError, MemoryError:  # damaged: start it afresh
        with suppress(OSError):
            path.unlink()
            create(path)
