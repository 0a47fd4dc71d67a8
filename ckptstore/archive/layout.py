"""Where everything lies in a store, and what a run's folder says by its names alone."""

import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from ckptstore.archive.storage import Entry
from ckptstore.tensors import hash_text, plain_text

ROOT = "archive.zarr"
RUNS = f"{ROOT}/runs"
PACKS = f"{ROOT}/packs"
CACHE = f"{ROOT}/cache"

_RUN_ID = re.compile(r"[0-9a-f]{17}")
_ENTRY = re.compile(
    r"(?P<sequence>\d+)-(?:g(?P<generation>\d+)|(?P<mark>aside|pruned))"
    r"|writer-(?P<writer>\d+)(?:-closed-(?P<reached>\d+))?"
)
_PACK = re.compile(r"(\d+)-w(\d+)-[0-9a-f]+")


def name_folder(name: str) -> str:
    """The folder of all runs with this name. The hash keeps apart names that a slug confuses."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:32].strip("-") or "run"
    return f"{RUNS}/{slug}-{hash_text(plain_text(name))[:16]}"


def new_run_id(after: Iterable[str]) -> str:
    """An id that sorts by time, and after the given ones whatever this machine's clock says."""
    earlier = (int(other[:11], 16) + 1 for other in after if _RUN_ID.fullmatch(other))
    return f"{max(time.time_ns() // 10**6, 0, *earlier):011x}{os.urandom(3).hex()}"


def new_pack_name(sequence: int, writer: int) -> str:
    return f"{sequence:08d}-w{writer}-{os.urandom(4).hex()}"


def pack_origin(name: str) -> tuple[int, int] | None:
    """The sequence number and the writer that a pack was written for."""
    match = _PACK.fullmatch(name)
    return (int(match[1]), int(match[2])) if match else None


@dataclass
class Listing:
    """The entries of one run's folder."""

    folder: str
    records: dict[tuple[int, int], Entry] = field(default_factory=dict)
    """By sequence number and generation."""
    claims: dict[int, Entry] = field(default_factory=dict)
    closed: dict[int, int] = field(default_factory=dict)
    """For each writer that finished, the highest sequence number that it used."""
    aside: set[int] = field(default_factory=set)
    pruned: set[int] = field(default_factory=set)
    marks: list[Entry] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def packs_folder(self) -> str:
        return f"{PACKS}/{self.id}"

    @property
    def cache_folder(self) -> str:
        return f"{CACHE}/{self.id}"

    @property
    def documents(self) -> list[Entry]:
        """The entries whose content matters. A mark says all by its name."""
        return [*self.records.values(), *self.claims.values()]

    @property
    def newest(self) -> dict[int, Entry]:
        """Each checkpoint's newest generation, in order of sequence number."""
        hidden = self.aside | self.pruned
        return {s: entry for (s, _), entry in sorted(self.records.items()) if s not in hidden}

    @property
    def last_writer(self) -> int:
        return max(0, 0, *self.claims, *self.closed)

    @property
    def last_sequence(self) -> int:
        """No number up to this is used again, so a sequence number names one checkpoint."""
        used = (sequence for sequence, _ in self.records)
        return max(0, 0, *used, *self.closed.values(), *self.aside, *self.pruned)

    def claim_path(self, writer: int) -> str:
        return f"{self.folder}/writer-{writer}"

    def mark_path(self, sequence: int, mark: str) -> str:
        return f"{self.folder}/{sequence:08d}-{mark}"


def listings(entries: Iterable[Entry]) -> list[Listing]:
    """Sort the documents found in runs' folders by run, oldest run first."""
    found: dict[str, Listing] = {}
    for entry in entries:
        folder, name, _ = entry.key.rsplit("/", 2)
        match = _ENTRY.fullmatch(name)
        if not match:
            continue
        listing = found.get(folder) or found.setdefault(folder, Listing(folder))
        if match["generation"]:
            listing.records[int(match["sequence"]), int(match["generation"])] = entry
        elif match["mark"]:
            getattr(listing, match["mark"]).add(int(match["sequence"]))
            listing.marks.append(entry)
        elif match["reached"]:
            listing.closed[int(match["writer"])] = int(match["reached"])
            listing.marks.append(entry)
        else:
            listing.claims[int(match["writer"])] = entry
    return sorted((x for x in found.values() if _RUN_ID.fullmatch(x.id)), key=lambda x: x.id)


def folder_of(entry: Entry) -> str:
    return entry.key.rpartition("/")[0]
