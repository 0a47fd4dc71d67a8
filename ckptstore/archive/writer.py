"""The one way that a checkpoint enters a run: claim it, write packs, publish the record."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from ckptstore.archive.claims import Claim, Purpose
from ckptstore.archive.documents import GROUP
from ckptstore.archive.layout import Listing, new_pack_name
from ckptstore.archive.packing import Original
from ckptstore.archive.packs import Shelf
from ckptstore.archive.parts import Part, write_part
from ckptstore.archive.records import Record, record_name
from ckptstore.archive.root import Archive, StoredRun
from ckptstore.archive.storage import DOCUMENT
from ckptstore.errors import CkptError, DamageError, PrunedError, StorageError
from ckptstore.parallel import ordered_map
from ckptstore.tensors import Tensors


@dataclass
class Draft:
    """A checkpoint's packs, durable but not yet named by any record."""

    compacted: bool
    parts: dict[str, Part] = field(default_factory=dict)
    new_packs: list[str] = field(default_factory=list)


def obstacle(run: StoredRun, purpose: Purpose, abandoned: bool) -> str | None:
    """Why a new writer may not claim this run now. Training takes precedence over upkeep."""
    holder = run.claims.get(run.listing.last_writer)
    if holder and run.busy and (holder.purpose, purpose) != ("compacting", "recording"):
        return f"process {holder.pid} on this machine is still {holder.purpose} it"
    trains_elsewhere = run.state == "open" and holder and holder.purpose == "recording"
    if trains_elsewhere and purpose != "recording" and not abandoned:
        return "another machine may still be recording it (if not, add --abandoned)"
    return None


class Writer:
    def __init__(
        self,
        archive: Archive,
        folder: str,
        purpose: Purpose,
        command: Sequence[str] = (),
        abandoned: bool = False,
    ) -> None:
        self._storage = storage = archive.storage
        self._claim = Claim.mine(purpose, command)
        archive.create()
        try:
            self.number, self._path, latest = _stake(archive, folder, self._claim, abandoned)
            archive.make_groups(Listing(folder).packs_folder)
            # Read again: the previous writer could still commit until the claim was published.
            self.run = archive.read_run(folder)
        except BaseException:
            self._claim.release()
            raise
        self.last_sequence = self.run.listing.last_sequence
        self.shelf = Shelf(storage, self.run.listing.packs_folder)
        self._committed: dict[str, Part] = {}
        # If it is still there now that the claim names its packs, they will stay.
        now = next(reversed(self.run.records), None)
        self._inherited = now if now and latest and now.parts == latest.parts else None
        self._strays: list[tuple[int, int]] = []

    @property
    def last_weights(self) -> Tensors | None:
        return part.packed if (part := self._committed.get("weights")) else None

    def draft(
        self,
        sequence: int,
        parts: Mapping[str, Tensors],
        *,
        compress: bool = False,
        original: Original | None = None,
    ) -> Draft:
        """Write what differs from this writer's last commit. `original` is that of the weights."""
        draft = Draft(compress)

        def new_name() -> str:
            draft.new_packs.append(new_pack_name(sequence, self.number))
            return draft.new_packs[-1]

        try:
            for name, tensors in parts.items():
                before = self._committed.get(name)
                # Weights arrive in reused buffers. The other parts are never changed in place.
                if before and name != "weights" and before.source() is tensors:
                    draft.parts[name] = before
                    continue
                known = original if name == "weights" else None
                write = partial(
                    write_part, self.shelf, new_name, tensors, compress=compress, original=known
                )
                if self._inherited and name in self._inherited.parts and not compress:
                    draft.parts[name] = self._write_after(self._inherited, name, write, draft)
                else:
                    draft.parts[name] = write(before)
            if draft.new_packs:
                self._storage.sync(self.shelf.folder)
        except BaseException:
            self.discard(draft)
            raise
        return draft

    def publish(self, draft: Draft, record: Record) -> Record:
        """The commit point."""
        packed = {name: part.packed for name, part in draft.parts.items()}
        record = replace(
            record,
            fingerprint=packed["weights"].fingerprint(),
            nbytes=packed["weights"].nbytes,
            writer=self.number,
            compacted=draft.compacted,
            parts={
                name: {"packs": [pack.ref for pack in part.packs], "aliases": dict(part.aliases)}
                for name, part in packed.items()
            },
            bases=sorted({name for part in packed.values() for name in part.ancestors()}),
        )
        try:
            self._require_place(record)
        except CkptError:
            self.discard(draft)
            raise
        # After a failure here the record may or may not exist. So its packs stay, its number is
        # spent, and nothing later may rely on either it or the commit before.
        self.last_sequence = max(self.last_sequence, record.sequence)
        self._committed, self._inherited = {}, None
        path = f"{self.run.listing.folder}/{record.name}"
        written = replace(record, supersedes=[*record.supersedes, *self._strays])
        if self._storage.publish(path, written.encode(path)):
            self._committed = draft.parts
            return written
        if self._claim.purpose != "recording":
            self.discard(draft)
            raise _displaced(record)
        # The writer before this one got a last commit in. The resume did not start from that.
        self._strays.append((record.sequence, record.sequence))
        return self.publish(draft, replace(record, sequence=record.sequence + 1))

    def discard(self, draft: Draft) -> None:
        with suppress(StorageError):  # a later prune collects them
            for name in draft.new_packs:
                self._storage.delete(f"{self.shelf.folder}/{name}")

    def close(self) -> None:
        self._claim.release()
        with suppress(StorageError):  # without the mark the run reads as interrupted, no worse
            self._storage.publish(f"{self._path}-closed-{self.last_sequence}", GROUP)

    def _write_after(
        self, record: Record, name: str, write: Callable[[Part | None], Part], draft: Draft
    ) -> Part:
        """Build on an earlier writer's commit, unless what would be shared with it is damaged."""
        try:
            part = write(Part(self.shelf.open(record.parts[name]["packs"])))
            for pack in part.packed.packs:
                if pack.name not in draft.new_packs:
                    pack.shards.read_through()
        except DamageError:
            return write(None)
        return part

    def _require_place(self, record: Record) -> None:
        listing = self.run.listing
        paths = [listing.claim_path(self.number + 1), self._path]
        if self._claim.purpose == "compacting":
            paths.append(f"{listing.folder}/{record_name(record.sequence, record.generation - 1)}")
        keys, workers = (f"{path}/{DOCUMENT}" for path in paths), 3 if self._storage.remote else 1
        displaced, held, *original = ordered_map(self._storage.exists, keys, workers)
        if displaced or not held:
            raise _displaced(record)
        if not all(original):
            raise PrunedError(f"a checkpoint of run {record.run!r} has just been pruned.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and self._claim.purpose == "copying":  # part of a run must not read as finished
            self._claim.release()
        else:
            self.close()


def _stake(
    archive: Archive, folder: str, claim: Claim, abandoned: bool
) -> tuple[int, str, Record | None]:
    """Publish the run's next claim. Returns its number, its path and the record it builds on."""
    for _ in range(4):  # the claim that got in first may be one that yields to this
        run = archive.read_run(folder)
        if why := obstacle(run, claim.purpose, abandoned):
            break
        number = run.listing.last_writer + 1
        path = run.listing.claim_path(number)
        archive.make_groups(folder.rpartition("/")[0], folder)
        latest = next(reversed(run.records), None)
        if latest and (latest.compacted or claim.purpose == "compacting"):
            latest = None
        packs = sorted(latest.packs) if latest else []
        document = replace(claim, after=run.listing.last_sequence, builds_on=packs).encode(path)
        if archive.storage.publish(path, document):
            return number, path, latest
    raise CkptError(
        f"run {run.name!r} has a writer already: {why or 'others keep claiming it'}. "
        "Wait for that to end, or use another run."
    )


def _displaced(record: Record) -> CkptError:
    return CkptError(
        f"run {record.run!r} was removed, or taken over by another writer. "
        "Record under another name to go on."
    )
