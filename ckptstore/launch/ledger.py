"""How the processes under one `ckpt record` share run names and report back: a temporary folder."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ckptstore.tensors import hash_text

VARIABLE = "CKPT_RECORD"
"""The environment variable that names the folder."""


@dataclass(frozen=True)
class Entry:
    """One spell of recording."""

    run: str
    exact_name: str
    closed: bool = False
    """False if its process ended, or still runs, with writes unconfirmed."""
    error: str | None = None
    """Why checkpoints were lost."""


@dataclass(frozen=True)
class Ledger:
    """A process may outlive the folder, and a disk may fill, so no write here ever fails."""

    folder: Path

    @classmethod
    def inherited(cls) -> Ledger | None:
        """The ledger of the `ckpt record` that started this process, if one did."""
        folder = os.environ.get(VARIABLE)
        return cls(Path(folder)) if folder else None

    def claim(self, name: str) -> bool:
        """Whether this is the first process to ask for a run name."""
        try:
            (self.folder / f"{hash_text(name)}.name").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def mark(self, place: str) -> None:
        """Tell the other processes that a finished fit went on from here."""
        with suppress(OSError):
            (self.folder / f"{place}.left").touch()

    def is_marked(self, place: str) -> bool:
        return os.path.exists(self.folder / f"{place}.left")

    def write(self, key: str, entry: Entry) -> None:
        """Add an entry, or replace the one with this key. Keys sort in order of time."""
        with suppress(OSError):
            draft = self.folder / f"{key}.draft"
            draft.write_text(json.dumps(asdict(entry)))
            draft.replace(draft.with_suffix(".entry"))

    def entries(self) -> list[Entry]:
        paths = sorted(self.folder.glob("*.entry"))
        return [Entry(**json.loads(path.read_text())) for path in paths]

    def add_fault(self, message: str) -> None:
        """Report training that went unrecorded. `boot/sitecustomize.py` does the same by hand."""
        with suppress(OSError):
            (self.folder / f"{os.getpid()}.fault").write_text(message, "utf-8")

    def faults(self) -> list[str]:
        return sorted({path.read_text("utf-8") for path in self.folder.glob("*.fault")})
