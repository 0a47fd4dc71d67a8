"""Start-up, and what a large store or a long run costs."""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

import ckptstore
from benchmarks.harness import CKPT, Row, against, race, run, seconds, shown
from ckptstore.archive.layout import name_folder, new_run_id
from ckptstore.archive.root import Archive, open_storage

_RUN = 100


def rows(scratch: Path, names: list[str]) -> Iterator[Row]:
    small, large = scratch / "small", scratch / "large"
    for store in (small, large):
        with ckptstore.open(store).record("run") as recording:
            for number in range(_RUN):
                recording.add({"w": np.float32([number])}, metrics={"loss": 1, "val_loss": number})
    for words in (["--help"], ["ls"], ["ls", "run"]):
        contenders = {
            "ours": lambda words=words: run([*CKPT, *words], CKPT_STORE=str(small)),
            "import numpy": lambda: run([sys.executable, "-c", "import numpy"]),
        }
        yield against("Start-up", f"`ckpt {' '.join(words)}`", race(contenders, 15), 0.5)

    _multiply(large, 1000)
    ckptstore.open(large).runs()  # fills the index
    contenders = {
        "ours": lambda: ckptstore.open(large).history("run"),
        "in a store of 100": lambda: ckptstore.open(small).history("run"),
    }
    case = "list a run in a store of 100,000 checkpoints"
    yield against("Growth", case, race(contenders, 30), 0.5)
    shutil.rmtree(large)

    with ckptstore.open(large).record("long") as recording:
        weights = ({"w": np.float32([number])} for number in range(10_000))
        times = [seconds(lambda w=w: (recording.add(w), recording.flush())) for w in weights]
    first, last = median(times[:500]), median(times[-500:])
    yield Row(
        "Growth", "record checkpoint 10,000", shown(last), f"{shown(first)} at first", first / last
    )
    shutil.rmtree(large)


def _multiply(store: Path, runs: int) -> None:
    """Forge further runs' records, unsynced and without packs, since listing reads no more."""
    records = Archive(open_storage(store)).read()[0].records
    for number in range(1, runs):
        folder = f"{name_folder(f'other {number}')}/{new_run_id([])}"
        for record in records:
            path = f"{folder}/{record.name}"
            (store / path).mkdir(parents=True)
            (store / path / "zarr.json").write_bytes(
                replace(record, run=f"other {number}").encode(path)
            )
