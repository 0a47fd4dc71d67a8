"""Writing a file or folder so that a crash leaves the old one or the new one, never a mixture."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from ckptstore.errors import CkptError, StorageError, some
from ckptstore.syncing import sync_file, sync_folder

MANIFEST = ".ckptstore-export.json"
"""Lists what an export put in a folder: all that a later export may remove."""

_TEMPORARY = re.compile(r"\.ckpt-tmp-(\d+)-[0-9a-f]{8}-")


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[Path]:
    """An empty temporary file, with the same ending, that becomes `path` if the block succeeds."""
    with _beside(path) as (target, temporary):
        if target.exists() and not target.is_file():
            kind = "a folder" if target.is_dir() else "not an ordinary file"
            raise CkptError(f"{str(path)!r} is {kind}. Choose another name for the output.")
        temporary.touch(exist_ok=False)
        if target.exists():
            temporary.chmod(target.stat().st_mode & 0o777 | 0o600)
        yield temporary
        _sync(temporary)
        temporary.replace(target)


@contextmanager
def replacing_folder(path: str | PathLike[str]) -> Iterator[Path]:
    """The same for a folder. One that holds anything but an earlier export is refused."""
    with _beside(path) as (target, temporary):
        _refuse_foreign(target)
        temporary.mkdir()
        if target.exists():
            shutil.copymode(target, temporary)
        yield temporary
        (temporary / MANIFEST).write_text(json.dumps(_contents(temporary)))
        for entry in [*temporary.rglob("*"), temporary]:
            _sync(entry)
        _refuse_foreign(target)
        if not target.exists():
            temporary.rename(target)
            return
        # No portable call swaps two folders. After a kill in between, the old one is found here.
        old = target.with_name(f"{target.name}.old-{os.urandom(4).hex()}")
        target.rename(old)
        try:
            temporary.rename(target)
        except BaseException:
            old.rename(target)
            raise
        _sync(target.parent)
        shutil.rmtree(old)


@contextmanager
def _beside(path: str | PathLike[str]) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(path))  # a link keeps pointing at the result
    tail = Path(path).name[-40:]
    temporary = target.parent / f".ckpt-tmp-{os.getpid()}-{os.urandom(4).hex()}-{tail}"
    try:
        if not target.parent.is_dir():
            raise CkptError(
                f"cannot write {str(path)!r}: there is no folder {str(target.parent)!r}. "
                "Create it, or choose another."
            )
        _sweep(target.parent, tail)
        yield target, temporary
        _sync(target.parent)
    except OSError as error:
        raise StorageError(
            f"cannot write {str(path)!r}: {error.strerror or error}. "
            "Check the folder's permissions and free space, or choose another."
        ) from error
    finally:
        _remove(temporary)


def _sweep(folder: Path, tail: str) -> None:
    """Remove what killed exports to the same destination left."""
    for name in os.listdir(folder):
        if (match := _TEMPORARY.match(name)) and name[match.end() :] == tail:
            import psutil

            if not psutil.pid_exists(int(match[1])):
                _remove(folder / name)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _refuse_foreign(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise CkptError(f"{str(folder)!r} is a file, and this export is a folder. Rename one.")
    ours = []
    with suppress(FileNotFoundError, ValueError):
        ours = [MANIFEST, *json.loads((folder / MANIFEST).read_bytes())]
    if foreign := sorted(set(_contents(folder)).difference(ours)):
        raise CkptError(
            f"{str(folder)!r} holds files that no export wrote: {some(foreign, 3)}. "
            "Name a new or empty folder."
        )
    if folder == Path.cwd():
        raise CkptError("an export cannot replace the current folder. Name a new one.")


def _contents(folder: Path) -> list[str]:
    return [entry.relative_to(folder).as_posix() for entry in folder.rglob("*")]


def _sync(path: Path) -> None:
    if path.is_dir():
        sync_folder(str(path))
    else:
        with path.open("r+b") as file:
            sync_file(file.fileno())
