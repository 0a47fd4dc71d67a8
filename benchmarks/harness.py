"""Timing contenders in turn, and the rows that come of it."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from statistics import median

CKPT = [str(Path(sys.executable).with_name("ckpt"))]

Times = dict[str, list[float]]


@dataclass(frozen=True)
class Row:
    job: str
    case: str
    ours: str
    peer: str
    ratio: float | None = None
    """The peer's cost over ours, so more is better."""
    goal: float | None = None
    limit: str = ""
    """The least that the job can take here, and the ratio that this would give."""

    def beside(self, times: Times, bare: str, *peers: str) -> Row:
        best = against(self.job, self.case, times | {"ours": times[bare]}, None, *peers)
        return replace(self, limit=f"{best.ours} {bare}: {best.ratio:.2f}")

    def cells(self) -> list[str]:
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}"
        missed = self.goal is not None and self.ratio is not None and self.ratio < self.goal
        goal = "" if self.goal is None else f"{self.goal:g}{', missed' * missed}"
        return [self.case, self.ours, self.peer, ratio, goal, self.limit]


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    before: Callable[[str], object] = lambda name: None,
    warm_up: bool = True,
) -> Times:
    """Run each in turn, round after round, so that all meet the same moods of the machine."""
    times: Times = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, job in contenders.items():
            before(name)
            times[name].append(seconds(job))
    return {name: taken[warm_up:] for name, taken in times.items()}


def against(job: str, case: str, times: Times, goal: float | None, *peers: str) -> Row:
    """Ours against the fastest of these peers, or of all: the median of each round's ratio."""
    ours = times["ours"]
    peer = min(peers or times.keys() - {"ours"}, key=lambda name: median(times[name]))
    ratio = median(theirs / mine for theirs, mine in zip(times[peer], ours, strict=True))
    return Row(job, case, shown(median(ours)), f"{shown(median(times[peer]))} {peer}", ratio, goal)


def shown(duration: float) -> str:
    return f"{duration:.2f} s" if duration >= 0.9995 else f"{duration * 1000:.3g} ms"


def apart(function: Callable, *arguments: object):
    """Call it in a process of its own, since TensorFlow and Orbax never give memory back."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run(command: list, **environment: str) -> None:
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr}")


# A child's peak starts from its parent's size, so a small process stands in between.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measured(command: list) -> tuple[float, float]:
    """A command's seconds and its peak resident memory in MiB."""
    wrapped = [sys.executable, "-c", _MEASURE, *command]
    result = subprocess.run(wrapped, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr}")
    taken, peak = map(float, result.stdout.split())
    return taken, peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def files_under(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def sync(path: Path) -> None:
    """Make a peer's output as durable as ours."""
    for entry in [*files_under(path), path.parent]:
        descriptor = os.open(entry, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(path: Path) -> None:
    """Drop files from the page cache."""
    for file in files_under(path):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memory_row(case: str, peak: float) -> Row:
    return Row("Peak memory of `ckpt ensemble`", case, f"{peak:.0f} MiB", "200 MiB", 200 / peak, 1)
