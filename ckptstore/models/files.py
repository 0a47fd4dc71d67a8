"""A blueprint's files, on their way from and to the folders that frameworks save and load."""

import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from ckptstore.errors import CkptError


def saved_by(save: Callable[[str], object]) -> dict[str, bytes]:
    """What `save(folder)` writes."""
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        paths = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        path = folder / inside(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def inside(name: str) -> str:
    """The name, unless it would lead out of a folder on any system."""
    path = PurePosixPath(name.replace("\\", "/"))
    if not path.parts or path.is_absolute() or ".." in path.parts or re.search(r"(^|/).:", name):
        raise CkptError(f"the model's file {name!r} lies outside its folder. Save the model again.")
    return name
