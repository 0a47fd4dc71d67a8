"""Adding checkpoints to a run without holding up the training."""

import gc
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Self

from ckptstore import models
from ckptstore.archive.garbage import remove_run
from ckptstore.archive.keeper import Keeper
from ckptstore.archive.records import Record
from ckptstore.archive.root import SUFFIX_LENGTH, Archive
from ckptstore.archive.writer import Draft, Writer
from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import CkptError, StorageError
from ckptstore.metrics import Mode, plain_metrics
from ckptstore.notices import notice
from ckptstore.recording import background
from ckptstore.recording.timeline import Timeline
from ckptstore.retention import Rules
from ckptstore.tensors import Buffered, Tensors

BUFFER_BYTES = 2 << 30
_IN_FLIGHT = 2


@dataclass
class _Staged:
    """Weights on their way to the store. The writer's thread fills in one of the two."""

    draft: Draft | None = None
    error: Exception | None = None


@contextmanager
def _without_collection() -> Iterator[None]:
    """A model's views last long enough to count as old, and enough of those bring on a search for
    garbage through the whole process. Beside TensorFlow, that can take a second.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Recording:
    """An open run. `Store.record` makes one; use it in a `with` block."""

    def __init__(
        self,
        archive: Archive,
        folder: str | None,
        name: str,
        *,
        start: Checkpoint | None,
        family: str | None,
        command: Sequence[str],
        keep: Rules | None,
        strict: bool,
        ordered: bool,
        seen: Sequence[Record] = (),
    ) -> None:
        """Without a folder it records nothing, as suits every rank but the first, and counts on
        from the records `seen`."""
        self.name = name
        self.id = (folder or "").rpartition("/")[2]
        self.directions: dict[str, Mode] = {}
        """Which way each metric improves, for metrics whose names do not tell."""
        self.validated_on: str | None = None
        self.validation: Tensors | None = None
        self.lost = 0
        """How many checkpoints could not be written."""
        self._archive, self._strict, self._ordered = archive, strict, ordered
        self._writer = Writer(archive, folder, "recording", command) if folder else None
        self.exact_name = f"{name}@{folder[-SUFFIX_LENGTH:]}" if folder else name
        records = self._writer.run.records if self._writer else seen
        self._family = records[-1].family if records else family or os.urandom(8).hex()
        self._timeline = Timeline(records, start, ordered)
        self.superseded = self._timeline.superseded
        """How many checkpoints came after the one that it resumes from."""
        self._line = background.Line()
        self._buffers: list[tuple[Buffered, threading.Event]] = []
        self._staged: _Staged | None = None
        self._failures: list[str] = []
        self._keeper = Keeper(archive, self._writer, name, keep) if self._writer and keep else None
        self._pid, self._closed = os.getpid(), False
        background.watch(self, self._line)

    @property
    def last_epoch(self) -> int | None:
        return self._timeline.epoch

    @property
    def last_step(self) -> int | None:
        return self._timeline.step

    @property
    def last_weights(self) -> Tensors | None:
        """The last that this recording wrote, if any. It waits for those on their way."""
        self.drain()
        return self._writer.last_weights if self._writer else None

    def add(
        self,
        model: Any,
        *,
        epoch: int | None = None,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        learning_rate: float | None = None,
        tag: str | None = None,
    ) -> None:
        """Record a mapping of arrays, a Keras model or a torch module.

        The weights are copied before this returns, and written in the background. With neither
        an epoch nor a step, epochs are counted from 1.
        """
        self.stage(model)
        self.commit(epoch=epoch, step=step, metrics=metrics, learning_rate=learning_rate, tag=tag)

    @_without_collection()
    def stage(self, model: Any) -> None:
        """The first half of `add`: take the weights now, for metrics that come later."""
        self._require_open()
        if self._strict:
            self._raise_failures()
        self._discard_staged()
        if not self._buffers:  # as after a `rest`
            background.watch(self, self._line)
        staged = _Staged()
        if writer := self._writer:
            weights, blueprint = models.capture(model)
            if not weights.specs:
                raise CkptError("there are no weights to record. Build the model first.")
            parts = {"weights": weights}
            if blueprint.framework != "numpy" or blueprint.files or blueprint.facts:
                parts["blueprint"] = blueprint.tensors
            if self.validation is not None:
                parts["validation"] = self.validation
            buffer = self._free_buffer(weights)
            if buffer is not None:
                parts["weights"] = buffer.fill(weights)
            del weights  # freeing many views takes a while, and longer with the writer at work
            written = self._line.submit(lambda: _draft(writer, parts, staged))
            if buffer is None:
                written.wait()
            else:
                self._buffers.append((buffer, written))
        self._staged = staged

    def commit(
        self,
        *,
        epoch: int | None = None,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        learning_rate: float | None = None,
        tag: str | None = None,
    ) -> None:
        """The second half of `add`: make the staged weights a checkpoint."""
        self._require_open()
        if (staged := self._staged) is None:
            raise CkptError("there are no staged weights to commit. Call stage first, or use add.")
        if metrics is not None and not hasattr(metrics, "items"):
            raise CkptError("metrics need names, as in metrics={'val_loss': 0.3}.")
        rate = plain_metrics({"rate": learning_rate}).get("rate")
        rate = rate if isinstance(rate, float) and math.isfinite(rate) else None
        place = self._timeline.place(epoch, step, rate, tag is not None)
        record = Record(
            run=self.name,
            family=self._family,
            sequence=0,
            time=time.time(),
            learning_rate=rate,
            metrics=plain_metrics(metrics or {}),
            directions=dict(self.directions),
            tag=tag,
            validated_on=self.validated_on,
            **place._asdict(),
        )
        self._staged = None
        if writer := self._writer:
            self._line.submit(lambda: self._publish(writer, staged, record))

    def new_cycle(self) -> None:
        """Start a cycle with the next checkpoint. A learning-rate restart does so by itself."""
        self._timeline.new_cycle()

    def supersede(self, checkpoint: Checkpoint) -> None:
        """Have the next checkpoint take the place of one that the run had when it was opened."""
        self.flush()  # or a later commit would abandon one whose replacement had been lost
        self._timeline.supersede(checkpoint.sequence)

    def flush(self) -> None:
        """Wait until all that was added is durable, and raise if any of it was lost."""
        self.drain()
        self._raise_failures()

    def close(self) -> None:
        """Flush, and mark the run as finished."""
        if self._closed or self._pid != os.getpid():
            return
        self.rest()
        self._closed = True
        if writer := self._writer:
            writer.close()
            if not writer.last_sequence:
                with suppress(StorageError):
                    remove_run(self._archive, writer.run.listing.folder)
            elif self._keeper:
                self._keeper.finish()
        self._raise_failures()

    def rest(self) -> None:
        """Write what is pending, and hold no memory or signal handler until more is added."""
        self._discard_staged()
        self.drain()
        self._buffers.clear()
        background.release(self)

    def drain(self) -> None:
        if self._pid == os.getpid():
            self._line.drain()

    def finish(self) -> None:
        try:
            self.close()
        except CkptError as error:
            notice(str(error))

    def _free_buffer(self, weights: Tensors) -> Buffered | None:
        """A buffer that no write is using, or None if the weights must be written in place."""
        count = min(_IN_FLIGHT, BUFFER_BYTES // max(1, weights.nbytes)) if self._ordered else 0
        while self._buffers and (len(self._buffers) >= count or self._buffers[0][1].is_set()):
            buffer, written = self._buffers.pop(0)
            written.wait()
            if buffer.specs == weights.specs and list(buffer.specs) == list(weights.specs):
                buffer.aliases = weights.aliases
                return buffer
        return Buffered(weights.specs, weights.aliases) if count else None

    def _publish(self, writer: Writer, staged: _Staged, record: Record) -> None:
        try:
            if staged.draft is None:
                raise staged.error or CkptError("its weights were not written.")
            writer.publish(staged.draft, replace(record, sequence=writer.last_sequence + 1))
        except Exception as error:
            self.lost += 1
            where = f"step {record.step}" if record.epoch is None else f"epoch {record.epoch}"
            cause = error if isinstance(error, CkptError) else repr(error)
            self._failures.append(f"{where} of run {self.name!r} was not recorded: {cause}")
            if not self._strict:
                notice(f"{self._failures[-1]} Training goes on; the next checkpoint will be tried.")
        else:
            if self._keeper:
                self._keeper.committed()

    def _discard_staged(self) -> None:
        staged, writer, self._staged = self._staged, self._writer, None
        if staged and writer:
            self._line.submit(lambda: writer.discard(staged.draft) if staged.draft else None)

    def _raise_failures(self) -> None:
        if count := len(self._failures):
            first, *others = [self._failures.pop(0) for _ in range(count)]
            more = f" {len(others)} later checkpoints were lost too." if others else ""
            raise StorageError(first + more)

    def _require_open(self) -> None:
        if self._pid != os.getpid():
            raise CkptError(
                f"run {self.name!r} belongs to the process that opened it. "
                "In a forked child, open a run of its own with store.record."
            )
        if self._closed:
            raise CkptError(f"run {self.name!r} is closed. Reopen it with resume=True.")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:  # do not hide the error that is on its way out
            self.finish()


def _draft(writer: Writer, parts: Mapping[str, Tensors], staged: _Staged) -> None:
    try:
        staged.draft = writer.draft(writer.last_sequence + 1, parts)
    except Exception as error:
        staged.error = error
