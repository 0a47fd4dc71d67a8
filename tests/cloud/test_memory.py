import ml_dtypes
import numpy as np
import pytest

import ckptstore
from tests.peak import on_linux, peak_mib


@on_linux
@pytest.mark.parametrize("compacted", [False, True])
def test_a_16_bit_average_from_a_bucket_stays_under_200_mib(
    new_url, tmp_path, monkeypatch, compacted
):
    url, size = new_url(), 50_000_000
    noise = np.resize(np.random.default_rng(0).random(1009).astype(ml_dtypes.bfloat16), size + 6)
    with ckptstore.open(url).record("run") as run:
        for number in range(6):
            run.add({"dense/vars/0": noise[number:][:size]}, metrics={"val_loss": number})
    if compacted:  # six are the most that are held at once, and they share their chain
        ckptstore.open(url).compact()
    (tmp_path / "config").write_text("[default]\n")  # a profile brings in botocore
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    options = ["-k", "6", "--store", url, "-o", tmp_path / "mean.weights.h5"]
    assert peak_mib("ensemble", "-s", "cs", *options) < 200
    assert peak_mib("ensemble", "-s", "median", *options) < 200
