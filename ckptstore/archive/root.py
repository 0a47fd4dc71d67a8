"""The archive as a whole: opening it, and reading runs' folders."""

import json
import operator
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from ckptstore.archive import index
from ckptstore.archive.claims import Claim
from ckptstore.archive.documents import GROUP, check_format, seal
from ckptstore.archive.folder import Folder
from ckptstore.archive.layout import CACHE, PACKS, ROOT, RUNS, Listing, folder_of, listings
from ckptstore.archive.records import Record, current
from ckptstore.archive.storage import DOCUMENT, Entry, Storage
from ckptstore.errors import CkptError, DamageError, require
from ckptstore.parallel import ordered_map

ROOT_DOCUMENT = seal(ROOT, {})
REPAIR = "Run `ckpt verify --repair` to set the damage aside."
SUFFIX_LENGTH = 6
_BYSTANDERS = {"lost+found", "Thumbs.db", "desktop.ini"}


def open_storage(location: str | os.PathLike[str]) -> Storage:
    if not (text := os.fspath(location)):
        raise CkptError("the store's location is empty. Name a folder or a bucket URL.")
    if not (url := re.match(r"([A-Za-z][\w+]+):/(/?)", text)):
        return Folder(text)
    if not url[2]:
        raise CkptError(
            f"a bucket's URL starts {url[1]}://, and this one has one slash. "
            "In Python, pass it as text: a Path drops the other."
        )
    require("obstore", "cloud")
    from ckptstore.archive.bucket import Bucket

    return Bucket(text)


@dataclass
class StoredRun:
    """A run's documents, read at one moment."""

    listing: Listing
    generations: dict[tuple[int, int], Record] = field(default_factory=dict)
    claims: dict[int, Claim] = field(default_factory=dict)
    damage: dict[Entry, str] = field(default_factory=dict)

    @property
    def records(self) -> list[Record]:
        """Every checkpoint's newest readable record, superseded ones too, by sequence number."""
        newest = self.listing.newest
        entries = self.listing.records
        return [r for at, r in sorted(self.generations.items()) if newest.get(at[0]) == entries[at]]

    @property
    def damaged(self) -> list[str]:
        """What is wrong with the records that count."""
        return [self.damage[e] for e in self.listing.newest.values() if e in self.damage]

    @property
    def name(self) -> str:
        """The name that the run was given, or its folder's if no record can tell."""
        return next((r.run for r in self.generations.values()), self.listing.folder.split("/")[-2])

    @property
    def exact_name(self) -> str:
        return f"{self.name}@{self.listing.id[-SUFFIX_LENGTH:]}"

    @property
    def command(self) -> Sequence[str]:
        return next((claim.command for _, claim in sorted(self.claims.items())), ())

    @property
    def state(self) -> str:
        """finished, interrupted, what its writer is doing, or open if that is on another host."""
        for writer in range(self.listing.last_writer, 0, -1):
            if writer in self.listing.closed:
                return "finished"
            claim = self.claims.get(writer)
            if claim is None or (alive := claim.alive) is None:
                break
            if alive:
                return claim.purpose
            if claim.purpose != "compacting":  # a killed compaction leaves the run as it was
                return "interrupted"
        return "open"

    @property
    def busy(self) -> bool:
        """Whether a process on this machine is writing it."""
        return self.state not in ("finished", "interrupted", "open")

    def require_whole(self) -> StoredRun:
        if damaged := self.damaged:
            raise DamageError(f"run {self.name!r} has a damaged record: {damaged[0]}. {REPAIR}")
        return self

    def current(self) -> list[Record]:
        """The run's history, unless a damaged record might have changed it."""
        return current(self.require_whole().records)


class Archive:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._checked = False

    def exists(self) -> bool:
        """Whether a store is here. A place that holds something else is an error."""
        if self._checked:
            return True
        try:
            document = self.storage.get(f"{ROOT}/{DOCUMENT}")
        except FileNotFoundError:
            names = {name for name in self.storage.children("") if not name.startswith(".")}
            runs = self.list()
            if self.storage.exists(f"{ROOT}/{DOCUMENT}"):  # another process has just made it
                return self.exists()
            if runs:
                raise DamageError(f"{ROOT}/{DOCUMENT} is missing. {REPAIR}") from None
            if names - _BYSTANDERS or os.path.isfile(self.storage.location):
                raise self._not_a_store() from None
            return False
        if document != ROOT_DOCUMENT:
            with suppress(ValueError, LookupError, TypeError):
                check_format(json.loads(document)["attributes"]["ckptstore"])
            if not self.list():
                raise self._not_a_store()
            raise DamageError(f"{ROOT}/{DOCUMENT} is damaged. {REPAIR}")
        self._checked = True
        return True

    def require(self) -> None:
        if not self.exists():
            raise CkptError(
                f"there is no store at {self.storage.location}. "
                "Name one with --store, or make one with `ckpt record -- python train.py`."
            )

    def requiring[Result](self, read: Callable[[], Result]) -> Result:
        """`require`, then `read`. In a bucket they go together, which saves a round trip."""
        calls: list[Callable[[], Any]] = [self.require, read]
        together = self.storage.remote and not self._checked
        _, result = ordered_map(operator.call, calls, 2 if together else 1)
        return cast(Result, result)

    def create(self) -> None:
        """Get ready to write, making the store if there is none."""
        self._checked = False
        existed = self.exists()
        self.storage.prepare()
        if not existed:
            self.storage.publish(ROOT, ROOT_DOCUMENT)
        self.storage.sync("")
        self.make_groups(RUNS, PACKS, CACHE)
        index.create(self.storage.index_path)

    def make_groups(self, *folders: str) -> None:
        for folder in folders:
            key = f"{folder}/{DOCUMENT}"
            if self.storage.exists(key):  # whoever made it may have died before syncing
                self.storage.sync(folder.rpartition("/")[0])
            elif not self.storage.publish(folder, GROUP) and not self.storage.exists(key):
                self.storage.put(key, [GROUP])  # an interrupted removal left it bare

    def list(self, folder: str = RUNS) -> Sequence[Listing]:
        """The runs in the whole store, under one name, or in one run's folder."""
        return listings(self.storage.documents(folder, 4 - folder.count("/")))

    def read(self, folder: str = RUNS) -> Sequence[StoredRun]:
        """Like `list`, with the documents read."""
        found = self.list(folder)
        documents = self._fetch(folder, [entry for x in found for entry in x.documents])
        runs = []
        for listing in found:
            if all(entry.key in documents for entry in listing.documents):
                runs.append(_parse(listing, documents))
            else:  # pruned or compacted since it was listed
                runs += self.read(listing.folder)
        return runs

    def read_run(self, folder: str) -> StoredRun:
        return next(iter(self.read(folder)), StoredRun(Listing(folder)))

    def firsthand(self) -> Archive:
        """For a job that deletes or verifies, and so must not go by the index."""
        return _Firsthand(self.storage)

    def _fetch(self, folder: str, entries: Sequence[Entry]) -> dict[str, bytes]:
        path = self.storage.index_path
        if self.storage.remote:
            index.create(path)
        documents = index.lookup(path, folder, entries) if entries else {}
        if fetched := self._get_all([entry for entry in entries if entry.key not in documents]):
            index.remember(path, fetched)
        return documents | {entry.key: body for entry, body in fetched.items()}

    def _get_all(self, entries: Sequence[Entry]) -> dict[Entry, bytes]:
        bodies = ordered_map(self._get, entries, 32 if self.storage.remote else 1)
        return {e: body for e, body in zip(entries, bodies, strict=True) if body is not None}

    def _get(self, entry: Entry) -> bytes | None:
        with suppress(FileNotFoundError):
            return self.storage.get(entry.key)
        return None

    def _not_a_store(self) -> CkptError:
        return CkptError(
            f"{self.storage.location} is not a ckptstore store, and is not empty. Name another "
            "place. To read checkpoint files, use `ckpt import`."
        )


class _Firsthand(Archive):
    """Lists a run afresh each time, but reads a document again only if its file has changed."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._seen: dict[Entry, bytes] = {}

    def firsthand(self) -> Archive:
        return self

    def _fetch(self, folder: str, entries: Sequence[Entry]) -> dict[str, bytes]:
        kept = {entry: self._seen[entry] for entry in entries if entry in self._seen}
        self._seen = kept | self._get_all([entry for entry in entries if entry not in kept])
        return {entry.key: body for entry, body in self._seen.items()}


def _parse(listing: Listing, documents: dict[str, bytes]) -> StoredRun:
    run = StoredRun(listing)
    for at, entry in listing.records.items():
        try:
            run.generations[at] = Record.decode(folder_of(entry), documents[entry.key])
        except DamageError as error:
            run.damage[entry] = str(error)
    for writer, entry in listing.claims.items():
        try:
            run.claims[writer] = Claim.decode(folder_of(entry), documents[entry.key])
        except DamageError as error:
            run.damage[entry] = str(error)
    return run
