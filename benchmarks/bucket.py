"""`cs` from a bucket, beside downloading the same checkpoints with boto3 and averaging them.

Run `python -m benchmarks.bucket` in the checkout. It needs SeaweedFS's `weed`, as the tests do.
Every request goes through a loopback proxy that delays it.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

import ckptstore
from benchmarks.download_and_average import download_and_average
from tests import servers
from tests.cloud.proxy import Proxy

K = 5
TENSOR_BYTES = 2_000_000


def upload(run: str, megabytes: int, endpoint: str) -> list[str]:
    """Put the same checkpoints in a store and in safetensors files, and name the files."""
    random, s3 = np.random.default_rng(0), servers.boto_client(endpoint)
    keys = [f"files/{run}/{epoch}.safetensors" for epoch in range(K)]
    with ckptstore.open(f"s3://{servers.BUCKET}/store").record(run) as recording:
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


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def python(*arguments: object) -> None:
    command = [sys.executable, "-m", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=Path(__file__).parent.parent)


def measure(run: str, keys: list[str], folder: Path, rounds: int) -> Iterator[str]:
    url, bucket = f"s3://{servers.BUCKET}/store", servers.BUCKET
    ours = folder / "ours.safetensors"
    peers = {at_once: folder / f"peer-{at_once}.safetensors" for at_once in (1, K)}
    options = ["--strategy", "cs", "-k", K, "--run", run, "--store", url, "-o", ours]
    script = partial(python, "benchmarks.download_and_average", bucket)
    ways: dict[str, list[Callable[[], object]]] = {
        "whole process": [
            partial(python, "ckptstore", "ensemble", *options),
            *(partial(script, path, n, *keys) for n, path in peers.items()),
        ],
        "Python call": [
            lambda: ckptstore.open(url).ensemble("cs", run, k=K).save(ours),
            *(partial(download_and_average, bucket, path, n, keys) for n, path in peers.items()),
        ],
    }
    for way, jobs in ways.items():
        _warm_up, *times = [[seconds(job) for job in jobs] for _ in range(rounds + 1)]
        for path in peers.values():
            np.testing.assert_equal(load_file(ours), load_file(path))
            path.unlink()
        ours.unlink()
        own, *others = zip(*times, strict=True)
        cells = [f"{median(t):.2f} s ({median(map(truediv, t, own)):.1f}x)" for t in others]
        yield f"| {run} | {way} | {median(own):.2f} s | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100, 500])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--delay", type=float, default=30, help="milliseconds added to a request")
    args = parser.parse_args()
    if not servers.find_weed():
        sys.exit("SeaweedFS is not installed: `weed` is neither on PATH nor in .tools/bin.")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    print(f"Mean of {K} float32 checkpoints, with {args.delay:g} ms added to each request.")
    print("In brackets: the median ratio of the peer's time to ckptstore's.\n")
    print("| checkpoint | timed | ckptstore | boto3, file after file | boto3, all files at once |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(servers.environment("http://127.0.0.1", folder))
        with servers.seaweed() as direct, delayed(direct, args.delay / 1000) as slow:
            for megabytes in args.megabytes:
                run = f"{megabytes} MB"
                os.environ["AWS_ENDPOINT_URL"] = direct
                keys = upload(run, megabytes, direct)
                os.environ["AWS_ENDPOINT_URL"] = slow
                for row in measure(run, keys, Path(folder), args.rounds):
                    print(row, flush=True)


if __name__ == "__main__":
    main()
