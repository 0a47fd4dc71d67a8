"""What the machine can do with a store's files, when nothing but the bare work is asked."""

import json
import math
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import numpy as np
from crc32c import crc32c

from benchmarks.harness import files_under
from ckptstore.engine.few import MOST_TERMS
from ckptstore.parallel import THREADS, WAITING_THREADS
from ckptstore.syncing import EagerFile

_STEP = 1 << 19


def bare_loop(
    packs: list[Path], itemsize: int, direct: bool = False, keep: bool = True
) -> list[np.ndarray]:
    """Read, take CRCs, sum, divide and hand back each tensor: the least that NumPy must do.

    It chooses nothing and refuses nothing, and its result is no true mean. 16-bit values are only
    widened and narrowed as whole numbers, which costs less than any true conversion. Sums are in
    float32 wherever ours can be, but with no check that they are exact. Without `keep`, the
    result's memory is never touched.
    """
    kind = np.dtype("f4" if itemsize == 4 else "u2")
    wide = "f4" if len(packs) <= MOST_TERMS[itemsize] else "f8"
    first, *_ = [(pack / "zarr.json").read_bytes() for pack in packs]
    shapes = json.loads(first)["attributes"]["shapes"]
    sizes = {shard.name: shard.stat().st_size // itemsize for shard in packs[0].glob("c.*")}
    result = np.empty(sum(sizes.values()), kind)
    shards = zip(sizes, np.split(result, np.cumsum([*sizes.values()])), strict=False)
    # Two steps at a time, so that threads seldom meet in one page of the result.
    jobs = iter([(n, out, at) for n, out in shards for at in range(0, out.size, 2 * _STEP)])

    def work(_: int) -> None:
        read = np.frombuffer(_huge_pages(2 << 20), kind)[:_STEP]
        buffers = read, np.empty(_STEP, "u4"), np.empty(_STEP, wide)
        discarded = np.empty(_STEP, kind)
        for name, out, start in jobs:
            for at in range(start, min(out.size, start + 2 * _STEP), _STEP):
                target = out[at : at + _STEP] if keep else discarded[: out.size - at]
                values, words, total = (buffer[: target.size] for buffer in buffers)
                singles = values if itemsize == 4 else words.view("f4")
                for pack in packs:
                    with _opened(f"{pack}/{name}", direct) as file:
                        os.preadv(file.fileno(), [read], at * itemsize)
                    crc32c(values)
                    if itemsize == 2:
                        words[:] = values
                    if pack is packs[0]:
                        total[:] = singles
                    else:
                        total += singles
                mean = target if itemsize == 4 else singles
                np.divide(total, len(packs), out=mean, casting="unsafe")
                if itemsize == 2:
                    target[:] = words

    threads = WAITING_THREADS if direct else THREADS
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(np.errstate(all="ignore")(work), range(threads)))
    offsets = accumulate((math.prod(shape) * itemsize for shape in shapes), initial=0)
    return [np.ndarray(shape, kind, result, at) for shape, at in zip(shapes, offsets, strict=False)]


def read_through(places: list[Path], direct: bool) -> None:
    """Large sequential reads, several files at a time; `direct` ones go round the page cache."""

    def read(paths: list[Path]) -> None:
        buffer = _huge_pages(4 << 20)
        for path in paths:
            with _opened(path, direct) as file:
                while file.readinto(buffer) == len(buffer):
                    pass

    paths = sorted((file for place in places for file in files_under(place)), key=os.path.getsize)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read, (paths[start::4] for start in range(4))))


def raw_write(path: Path, arrays: list[np.ndarray]) -> None:
    with path.open("wb", buffering=0) as file:
        for array in arrays:
            file.write(array.reshape(-1).view(np.uint8))
        os.fsync(file.fileno())


def bare_export(packs: list[Path], itemsize: int, path: Path, ready: bytes) -> None:
    """The bare loop beside the writing of a ready result, so that neither waits for the other."""

    def write() -> None:
        data = memoryview(ready)
        with EagerFile(path) as file:
            file.write_all([data[at : at + _STEP] for at in range(0, len(data), _STEP)])
            os.fsync(file.fileno())

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        bare_loop(packs, itemsize, keep=False)
        writing.result()


def _opened(path: Path | str, direct: bool):
    return open(os.open(path, os.O_RDONLY | os.O_DIRECT * direct), "rb", 0)


def _huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
