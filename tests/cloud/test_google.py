"""gs:// stores. Google's XML API is S3's but for a few headers, which the proxy translates."""

import json
from urllib.parse import quote, unquote

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials

import ckptstore
from ckptstore.archive.root import open_storage
from ckptstore.errors import StorageError
from tests import servers
from tests.cloud.helpers import assert_holds, mean_of, record

IF_ABSENT = "x-goog-if-generation-match"


@pytest.fixture
def url(proxy, s3_endpoint, new_url, monkeypatch):
    """The account asks for no token, and names a closed port should GOOGLE_BASE_URL be ignored."""
    account = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    account |= {"disable_oauth": True, "gcs_base_url": "http://127.0.0.1:1"}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_BASE_URL", proxy.endpoint)

    def for_s3(request):
        headers = {name: request.headers[name] for name in request.headers.keys() & {"range"}}
        if request.headers.get(IF_ABSENT) == "0":
            headers["if-none-match"] = "*"
        path, _, query = request.path.partition("?")  # Google's client escapes more than S3 signs
        signed = AWSRequest(request.method, f"{s3_endpoint}{quote(unquote(path))}?{query}", headers)
        signed.context["client_config"] = Config(s3={"payload_signing_enabled": False})
        keys = Credentials(servers.ACCESS_KEY, servers.SECRET_KEY)
        S3SigV4Auth(keys, "s3", "us-east-1").add_auth(signed)
        return dict(signed.headers)

    proxy.translate = for_s3
    return new_url().replace("s3://", "gs://")


def test_a_store_is_recorded_resumed_averaged_compacted_and_pruned(url, ckpt, proxy):
    record(ckptstore.open(url), [1, 2, 3])
    record(store := ckptstore.open(url), [4, 5], resume=True)
    assert store.ensemble("cs", k=3).weights["kernel"].tobytes() == bytes(mean_of([5, 4, 3]))
    ckpt("compact", "--store", url)
    ckpt("prune", "--store", url, "--run", "run", "--keep", "last=2", "--yes")
    assert_holds(ckptstore.open(url), [4, 5])
    assert any(IF_ABSENT in request.headers for request in proxy.take())


def test_a_delete_goes_on_past_an_object_that_is_gone(url, proxy):
    """Unlike S3, Google deletes one object at a time, and answers 404 for a missing one."""
    storage, faults = open_storage(url), [(404, "NoSuchKey")]
    for number in range(30):
        storage.put(f"a/{number}", [b"x"])
    proxy.spoil = lambda request: faults.pop() if faults and request.method == "DELETE" else None
    storage.delete("a")
    assert storage.walk("a") == faults == []


def test_a_missing_bucket_is_named(url):
    with pytest.raises(StorageError, match="has no bucket 'absent'"):
        ckptstore.open("gs://absent/store").record("run")


def test_each_server_has_its_own_index(url, monkeypatch):
    first = open_storage(url).index_path
    monkeypatch.setenv("GOOGLE_BASE_URL", "http://127.0.0.1:1")
    assert open_storage(url).index_path != first


def test_a_key_pasted_in_place_of_its_path_is_not_repeated(url, monkeypatch):
    monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT_KEY")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", '{"refresh_token": "hunter2",\n"a": 1}')
    with pytest.raises(StorageError, match="Check GOOGLE_APPLICATION_CREDENTIALS") as caught:
        ckptstore.open(url).runs()
    assert "hunter2" not in str(caught.value)
