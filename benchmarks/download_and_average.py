"""The peer in `benchmarks.bucket`: download the files, then average tensor by tensor."""

import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import boto3
import numpy as np
from botocore.config import Config
from safetensors import safe_open
from safetensors.numpy import save_file


def download_and_average(bucket: str, output: Path, at_once: int, keys: Sequence[str]) -> None:
    # boto3 fetches each large file in ten concurrent parts.
    s3 = boto3.client("s3", config=Config(max_pool_connections=10 * at_once))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        paths = [f"{folder}/{number}.safetensors" for number in range(len(keys))]
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(partial(s3.download_file, bucket), keys, paths))
        first, *others = [stack.enter_context(safe_open(path, "numpy")) for path in paths]
        mean = {}
        for name in first.offset_keys():
            total = first.get_tensor(name).astype(np.float64)
            for file in others:
                total += file.get_tensor(name)
            total /= len(keys)
            mean[name] = total.astype(np.float32)
    save_file(mean, output)
    with output.open("rb+") as file:
        os.fsync(file.fileno())


if __name__ == "__main__":
    download_and_average(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
