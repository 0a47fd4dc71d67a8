import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import ckptstore

# VmHWM starts afresh with the program, where ru_maxrss starts from the parent's size.
PEAK = """
import atexit, pathlib
from ckptstore.cli import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1]))
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_16_bit_average_from_a_bucket_stays_under_200_mib(new_url, tmp_path):
    url, size = new_url(), 50_000_000
    noise = np.resize(np.random.default_rng(0).random(1009).astype(ml_dtypes.bfloat16), size + 5)
    with ckptstore.open(url).record("run") as run:
        for number in range(5):
            run.add({"dense/vars/0": noise[number:][:size]}, metrics={"val_loss": number})
    options = ["ensemble", "-s", "cs", "--store", url, "-o", tmp_path / "mean.weights.h5"]
    printed = subprocess.check_output([sys.executable, "-c", PEAK, *options], text=True)
    assert int(printed.partition(" kB")[0].split()[-1]) < 200 << 10
