"""A real S3 server on loopback, and fixtures that point the environment at it."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

BUCKET = "ckpt-tests"
ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key-0123456789"
_TOOLS = Path(__file__).parent.parent / ".tools" / "bin"
_PARTS = ("master", "volume", "filer", "s3")
_PORTS = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]


def find_weed():
    return shutil.which("weed") or shutil.which("weed", path=_TOOLS)


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [s.getsockname()[1] for s in sockets]


def environment(endpoint, cache):
    """Dummy keys and a loopback endpoint, with the user's own AWS settings shut out."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "XDG_CACHE_HOME": str(cache),
    }


def boto_client(endpoint, **config):
    import boto3
    from botocore.config import Config

    session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1")
    return session.client("s3", endpoint_url=endpoint, config=Config(proxies={}, **config))


@contextmanager
def seaweed():
    """Run SeaweedFS with one empty bucket, and give its endpoint."""
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin"]}
    with tempfile.TemporaryDirectory(prefix="weed") as folder:
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 30000,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            "filer.localSocket": f"{folder}/filer.sock",
            "s3": "true",
            "s3.config": f"{folder}/s3.json",
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [
            find_weed(),
            "-logtostderr",
            "server",
            *(f"-{k}={v}" for k, v in options.items()),
        ]
        log = Path(folder, "log")
        settings = {"HOME": folder}
        with log.open("wb") as out:
            server = subprocess.Popen(command, cwd=folder, env=settings, stdout=out, stderr=out)
        try:
            endpoint = f"http://127.0.0.1:{ports['s3.port']}"
            _await_bucket(endpoint, server, log)
            yield endpoint
        finally:
            server.kill()
            server.wait()
            for part in _PARTS:  # no option moves these
                port = ports[f"{part}.port.grpc"]
                Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


def _await_bucket(endpoint, server, log):
    from botocore.exceptions import BotoCoreError, ClientError

    client = boto_client(endpoint, retries={"total_max_attempts": 1})
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            for key in ("first", "second"):  # a new server holds up its second write for 15 s
                client.put_object(Bucket=BUCKET, Key=key, Body=b"ready")
            return
        except BotoCoreError, ClientError:
            time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@pytest.fixture(scope="session", autouse=True)
def _no_real_cloud():
    """No test can find the user's credentials, or ask a metadata address for some."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, os.devnull)
        yield


@pytest.fixture(scope="session")
def s3_endpoint(_no_real_cloud):
    if not find_weed():
        reason = "SeaweedFS is not installed: `weed` is neither on PATH nor in .tools/bin"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    with seaweed() as endpoint:
        yield endpoint


@pytest.fixture
def new_url(s3_endpoint, tmp_path_factory):
    """Each call gives a fresh s3:// location. Subprocesses inherit the environment for it."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment(s3_endpoint, tmp_path_factory.mktemp("cache")).items():
            patch.setenv(name, value)
        yield lambda: f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"


@pytest.fixture(params=["folder", "s3"])
def new_location(request, tmp_path_factory):
    """Each call gives a fresh store location: a folder's path, or an s3:// URL."""
    if request.param == "s3":
        return request.getfixturevalue("new_url")
    return lambda: str(tmp_path_factory.mktemp("location") / "store")
