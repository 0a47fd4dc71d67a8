"""`cs` from a bucket, beside downloading the same checkpoints with boto3 and averaging them.

It needs SeaweedFS's `weed`, as the tests do.
Every request goes through a loopback proxy that delays it.
"""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from obstore.store import S3Store
from safetensors.numpy import load_file, save

import ckptstore
from benchmarks.download_and_average import download_and_average
from benchmarks.harness import CKPT, Row, against, measured, memory_row, race, run
from tests import servers
from tests.cloud.proxy import Proxy

K = 5
TENSOR_BYTES = 2_000_000


def upload(name: str, megabytes: int, endpoint: str) -> list[str]:
    """Put the same checkpoints in a store and in safetensors files, and name the files."""
    random, s3 = np.random.default_rng(0), servers.boto_client(endpoint)
    keys = [f"files/{name}/{epoch}.safetensors" for epoch in range(K)]
    with ckptstore.open(f"s3://{servers.BUCKET}/store").record(name) as recording:
        for epoch, key in enumerate(keys):
            weights = {
                f"layer{number}": random.random(TENSOR_BYTES // 4, np.float32)
                for number in range(max(1, megabytes * 10**6 // TENSOR_BYTES))
            }
            recording.add(weights, metrics={"val_loss": epoch})
            s3.put_object(Bucket=servers.BUCKET, Key=key, Body=save(weights))
    return keys


def _serve(upstream: str, delay: float, addresses: Any) -> None:
    with Proxy(upstream, delay) as proxy:
        addresses.put(proxy.endpoint)
        proxy.serve_forever()


@contextmanager
def delayed(upstream: str, delay: float) -> Iterator[str]:
    """The proxy, in a process of its own so that it takes no turns with what is timed."""
    context = multiprocessing.get_context("spawn")
    addresses = context.Queue()
    process = context.Process(target=_serve, args=(upstream, delay, addresses), daemon=True)
    process.start()
    try:
        yield addresses.get(timeout=60)
    finally:
        process.kill()


def _measure(name: str, keys: list[str], folder: Path, large: bool) -> Iterator[Row]:
    url, ours, theirs = (
        f"s3://{servers.BUCKET}/store",
        folder / "a.safetensors",
        folder / "b.safetensors",
    )
    peers = {"boto3, file after file": 1, "boto3, all files at once": K}
    command = [*CKPT, "ensemble", "-s", "cs", "--run", name, "--store", url, "-o", ours]
    script = [sys.executable, "-m", "benchmarks.download_and_average", servers.BUCKET, theirs]
    call = partial(download_and_average, servers.BUCKET, theirs)
    ways = {
        "whole process": {"ours": partial(run, command)}
        | {peer: partial(run, [*script, str(n), *keys]) for peer, n in peers.items()},
        "Python call": {"ours": lambda: ckptstore.open(url).ensemble("cs", name).save(ours)}
        | {peer: partial(call, n, keys) for peer, n in peers.items()}
        | {"bare download": partial(_download, keys)},
    }
    outputs = {"ours": ours} | dict.fromkeys(peers, theirs)
    for way, contenders in ways.items():
        times = race(
            contenders,
            3 if large else 7,
            lambda who: outputs.get(who, folder / "none").unlink(True),
        )
        np.testing.assert_equal(load_file(ours), load_file(theirs))
        for peer in peers:
            row = against("`cs` from a bucket, 30 ms a request", f"{name}, {way}", times, 2, peer)
            yield row.beside(times, "bare download", peer) if "bare download" in times else row
    yield memory_row(f"{name}, k={K}, from a bucket", measured(command)[1])


def _download(keys: list[str]) -> None:
    """Only fetch the bytes, in ranges, and drop them."""
    bucket = S3Store(
        servers.BUCKET,
        endpoint=os.environ["AWS_ENDPOINT_URL"],
        access_key_id=servers.ACCESS_KEY,
        secret_access_key=servers.SECRET_KEY,
        client_options={"allow_http": True},
    )
    size, step = bucket.head(keys[0])["size"], 4 << 20
    ranges = [(key, start) for key in keys for start in range(0, size, step)]
    with ThreadPoolExecutor(15) as pool:
        list(pool.map(lambda at: len(bucket.get_range(at[0], start=at[1], length=step)), ranges))


def rows(scratch: Path, names: list[str]) -> Iterator[Row]:
    if not servers.find_weed():
        print("Skipping the bucket: `weed` is neither on PATH nor in .tools/bin.", file=sys.stderr)
        return
    settings = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    settings |= servers.environment("http://127.0.0.1", str(scratch))
    with (
        patch.dict(os.environ, settings, clear=True),
        servers.seaweed() as direct,
        delayed(direct, 0.03) as slow,
    ):
        for megabytes in (10, 100, 500):
            os.environ["AWS_ENDPOINT_URL"] = direct
            keys = upload(f"{megabytes} MB", megabytes, direct)
            os.environ["AWS_ENDPOINT_URL"] = slow
            yield from _measure(f"{megabytes} MB", keys, scratch, megabytes > 100)
