"""The storage operations, and the ways of naming and reaching a bucket."""

import json
import multiprocessing
import pickle
import traceback
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptstore
from ckptstore.archive import bucket as bucket_module
from ckptstore.archive.root import open_storage
from ckptstore.errors import CkptError, StorageError
from tests import servers
from tests.cloud.helpers import assert_holds, everything_in, mean_of, record, weights_at


@pytest.fixture
def storage(new_location):
    storage = open_storage(new_location())
    storage.prepare()
    return storage


def test_publish_never_overwrites(storage):
    assert storage.publish("a", b"first")
    assert not storage.publish("a", b"second")
    assert storage.get("a/zarr.json") == b"first"


def test_ranges_fill_buffers_in_turn_and_stop_at_the_end(storage):
    random = np.random.default_rng(0)
    data = random.bytes(700_000)
    storage.put("a/file", [data[:10], memoryview(data)[10:]])
    for offset in [0, 699_999, 700_000, 900_000, *random.integers(0, 700_000, 8).tolist()]:
        buffers = [bytearray(size) for size in random.choice([0, 4, 1000, 200_000], 6)]
        expected = data[offset : offset + sum(map(len, buffers))]
        assert storage.read_into("a/file", offset, list(map(memoryview, buffers))) == len(expected)
        assert b"".join(buffers)[: len(expected)] == expected


def test_a_missing_key_is_not_found(storage):
    assert not storage.exists("a/file")
    assert storage.children("a") == storage.walk("a") == []
    with pytest.raises(FileNotFoundError):
        storage.get("a/file")
    with pytest.raises(FileNotFoundError):
        storage.read_into("a/file", 0, [memoryview(bytearray(1))])


def test_a_folder_is_not_a_prefix(storage):
    for folder in ("top", "top/a", "top/a/inner", "top/ab", "top/a-b"):
        storage.publish(folder, b"{}")
    assert {e.key for e in storage.documents("top/a", 1)} == {"top/a/inner/zarr.json"}
    storage.delete("top/a")
    storage.delete("top/a")
    assert sorted(storage.children("top")) == ["a-b", "ab", "zarr.json"]
    assert {e.key for e in storage.documents("top", 1)} == {"top/ab/zarr.json", "top/a-b/zarr.json"}


def test_stores_with_like_names_stay_apart(new_url):
    url = new_url()
    longer, odd = ckptstore.open(f"{url}b"), ckptstore.open(f"{url}c/é +%20#/")
    record(longer, [1])
    record(odd, [2])
    assert ckptstore.open(url).runs() == []
    assert odd.location == f"{url}c/é +%20#"
    assert_holds(longer, [1])
    assert_holds(ckptstore.open(odd.location), [2])


def test_a_prefix_that_holds_other_things_is_left_alone(new_url):
    url = new_url()
    open_storage(url).put("photos/cat.jpg", [b"meow"])
    with pytest.raises(CkptError, match="not a ckptstore store"):
        ckptstore.open(url).record("run")
    assert everything_in(url) == b"photos/cat.jpgmeow"


def test_the_commands_work_on_a_bucket(ckpt, store, new_url, tmp_path):
    record(store, range(1, 7))
    url = new_url()
    ckpt("copy", "run", "--to", url)

    def there(*args):
        return json.loads(ckpt(*args, "--store", url, "--json").stdout)

    assert [run["run"] for run in there("ls")] == ["run"]
    there("show", "run:2")
    there("compact")
    there("ensemble", "--strategy", "cs", "-k", 3, "-o", "mean.safetensors")
    assert load_file(tmp_path / "mean.safetensors")["kernel"].tobytes() == bytes(mean_of([6, 5, 4]))
    there("export", "run:2", "-o", "two.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "two.safetensors"), weights_at(2))
    there("import", "two.safetensors", "--run", "imported")
    assert len(there("ls", "imported")) == 1
    there("prune", "--run", "imported", "--all", "--yes")
    there("prune", "--run", "run", "--keep", "last=6", "--yes")
    there("verify")
    assert_holds(ckptstore.open(url), range(1, 7))


def test_a_profile_gives_keys_endpoint_and_region(proxy, new_url, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        f"[profile lab]\nregion = eu-north-1\nendpoint_url = {proxy.endpoint}\n"
    )
    (tmp_path / "keys").write_text(
        f"[lab]\naws_access_key_id = {servers.ACCESS_KEY}\n"
        f"aws_secret_access_key = {servers.SECRET_KEY}\n"
    )
    for name in ("ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    store = ckptstore.open(new_url())
    assert store._archive.storage._found().server == proxy.endpoint  # before any request leaves
    record(store, [1])
    assert_holds(store, [1])
    assert all("/eu-north-1/s3/" in request.headers["authorization"] for request in proxy.take())

    monkeypatch.setenv("AWS_PROFILE", "other")
    with pytest.raises(StorageError, match=r"profile \(other\) could not be found"):
        ckptstore.open(new_url()).runs()


def test_each_endpoint_and_location_has_its_own_index(new_url, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    url = new_url()
    record(ckptstore.open(url), [1])
    paths = [open_storage(place).index_path for place in (url, f"{url}2", "s3://other/x")]
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    paths.append(open_storage(url).index_path)
    assert len(set(paths)) == 4
    assert list(Path(tmp_path, "ckptstore").iterdir()) == paths[:1]


def test_no_credentials_is_an_error_before_any_request(bucket, proxy, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StorageError, match=r"no credentials .* Set AWS_PROFILE"):
        bucket.runs()
    assert proxy.take() == []


def test_bad_keys_are_named_and_not_retried(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-dummy-key")
    with pytest.raises(StorageError, match=r"403 SignatureDoesNotMatch\. Check AWS_PROFILE"):
        bucket.runs()
    assert len(proxy.take()) == 1


def test_a_missing_bucket_is_named_and_not_created(proxy):
    with pytest.raises(StorageError, match="has no bucket 'absent'"):
        ckptstore.open("s3://absent/store").record("run")
    assert {request.method for request in proxy.take()} == {"GET"}


def test_an_endpoint_that_is_down_is_named(new_url, monkeypatch, ckpt):
    endpoint = f"http://127.0.0.1:{servers.free_ports(1)[0]}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setattr(bucket_module, "FIRST_PATIENCE", 0.2)
    [line] = ckpt("ls", "--store", new_url(), code=1).stderr.splitlines()
    assert f"{endpoint} cannot be reached" in line


@pytest.mark.parametrize(
    ("fault", "advice"),
    [((301, "PermanentRedirect"), "AWS_REGION"), ((400, "ExpiredToken"), "AWS_PROFILE")],
)
def test_a_refusal_gets_the_right_advice(bucket, proxy, fault, advice):
    proxy.spoil = lambda request: fault
    with pytest.raises(StorageError, match=advice):
        bucket.runs()
    assert len(proxy.take()) == 1


@pytest.mark.parametrize("fault", ["overwrite", (501, "NotImplemented")])
def test_a_server_without_create_if_absent_is_refused(bucket, proxy, fault):
    proxy.spoil = lambda request: fault if request.kind == "CREATE" else None
    with pytest.raises(StorageError, match="does not honour create-if-absent"):
        bucket.record("run")
    assert everything_in(bucket.location) == b""


@pytest.mark.parametrize(
    "url",
    [
        "s3://name:hunter2@bucket/x",
        "s3://name:hun/ter2hunter2@bucket/x",
        "az://container/x?sig=hunter2",
        "https://name:hunter2@example.invalid/x",
        "s3:///hunter2",
        "gs://bucket/../hunter2",
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(CkptError) as caught:
        ckptstore.open(url)
    assert "hunter2" not in str(caught.value)


def test_no_secret_is_stored_pickled_or_raised(bucket, proxy, monkeypatch):
    command = ["train.py", "--api-key", "hunter2", f"--note={servers.SECRET_KEY}", "--lr", "0.1"]
    record(bucket, [1, 2], command=command)
    assert bucket.runs()[0].command[-2:] == ["--lr", "0.1"]
    recipe, storage = bucket.ensemble("cs", k=2), bucket._archive.storage
    seen = everything_in(bucket.location) + storage.index_path.read_bytes()
    seen += pickle.dumps([bucket, storage, recipe, recipe.members[0].weights])

    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2-session")
    proxy.spoil = lambda request: (403, "SignatureDoesNotMatch")
    with pytest.raises(StorageError) as caught:
        ckptstore.open(bucket.location).runs()
    assert caught.value.__context__ is None
    seen += "".join(traceback.format_exception(caught.value)).encode()
    for secret in ("hunter2", servers.SECRET_KEY, servers.ACCESS_KEY):
        assert secret.encode() not in seen


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_does_not_hang(new_url):
    store = ckptstore.open(new_url())
    record(store, [1])
    forking = multiprocessing.get_context("fork")
    with forking.Pool(1) as pool, pytest.raises(StorageError, match="spawn"):
        pool.apply_async(store.runs).get(60)
    assert_holds(store, [1])
