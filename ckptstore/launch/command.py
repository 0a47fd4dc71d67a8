"""The side of `ckpt record` that starts the command and answers for its checkpoints."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckptstore.errors import CkptError, StorageError
from ckptstore.installing import own_command
from ckptstore.launch import ledger, process
from ckptstore.launch.child import SETTINGS
from ckptstore.launch.session import Session
from ckptstore.launch.summary import describe, next_step, nothing_recorded
from ckptstore.notices import notice
from ckptstore.runs import Run
from ckptstore.store import Store

_BOOT = Path(__file__).resolve().with_name("boot")


def record_command(
    store: Store,
    command: Sequence[str],
    run: str | None = None,
    *,
    every: int | None = None,
    keep: str | None = None,
    save_validation: bool = False,
) -> int:
    """Run a command and record its training. Returns its exit code, or 1 for 0 after a loss."""
    family = Session(store, run, every, keep, save_validation).family  # refuses bad options
    location = store.location  # absolute, so the script may change directory
    settings = {
        "store": location,
        "run": run,
        "every": every,
        "keep": keep,
        "save_validation": save_validation,
        "family": family,
        "command": list(command),
    }
    began = time.time()
    with tempfile.TemporaryDirectory(prefix="ckpt-record-", ignore_cleanup_errors=True) as folder:
        path = filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")])
        added = {
            "PYTHONPATH": os.pathsep.join(path),
            "CKPT_STORE": location,
            "CKPT_RECORD_INSTALL": own_command("PYTHON"),
            ledger.VARIABLE: folder,
            SETTINGS: json.dumps(settings),
        }
        code = process.run(command, os.environ | added)
        book = ledger.Ledger(Path(folder))
        entries, faults = book.entries(), book.faults()
    if entries:
        recorded = _runs_of(store, entries, keep, succeeded=code == 0)
    else:  # a script may also record by hand, with `store.record`
        recorded = [known for known in store.runs() if known.opened >= began]
    lines = list(map(describe, recorded))
    for line in lines:
        notice(line)
    if code in (-signal.SIGTERM, 128 + signal.SIGTERM):  # a writer drains then, but cannot report
        entries = [entry for entry in entries if entry.closed]
    losses = faults + list(dict.fromkeys(filter(None, map(_loss, entries))))
    for loss in losses:
        notice(loss)
    if lines and not losses:
        notice(f"recorded in {location}. {next_step(recorded[-1])}")
    elif not (lines or losses):
        notice("nothing was recorded." if entries or code else nothing_recorded(location))
    return code or int(bool(losses))


def _runs_of(
    store: Store, entries: Sequence[ledger.Entry], keep: str | None, succeeded: bool
) -> list[Run]:
    """Those that have checkpoints. One that a worker left open between two fits is closed."""
    runs = []
    for name, entry in {entry.exact_name: entry for entry in entries}.items():
        try:
            runs += store.runs(name)
        except StorageError:
            raise
        except CkptError:  # it has no checkpoint, or has been removed
            continue
        if succeeded and entry.closed and not entry.error and runs[-1].state == "interrupted":
            with suppress(CkptError):
                store.record(resume=runs[-1].history[-1], keep=keep).close()
                runs[-1:] = store.runs(name)
    return runs


def _loss(entry: ledger.Entry) -> str | None:
    if entry.error:
        return f"run {entry.run!r} is incomplete: {entry.error}"
    if not entry.closed:
        return f"run {entry.run!r} was cut off, so its last checkpoint may be missing."
    return None
