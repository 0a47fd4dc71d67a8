"""A blueprint's files, on their way from and to the folders that frameworks save and load."""

import json
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ckptstore.errors import CkptError, some
from ckptstore.notices import notice
from ckptstore.redaction import is_secret_by_name


def saved_by(save: Callable[[str], object]) -> dict[str, bytes]:
    """What `save(folder)` writes."""
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        paths = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def without_tokens(name: str, data: bytes) -> bytes:
    """A config of transformers keeps any argument that it was loaded with and did not know."""
    with suppress(ValueError, AttributeError):  # whatever loads it will report that
        settings = json.loads(data) if name.endswith("config.json") else {}
        secret = [k for k, v in settings.items() if isinstance(v, str) and is_secret_by_name(k, v)]
        if secret:
            notice(f"leaving {some(secret)} out of {name!r}: it seems to be a secret.")
            return json.dumps({k: settings[k] for k in settings if k not in secret}).encode()
    return data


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
