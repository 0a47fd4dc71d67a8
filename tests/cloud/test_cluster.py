"""Averages and comparisons on Dask's worker processes, and on other executors."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import zlib
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptstore
from ckptstore import Merge, models
from ckptstore.engine.cluster import on_workers
from ckptstore.errors import CkptError, DamageError, PrunedError, StorageError
from ckptstore.runtime import Runtime
from tests import servers
from tests.cloud.helpers import mean_of, record
from tests.evaluation import linear

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster(_no_real_cloud):
    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", memory_limit=0, **loopback
    ) as running:
        yield running


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster, set_as_default=False) as connected:
        connected.wait_for_workers(2, timeout=120)
        yield connected


def share_environment(client, without=()):
    """What an administrator does: give the workers the bucket's settings."""
    shared = {k: v for k, v in os.environ.items() if k.startswith("AWS_") or k == "NO_PROXY"}

    def apply():
        os.environ.update(shared)
        for name in without:
            del os.environ[name]

    client.run(apply)


def as_bytes(weights):
    return {name: (array.dtype, array.tobytes()) for name, array in weights.load().items()}


@pytest.mark.parametrize(("strategy", "options"), [("ema", {}), ("median", {"k": 3})])
def test_workers_give_the_same_bits(client, new_location, strategy, options):
    store, random = ckptstore.open(new_location()), np.random.default_rng(0)
    with store.record("run") as run:
        for epoch in range(4):
            weights = {
                "wide": random.standard_normal(1_200_000, np.float32),
                "narrow": random.standard_normal((30, 7)).astype(ml_dtypes.bfloat16),
                "double": random.standard_normal(5),
                "frozen": np.arange(9.0),
                "count": np.array(epoch),
                "empty": np.zeros((0, 3), np.float16),
            }
            run.add(weights | {"tied": weights["double"]}, metrics={"val_loss": epoch})
    share_environment(client)
    there = store.ensemble(strategy, executor=client, **options).weights
    assert as_bytes(there) == as_bytes(store.ensemble(strategy, **options).weights)


def test_the_command_leaves_the_reading_to_the_workers(client, ckpt, bucket, proxy, s3_endpoint):
    record(bucket, range(1, 6), 100_000)
    share_environment(client)
    client.run(lambda: os.environ.update(AWS_ENDPOINT_URL=s3_endpoint))  # round the proxy
    proxy.take()
    where = ["--store", bucket.location, "--cluster", client.scheduler.address]
    result = ckpt("ensemble", "--strategy", "cs", "-o", "m.safetensors", "--json", *where)
    assert json.loads(result.stdout)["output"] == "m.safetensors"
    assert bytes(load_file("m.safetensors")["kernel"]) == bytes(mean_of([5, 4, 3, 2, 1], 100_000))
    assert not [request for request in proxy.take() if "range" in request.headers]


def test_a_worker_killed_in_mid_average_changes_nothing(client, bucket, proxy):
    size = 4_200_000
    record(bucket, [1, 2], size)
    share_environment(client)
    pids, reads = client.run(os.getpid), []

    def spoil(request):
        if "range" in request.headers:
            reads.append(request)
            if len(reads) == 5:
                for pid in pids.values():  # one of them is waiting for this very answer
                    os.kill(pid, signal.SIGKILL)
                return "drop"
        return None

    # The workers that replace them must find the bucket too.
    settings = {k: v for k, v in os.environ.items() if k.startswith("AWS_")}
    client.register_worker_callbacks(lambda: os.environ.update(settings))
    proxy.spoil = spoil
    mean = bucket.ensemble("cs", k=2, executor=client).weights["kernel"]
    assert bytes(mean) == bytes(mean_of([2, 1], size))
    assert not set(client.run(os.getpid).values()) & set(pids.values())


@pytest.mark.parametrize("as_executor", [False, True], ids=["client", "get_executor"])
def test_a_result_counts_though_its_worker_dies_just_after_sending_it(
    client, monkeypatch, as_executor
):
    gather = client._gather

    async def gather_and_lose(futures, **options):
        results = await gather(futures, **options)
        client._handle_lost_data(key=futures[0].key)
        return results

    monkeypatch.setattr(client, "_gather", gather_and_lose)
    executor = client.get_executor() if as_executor else client
    assert list(on_workers(executor, abs, [-1, -2, -3])) == [1, 2, 3]


@pytest.mark.parametrize("as_executor", [False, True], ids=["client", "get_executor"])
def test_results_are_never_stale(client, tmp_path, as_executor):
    executor, file = client.get_executor() if as_executor else client, tmp_path / "file"
    file.write_text("old")
    first = on_workers(executor, type(file).read_text, [file] * 20)
    assert next(first) == "old"  # Dask still holds this call's other results
    file.write_text("new")
    assert list(on_workers(executor, type(file).read_text, [file])) == ["new"]


def test_compare_on_workers_equals_compare_here(client, new_url, store, monkeypatch):
    val, test, bucket = linear.labelled(300, 1), linear.labelled(200, 2), ckptstore.open(new_url())
    linear.record(store, "run", val, epochs=4)
    store.copy("run", to=bucket)
    share_environment(client)
    client.run(lambda: setattr(models, "runner", linear.Meter().runner))
    meter = linear.Meter()
    monkeypatch.setattr(models, "runner", meter.runner)
    there = bucket.compare(data=val, test=test, executor=client)
    assert meter.batches == []
    here = store.compare(data=val, test=test)
    assert [(r.label, r.validation, r.test) for r in there.results] == [
        (r.label, r.validation, r.test) for r in here.results
    ]

    share_environment(client, without=["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
    store.copy("run", to=(unreachable := ckptstore.open(new_url())))
    with pytest.raises(StorageError, match="on a worker, there are no credentials"):
        unreachable.compare(data=val, executor=client)


def test_a_closure_can_merge(client, store):
    record(store, [1, 2])
    scale = 2
    merge = Merge(store.history(), lambda block: block.mean(axis=0) * scale)
    assert bytes(merge.using(Runtime(executor=client)).weights["kernel"]) == bytes(
        mean_of([1, 2]) * 2
    )


@pytest.mark.skipif(not os.path.isdir("/proc/self/cwd"), reason="needs Linux's /proc")
def test_a_folder_that_workers_lack_is_named_as_such(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = ckptstore.open("/proc/self/cwd/only-here")  # another place for each process
    record(store, [1, 2])
    with pytest.raises(StorageError, match=r"a worker cannot find .* same path on every worker"):
        store.ensemble("cs", k=2, executor=client).save("mean.npz")
    assert os.listdir() == ["only-here"]


def test_workers_without_credentials_are_named_as_such(client, bucket):
    record(bucket, [1, 2])
    share_environment(client, without=["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
    with pytest.raises(StorageError, match="on a worker, there are no credentials"):
        bucket.ensemble("cs", k=2, executor=client).weights.load()


def test_real_damage_and_pruning_keep_their_names(client, store, tmp_path):
    record(store, [1, 2])
    recipe = store.ensemble("cs", k=2, executor=client)
    for shard in tmp_path.glob("store/*/packs/*/00000001-*/c.0"):
        shard.write_bytes(b"")
    with pytest.raises(DamageError, match="run:1 is damaged"):
        recipe.weights.load()
    [first] = tmp_path.glob("store/*/runs/*/*/00000001-g0")
    shutil.rmtree(first)
    with pytest.raises(PrunedError, match="run:1 has been pruned"):
        recipe.weights.load()


@pytest.mark.parametrize("address", ["closed", "", "nonsense://127.0.0.1:1", "a:hunter2@127.0.0.1"])
def test_a_wrong_address_is_explained(ckpt, monkeypatch, address):
    monkeypatch.setattr("ckptstore.dask.CONNECT_SECONDS", 0.2)
    address = address.replace("closed", f"tcp://127.0.0.1:{servers.free_ports(1)[0]}")
    [line] = ckpt("ensemble", "--strategy", "cs", "--cluster", address, code=1).stderr.splitlines()
    assert "`dask scheduler`" in line
    assert "hunter2" not in line


def test_plain_executors_work_without_cloudpickle(store, monkeypatch):
    record(store, [1, 2, 3])
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    for executor in (ThreadPoolExecutor(2), ProcessPoolExecutor(1, get_context("spawn"))):
        with executor:
            mean = store.ensemble("cs", k=3, executor=executor).weights["kernel"]
            assert bytes(mean) == bytes(mean_of([3, 2, 1]))
    merge = Merge(store.history(), lambda block: block[0]).using(Runtime(executor=executor))
    with pytest.raises(CkptError, match=r"cloudpickle.*pip install .dask"):
        merge.weights.load()


def test_what_is_not_an_executor_is_refused(store):
    record(store, [1, 2])
    with pytest.raises(CkptError, match="Executor or a Dask Client, not int"):
        store.ensemble("cs", k=2, executor=4).weights.load()


class Recorded(Executor):
    """Runs each task at once, from the bytes that would have been sent."""

    def __init__(self, workers):
        self._max_workers, self.tasks = workers, []

    def submit(self, function, *args):
        self.tasks.append(pickle.dumps((function, args)))
        function, args = pickle.loads(self.tasks[-1])
        future = Future()
        future.set_result(function(*args))
        return future


@pytest.mark.parametrize(("workers", "outstanding"), [(1, 5), (16, 33), (1000, 65)])
def test_outstanding_work_grows_with_the_workers_up_to_a_bound(workers, outstanding):
    executor = Recorded(workers)
    for done, result in enumerate(on_workers(executor, abs, range(200))):
        assert result == done
        assert len(executor.tasks) == min(200, done + outstanding)


def test_tasks_are_small_and_hold_no_secret(bucket):
    record(bucket, range(1, 6), 100_000, command=["train.py", "--token", "hunter2"])
    executor = Recorded(1)
    recipe = bucket.ensemble("cs", executor=executor)
    recipe.weights.load()
    assert max(map(len, executor.tasks)) < 3000
    sent = zlib.decompress(recipe.weights._task.args[0]) + b"".join(executor.tasks)
    assert bucket.location.encode() in sent
    for secret in ("hunter2", servers.SECRET_KEY, servers.ACCESS_KEY):
        assert secret.encode() not in sent


RECALIBRATING = """
import sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np, torch, ckptstore

store = ckptstore.open(sys.argv[1])
with store.record() as run:
    for _ in range(2):
        run.add(torch.nn.BatchNorm1d(1))
with ThreadPoolExecutor(2) as executor:
    options = {"model": lambda: torch.nn.BatchNorm1d(1), "recalibrate": np.float32([[1], [5]])}
    weights = store.ensemble("swa", k=2, executor=executor, **options).weights
print(weights["running_mean"].item())
"""


def test_recalibrating_does_not_hold_up_an_executors_threads(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, "-c", RECALIBRATING, tmp_path / "store"]
    assert float(subprocess.check_output(command, timeout=120)) == 3


def test_a_closed_client_is_named_as_such(cluster, store):
    record(store, [1, 2])
    with distributed.Client(cluster, set_as_default=False) as client:
        recipe = store.ensemble("cs", k=2, executor=client)
    with pytest.raises(CkptError, match="client is closed"):
        recipe.weights.load()
