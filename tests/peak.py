"""The most memory that a command holds."""

import subprocess
import sys

import pytest

# VmHWM starts afresh with the program, where ru_maxrss starts from the parent's size.
_PEAK = """
import atexit, os, pathlib
os.sched_getaffinity = lambda _: range(64)  # each thread holds memory of its own
from ckptstore.cli import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1]))
main()
"""

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def peak_mib(*arguments):
    printed = subprocess.check_output([sys.executable, "-c", _PEAK, *arguments], text=True)
    return int(printed.partition(" kB")[0].split()[-1]) / 1024
