"""The one way that a checkpoint enters a run: claim it, write packs, publish the record."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Self

from ckptstore.archive.claims import Claim, Purpose
from ckptstore.archive.documents import GROUP
from ckptstore.archive.layout import new_pack_name
from ckptstore.archive.packs import Shelf
from ckptstore.archive.parts import Part, write_part
from ckptstore.archive.records import Record
from ckptstore.archive.root import Archive
from ckptstore.archive.storage import DOCUMENT
from ckptstore.errors import CkptError, StorageError
from ckptstore.parallel import ordered_map
from ckptstore.tensors import Tensors


@dataclass
class Draft:
    """A checkpoint's packs, durable but not yet named by any record."""

    compacted: bool
    parts: dict[str, Part] = field(default_factory=dict)
    new_packs: list[str] = field(default_factory=list)


class Writer:
    def __init__(
        self, archive: Archive, folder: str, purpose: Purpose, command: Sequence[str] = ()
    ) -> None:
        self._storage = storage = archive.storage
        archive.create()
        before = archive.read_run(folder)
        holder = before.claims.get(before.listing.last_writer)
        # Training takes precedence: a compaction that loses its claim just stops.
        yields = holder and (holder.purpose, purpose) == ("compacting", "recording")
        if holder and before.state == holder.purpose and not yields:
            raise CkptError(
                f"run {before.name!r} has a writer already: process {holder.pid} on this machine "
                f"is {holder.purpose} it. Wait for that to end, or use another run name."
            )
        self.number = before.listing.last_writer + 1
        self._claim = before.listing.claim_path(self.number)
        archive.make_groups(folder.rpartition("/")[0], folder)
        if not storage.publish(self._claim, Claim.mine(purpose, command).encode(self._claim)):
            raise CkptError(
                f"another writer has just claimed run {before.name!r}. "
                "Wait for it to end, or use another run name."
            )
        archive.make_groups(before.listing.packs_folder)
        # Read again: the previous writer could still commit until the claim was published.
        self.run = archive.read_run(folder)
        self.last_sequence = self.run.listing.last_sequence
        self._shelf = Shelf(storage, self.run.listing.packs_folder)
        self._committed: dict[str, Part] = {}

    def draft(
        self,
        sequence: int,
        parts: Mapping[str, Tensors],
        *,
        compress: bool = False,
        before_values: Tensors | None = None,
    ) -> Draft:
        """Write what differs from this writer's last commit.

        `before_values` may offer a quicker way to read that commit's weights.
        """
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
                draft.parts[name] = write_part(
                    self._shelf,
                    new_name,
                    tensors,
                    before,
                    compress=compress,
                    before_values=before_values if name == "weights" else None,
                )
            if draft.new_packs:
                self._storage.sync(self._shelf.folder)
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
        listing = self.run.listing
        claims = (f"{listing.claim_path(self.number + ahead)}/{DOCUMENT}" for ahead in (1, 0))
        displaced, held = ordered_map(self._storage.exists, claims, 1 + self._storage.remote)
        if displaced or not held:
            self.discard(draft)
            raise self._displaced(record)
        # After a failure here the record may or may not exist. So its packs stay, its number is
        # spent, and nothing later may rely on either it or the commit before.
        self.last_sequence = max(self.last_sequence, record.sequence)
        self._committed = {}
        path = f"{listing.folder}/{record.name}"
        if not self._storage.publish(path, record.encode(path)):
            self.discard(draft)
            raise self._displaced(record)
        self._committed = draft.parts
        return record

    def discard(self, draft: Draft) -> None:
        with suppress(StorageError):  # a later prune collects them
            for name in draft.new_packs:
                self._storage.delete(f"{self._shelf.folder}/{name}")

    def close(self) -> None:
        with suppress(StorageError):  # without the mark the run reads as interrupted, no worse
            self._storage.publish(f"{self._claim}-closed-{self.last_sequence}", GROUP)

    def _displaced(self, record: Record) -> CkptError:
        return CkptError(
            f"run {record.run!r} was removed, or taken over by another writer. "
            "Record under another name to go on."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()
