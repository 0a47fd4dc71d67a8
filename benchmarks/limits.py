"""What the machine can do with a store's files, when nothing but the bare work is asked."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from crc32c import crc32c

from benchmarks.harness import files_under
from ckptstore.parallel import THREADS

_STEP = 1 << 19


def bare_loop(packs: list[Path], itemsize: int, direct: bool = False) -> list[np.ndarray]:
    """Read, take CRCs, sum in float64, divide and store: the least that NumPy must do.

    It reads no metadata and refuses nothing. 16-bit values are only widened and narrowed as whole
    numbers, which costs less than any true conversion. A pair is summed in float32, as ours is.
    """
    wide = "f4" if len(packs) == 2 else "f8"

    def average(shard: str) -> np.ndarray:
        kind = np.dtype("f4" if itemsize == 4 else "u2")
        result = np.empty((packs[0] / shard).stat().st_size // itemsize, kind)
        buffers = [np.frombuffer(_huge_pages(), kind)[:_STEP]]
        buffers += [np.empty(_STEP, "u4"), np.empty(_STEP, wide)]
        with ExitStack() as stack, np.errstate(all="ignore"):
            files = [stack.enter_context(_opened(pack / shard, direct)) for pack in packs]
            for at in range(0, result.size, _STEP):
                target = result[at : at + _STEP]
                values, words, total = (buffer[: target.size] for buffer in buffers)
                singles = values if itemsize == 4 else words.view("f4")
                for file in files:
                    file.readinto(buffers[0])
                    crc32c(values)
                    if itemsize == 2:
                        words[:] = values
                    if file is files[0]:
                        total[:] = singles
                    else:
                        total += singles
                np.divide(
                    total, len(files), out=target if itemsize == 4 else singles, casting="unsafe"
                )
                if itemsize == 2:
                    target[:] = words
        return result

    with ThreadPoolExecutor(THREADS * (1 + direct)) as pool:
        return list(pool.map(average, [shard.name for shard in packs[0].glob("c.*")]))


def read_through(places: list[Path], direct: bool) -> None:
    """Large sequential reads, several files at a time; `direct` ones go round the page cache."""

    def read(paths: list[Path]) -> None:
        buffer = _huge_pages()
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


def _opened(path: Path, direct: bool):
    return open(os.open(path, os.O_RDONLY | os.O_DIRECT * direct), "rb", 0)


def _huge_pages() -> mmap.mmap:
    memory = mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
