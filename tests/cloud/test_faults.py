"""What a network and a preemptible machine do to a store."""

import random
import signal
import subprocess
import sys
import threading
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest

import ckptstore
from ckptstore.archive import bucket as bucket_module
from ckptstore.archive.root import open_storage
from ckptstore.errors import CkptError, StorageError
from tests.cloud.helpers import assert_holds, mean_of, record, weights_at

QUICK_FAULTS = [(500, "InternalError"), (503, "SlowDown"), "drop", "cut", "lie"]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(bucket_module, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(bucket_module, "FIRST_PATIENCE", 60)


def first_try(fault, applies=lambda request: True):
    """Spoils a request, and lets its repetition through."""
    tries = Counter()

    def spoil(request):
        key = (request.method, request.path, request.headers.get("range"))
        tries[key] += 1
        return fault if tries[key] % 2 and applies(request) else None

    return spoil


def is_commit(request):
    return request.kind == "CREATE" and request.path.endswith("-g0/zarr.json")


@pytest.mark.parametrize("fault", QUICK_FAULTS, ids=str)
def test_every_request_may_fail_once(bucket, proxy, fault):
    proxy.spoil = first_try(fault)
    record(bucket, [1, 2, 3])
    assert bytes(bucket.ensemble("cs", k=3).weights["kernel"]) == bytes(mean_of([3, 2, 1]))
    record(bucket, [1], name="other")
    bucket.remove("other")
    spoiled = {request.kind for request in proxy.take() if request.fault}
    assert spoiled == {"GET", "HEAD", "LIST", "PUT", "CREATE", "DELETE"}
    proxy.spoil = lambda request: None
    assert_holds(bucket, [1, 2, 3])
    assert [run.name for run in bucket.runs()] == ["run"]


@pytest.mark.parametrize("fault", ["stall", "mute"])
def test_each_kind_of_request_may_time_out(bucket, proxy, fault, monkeypatch):
    monkeypatch.setattr(bucket_module, "SILENCE", timedelta(seconds=0.4))
    waiting = {"GET", "LIST", "PUT", "CREATE"}

    def spoil(request):
        if request.kind in waiting and (request.kind != "CREATE" or is_commit(request)):
            waiting.remove(request.kind)
            return fault
        return None

    proxy.spoil = spoil
    record(bucket, [1, 2])
    assert not waiting
    assert_holds(bucket, [1, 2])


def test_a_large_upload_is_not_timed_as_a_small_request(bucket, proxy, monkeypatch):
    monkeypatch.setattr(bucket_module, "SILENCE", timedelta(seconds=0.05))
    proxy.delay = 0.3
    open_storage(bucket.location).put("a/large", [bytes(1 << 20)])
    assert [request.sent for request in proxy.take()] == [1 << 20]


@pytest.mark.parametrize("seed", range(2))
def test_random_faults_lose_nothing(bucket, proxy, seed):
    chance, size = random.Random(seed), 150_000
    proxy.spoil = lambda request: chance.choice(QUICK_FAULTS) if chance.random() < 0.25 else None
    record(bucket, [1, 2], size)
    record(bucket, [3, 4], size, resume=True)
    bucket.compact()
    assert_holds(bucket, [1, 2, 3, 4], size)


def test_a_create_that_met_another_in_flight_is_made_again(bucket, proxy):
    proxy.spoil = first_try((409, "ConditionalRequestConflict"), is_commit)
    record(bucket, [1, 2])
    assert_holds(bucket, [1, 2])


def test_a_retried_create_does_not_take_a_rivals_write_for_its_own(bucket, proxy):
    storage = open_storage(bucket.location)
    assert storage.publish("record", b"the rival's")
    proxy.spoil = first_try("lie")
    assert not storage.publish("record", b"ours")
    assert storage.get("record/zarr.json") == b"the rival's"


def test_an_outage_is_reported_and_recording_goes_on_after_it(bucket, proxy, monkeypatch):
    with bucket.record("run") as run:
        run.add(weights_at(1), epoch=1)
        run.flush()
        monkeypatch.setattr(bucket_module, "PATIENCE", 0.05)
        monkeypatch.setattr(bucket_module, "FIRST_PATIENCE", 0.05)
        proxy.spoil = lambda request: (503, "SlowDown")
        run.add(weights_at(2), epoch=2)
        with pytest.raises(StorageError, match=r"epoch 2 .* not recorded.*503 SlowDown"):
            run.flush()
        proxy.spoil = lambda request: None
        run.add(weights_at(3), epoch=3)
    assert_holds(bucket, [1, 3])


def test_a_commit_whose_fate_is_unknown_keeps_its_packs(bucket, proxy, monkeypatch):
    monkeypatch.setattr(bucket_module, "PATIENCE", 0.05)
    proxy.spoil = lambda request: "lie" if is_commit(request) else None
    with pytest.raises(CkptError, match="500 InternalError"):
        record(bucket, [1])
    assert_holds(bucket, [1])


# The host name stands for a machine of its own, whose processes the next writer cannot see.
PREEMPTED = """
import platform, sys
import ckptstore
from tests.cloud.helpers import record
platform.node = lambda: "preempted"
record(ckptstore.open(sys.argv[1]), range(1, 100))
"""


@pytest.mark.parametrize(
    ("moment", "fault", "committed"),
    [("/c.0", "mute", 2), ("-g0/zarr.json", "stall", 2), ("-g0/zarr.json", "mute", 3)],
    ids=["in a pack", "before the commit", "after the commit"],
)
def test_a_killed_writer_is_resumed_with_no_local_state(
    bucket, proxy, tmp_path, monkeypatch, moment, fault, committed
):
    def spoil(request):
        if request.method == "PUT" and "/00000003-" in request.path and moment in request.path:
            writer.kill()
            return fault
        return None

    proxy.spoil = spoil
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", PREEMPTED, bucket.location], cwd=root) as writer:
        assert writer.wait(120) == -signal.SIGKILL
    proxy.settle()
    proxy.spoil = lambda request: None

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "new-cache"))
    store = ckptstore.open(bucket.location)
    assert [run.state for run in store.runs()] == ["open"]
    with store.record("run", resume=True) as run:
        assert run.last_epoch == committed
        for epoch in range(committed + 1, 6):
            run.add(weights_at(epoch), epoch=epoch)
    history = store.history("run")
    assert [checkpoint.epoch for checkpoint in history] == [1, 2, 3, 4, 5]
    assert all(bytes(c.weights["kernel"]) == bytes(weights_at(c.epoch)["kernel"]) for c in history)
    report = store.verify()
    assert (report.checkpoints, report.damage) == (5, [])


def test_what_was_added_reaches_the_bucket_when_a_script_just_ends(bucket, tmp_path, monkeypatch):
    # With a profile to read, botocore supplies the keys, and is called while Python shuts down.
    (tmp_path / "config").touch()
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    script = """
import sys, ckptstore
from tests.cloud.helpers import weights_at
run = ckptstore.open(sys.argv[1]).record("run")
for epoch in (1, 2):
    run.add(weights_at(epoch, 100_000))
"""
    command = [sys.executable, "-c", script, bucket.location]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert_holds(bucket, [1, 2], 100_000)


@pytest.mark.parametrize("job", [lambda s: s.ensemble("cs").weights.load(), lambda s: s.verify()])
def test_ctrl_c_calls_off_the_retries_of_an_outage(bucket, proxy, job):
    record(bucket, range(1, 6))
    refused = []

    def spoil(request):
        if request.path.endswith("c.0") and len(refused) < 200:
            refused.append(request)
            if len(refused) == 20:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return 503, "SlowDown"
        return None

    proxy.spoil = spoil
    with pytest.raises(KeyboardInterrupt):
        job(bucket)
    assert len(refused) < 60
