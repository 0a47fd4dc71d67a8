"""What the machine can do with a store's files, when nothing but the bare work is asked."""

import json
import math
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate, cycle
from pathlib import Path

import numkong
import numpy as np
from crc32c import crc32c

from benchmarks.harness import files_under, sync
from ckptstore.alignment import to_fill
from ckptstore.engine import halves
from ckptstore.engine.few import MOST_TERMS
from ckptstore.new_files import new_file
from ckptstore.parallel import THREADS, WAITING_THREADS

_READ_BYTES = 2 << 20


def bare_loop(
    packs: list[Path], dtype: np.dtype, direct: bool = False, keep: bool = True
) -> list[np.ndarray]:
    """Read, take CRCs, sum, divide and hand back each tensor: the least that must be done.

    It chooses nothing and refuses nothing, and sums the stored checksums along with the weights.
    Sums are in float32 wherever ours can be, but with no check that they are exact, and no care
    for rounding twice. Without `keep`, the result's memory is never touched.
    """
    step = (_READ_BYTES if len(packs) == 2 else _READ_BYTES // 2) // dtype.itemsize
    first, *_ = [(pack / "zarr.json").read_bytes() for pack in packs]
    shapes = json.loads(first)["attributes"]["shapes"]
    sizes = {shard.name: shard.stat().st_size // dtype.itemsize for shard in packs[0].glob("c.*")}
    result = to_fill(sum(sizes.values()), dtype)
    shards = zip(sizes, np.split(result, np.cumsum([*sizes.values()])), strict=False)
    share = 2 * _READ_BYTES // dtype.itemsize  # so that threads seldom meet in a page of the result
    jobs = iter([(n, out, at) for n, out in shards for at in range(0, out.size, share)])

    def work(thread: int) -> None:
        *buffers, discarded, sums, room = _working_memory(thread)
        buffers = buffers if len(packs) == 2 else buffers[:1]
        sums = sums.view("f4" if len(packs) <= MOST_TERMS[dtype.itemsize] else "f8")
        room, discarded = room.view("i4"), discarded.view(dtype)

        def terms(name: str, at: int, size: int) -> Iterator[np.ndarray]:
            for pack, buffer in zip(packs, cycle(buffers)):
                with _opened(f"{pack}/{name}", direct) as file:
                    os.preadv(file.fileno(), [buffer[: step * dtype.itemsize]], at * dtype.itemsize)
                values = buffer.view(dtype)[:size]
                crc32c(values.view(np.uint8))
                yield values

        for name, out, start in jobs:
            for at in range(start, min(out.size, start + share), step):
                target = out[at : at + step] if keep else discarded[: min(step, out.size - at)]
                if len(packs) == 2:
                    numkong.blend(*terms(name, at, target.size), alpha=0.5, beta=0.5, out=target)
                else:
                    _mean(target, terms(name, at, target.size), sums, room)

    threads = WAITING_THREADS if direct else THREADS
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(np.errstate(all="ignore")(work), range(threads)))
    offsets = accumulate((math.prod(shape) * dtype.itemsize for shape in shapes), initial=0)
    return [np.ndarray(size, dtype, result, at) for size, at in zip(shapes, offsets, strict=False)]


@cache
def _working_memory(thread: int) -> list[np.ndarray]:
    """Kept from run to run, since fresh pages would slow a small model's loop."""
    return [np.frombuffer(_huge_pages(n * _READ_BYTES), np.uint8) for n in (1, 1, 1, 4, 3)]


def _mean(out: np.ndarray, terms: Iterator[np.ndarray], sums: np.ndarray, room: np.ndarray) -> None:
    total, room, count = sums[: out.size], room[: out.size + 1], 0
    for count, values in enumerate(terms, 1):
        singles = halves.widen_into([values], room) if out.itemsize == 2 else values
        if count == 1:
            total[:] = singles
        else:
            total += singles
    np.divide(total, count, out=singles if out.itemsize == 2 else out, casting="unsafe")
    if out.itemsize == 2:
        halves.narrow_into(out, singles)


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


def bare_export(packs: list[Path], dtype: np.dtype, path: Path, ready: bytes) -> None:
    """The bare loop beside the writing of a ready result, so that neither waits for the other."""

    def write() -> None:
        with new_file(path) as file:
            file.write(ready)
        sync(path)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        bare_loop(packs, dtype, keep=False)
        writing.result()


def _opened(path: Path | str, direct: bool):
    return open(os.open(path, os.O_RDONLY | os.O_DIRECT * direct), "rb", 0)


def _huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
