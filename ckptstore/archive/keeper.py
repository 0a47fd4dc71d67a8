"""Pruning a run while it is recorded, for `--keep`."""

import time

from ckptstore.archive.garbage import collect, delete_records
from ckptstore.archive.prune import choose
from ckptstore.archive.root import Archive
from ckptstore.archive.writer import Writer
from ckptstore.errors import CkptError
from ckptstore.notices import notice
from ckptstore.retention import Rules

# A pruning reads every record. Waiting until this share of them is new keeps a commit's cost level.
_SHARE = 1 / 32
# In a bucket one takes several commits' time, so this many times as long passes before the next.
_REST = 8
# The metric may first appear after a few checkpoints, so a rule gets this many before complaint.
_PATIENCE = 20


class Keeper:
    def __init__(self, archive: Archive, writer: Writer, name: str, rules: Rules) -> None:
        self._archive = archive.firsthand()
        self._writer, self._name, self._rules = writer, name, rules
        self._commits = self._due = 0
        self._rested = 0.0
        self._said: str | None = None

    def committed(self) -> None:
        self._commits += 1
        if self._commits >= self._due and (began := time.monotonic()) >= self._rested:
            self._prune(complain=self._commits >= _PATIENCE)
            if self._archive.storage.remote:
                self._rested = began + _REST * (time.monotonic() - began)

    def finish(self) -> None:
        self._prune(complain=True)

    def _prune(self, complain: bool) -> None:
        archive, folder = self._archive, self._writer.run.listing.folder
        try:
            run = archive.read_run(folder)
            if run.listing.last_writer != self._writer.number:  # it is another writer's by now
                return
            self._due = self._commits + int(len(run.records) * _SHARE)
            _, removed = choose(archive, run, self._name, self._rules)
            if removed:
                delete_records(archive, folder, [checkpoint.sequence for checkpoint in removed])
                collect(archive, folder)
        except CkptError as error:
            if complain and str(error) != self._said:
                self._said = str(error)
                notice(f"--keep removed nothing: {error}")
