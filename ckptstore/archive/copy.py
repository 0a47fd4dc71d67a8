"""Copying a run to another store."""

from contextlib import suppress
from dataclasses import dataclass, replace

from ckptstore.archive.catalog import Named
from ckptstore.archive.compact import transcribe
from ckptstore.archive.contents import StoredContents, label
from ckptstore.archive.garbage import delete_records
from ckptstore.archive.packs import Shelf
from ckptstore.archive.records import Record
from ckptstore.archive.root import Archive, StoredRun
from ckptstore.archive.verify import PackChecker
from ckptstore.archive.writer import Writer
from ckptstore.errors import CkptError, DamageError, PrunedError
from ckptstore.notices import progress
from ckptstore.tensors import Tensors


@dataclass(frozen=True)
class Copy:
    """What copying one run did."""

    run: str
    copied: int
    already_there: int


def copy(source: Archive, named: Named, target: Archive) -> Copy:
    """Commit each checkpoint that the target lacks, under the same run id, and read it back."""
    name, run = named.name, named.run
    folder, records = run.listing.folder, run.require_whole().records
    missing = _missing(records, target.read_run(folder)) if target.exists() else records
    if not missing:
        return Copy(name, 0, len(records))
    shelf = Shelf(source.storage, run.listing.packs_folder)
    checker = PackChecker(Shelf(target.storage, run.listing.packs_folder))
    copied, before = 0, None
    with Writer(target, folder, "copying", run.command) as writer:
        missing = _missing(records, writer.run)
        with progress(f"copying {name}", len(missing)) as advance:
            for record in missing:
                contents = StoredContents(source, shelf, folder, record)
                previous: Tensors | None = before
                before = None
                with suppress(PrunedError):
                    fresh = replace(record, generation=0)
                    written = _transcribe(writer, fresh, contents, previous)
                    if problems := checker.problems(written, digests=False):
                        delete_records(target, folder, [record.sequence])
                        raise DamageError(
                            f"the copy of {label(record)} did not read back: "
                            f"{next(iter(problems.values()))}. Check the target and copy again."
                        )
                    copied, before = copied + 1, contents.part("weights")
                advance(1)
    return Copy(name, copied, len(records) - len(missing))


def _transcribe(
    writer: Writer, record: Record, contents: StoredContents, before: Tensors | None
) -> Record:
    try:
        return transcribe(writer, record, contents, record.compacted, before)
    except PrunedError:  # perhaps only the checkpoint before it
        return transcribe(writer, record, contents, record.compacted, None)


def _missing(records: list[Record], there: StoredRun) -> list[Record]:
    present = {record.sequence: record for record in there.require_whole().records}
    for record in records:
        other = present.get(record.sequence, record)
        if (other.time, other.fingerprint) != (record.time, record.fingerprint):
            raise CkptError(
                f"run {record.run!r} was continued separately in the two stores, which differ at "
                f"{label(record)}. Copy it to another store, or remove it from the target first."
            )
    return [record for record in records if record.sequence not in present]
