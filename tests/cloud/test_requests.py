"""What each job costs in requests and bytes. docs/cloud.md quotes these counts."""

import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from safetensors.numpy import load_file

import ckptstore
from ckptstore.archive.layout import RUNS
from ckptstore.archive.root import open_storage
from tests.cloud.helpers import mean_of, record, weights_at


def kinds(proxy):
    return Counter(request.kind for request in proxy.take())


def test_a_commit_costs_the_same_however_long_the_run(bucket, proxy):
    with bucket.record("run") as run:
        for epoch in range(1, 6):
            proxy.take()
            run.add({"kernel": weights_at(epoch)["kernel"]})
            run.flush()
            assert kinds(proxy) == {"PUT": 2, "HEAD": 2, "CREATE": 1}


def test_a_warm_listing_costs_a_request_a_page(bucket, proxy, ckpt, s3_endpoint, monkeypatch):
    record(bucket, range(1, 9))
    record(bucket, [1], name="other")

    def cost(*args):
        proxy.take()
        ckpt("ls", *args, "--store", bucket.location)
        return kinds(proxy)

    open_storage(bucket.location).index_path.unlink()
    assert cost() == {"LIST": 1, "GET": 1 + 9 + 2}  # the root, the records and the claims
    assert cost() == cost("run") == {"LIST": 1, "GET": 1}
    record(bucket, [9], resume=True)
    assert cost() == {"LIST": 1, "GET": 2}
    assert cost() == {"LIST": 1, "GET": 1}

    with monkeypatch.context() as direct, ThreadPoolExecutor(8) as pool:
        direct.setenv("AWS_ENDPOINT_URL", s3_endpoint)
        storage = open_storage(bucket.location)
        list(pool.map(lambda n: storage.put(f"{RUNS}/a-filler/{n}", [b"."]), range(1000)))
    assert cost() == {"LIST": 2, "GET": 1}
    assert cost("run") == {"LIST": 1, "GET": 1}


def test_an_average_reads_its_members_once_and_keeps_nothing(bucket, proxy, tmp_path, monkeypatch):
    size = 3_000_000  # three blocks
    record(bucket, range(1, 7), size)
    bucket.runs()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    proxy.take()
    ckptstore.open(bucket.location).ensemble("cs", "run", k=5).save("mean.safetensors")
    requests = proxy.take()
    assert bytes(load_file("mean.safetensors")["kernel"]) == bytes(mean_of([6, 5, 4, 3, 2], size))
    assert os.listdir() == ["mean.safetensors"]
    assert 1 < sum(request.received for request in requests) / (5 * size * 4) < 1.05
    # The root, two packs' metadata and three blocks for each member, and the latest's counter.
    assert Counter(r.kind for r in requests) == {"LIST": 1, "GET": 1 + 5 * (2 + 3) + 1}


def test_a_blocks_members_are_fetched_together(bucket, monkeypatch):
    record(bucket, range(1, 6))
    recipe, storage = bucket.ensemble("cs", k=5), bucket._archive.storage
    together, read = threading.Barrier(5, timeout=60), storage.read

    def meeting(*args):
        together.wait()
        return read(*args)

    monkeypatch.setattr(storage, "read", meeting)
    assert bytes(recipe.weights["kernel"]) == bytes(mean_of([5, 4, 3, 2, 1]))


def test_more_members_than_buffers_give_the_same_mean(bucket):
    record(bucket, range(1, 15))
    mean = bucket.ensemble("cs", k=14).weights["kernel"]
    assert bytes(mean) == bytes(mean_of(range(14, 0, -1)))


def test_keeping_a_few_downloads_each_record_once(bucket, proxy, monkeypatch):
    monkeypatch.setattr("ckptstore.archive.keeper._REST", 0)
    record(bucket, range(1, 9), keep="last=4")
    fetched = [r.path for r in proxy.take() if r.kind == "GET" and "-g0" in r.path]
    assert len(fetched) == len(set(fetched)) == 8
    assert [checkpoint.epoch for checkpoint in bucket.history()] == [5, 6, 7, 8]
