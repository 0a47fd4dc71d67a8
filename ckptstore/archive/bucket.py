"""Storage in an S3, Google Cloud Storage or Azure bucket."""

import os
import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from obstore.exceptions import (
    AlreadyExistsError,
    BaseError,
    PreconditionError,
    UnauthenticatedError,
)

from ckptstore.archive.clients import CREDENTIALS, Access, Address, Client
from ckptstore.archive.storage import DOCUMENT, Bytes, Entry
from ckptstore.errors import StorageError, require
from ckptstore.notices import notice
from ckptstore.parallel import is_abandoned
from ckptstore.tensors import hash_text

SILENCE = timedelta(seconds=15)
"""How long a server may say nothing before the request is made again."""
PATIENCE = 120.0
"""For how many seconds to keep trying a server that has been answering."""
FIRST_PATIENCE = 3.0
"""The same for one that has not, which is more likely a mistake than an outage."""
FIRST_PAUSE = 0.05

# An upload is silent until it ends, so a large one gets time enough for a slow line.
_LARGE = 256 << 10
_LONGEST_REQUEST = timedelta(minutes=15)
_LONG_PAUSE, _LONGEST_PAUSE = 2, 5
_PROBE = ".staging/probe"
_TRANSIENT = {None, 408, 429, 500, 502, 503, 504}
_NO_BUCKET = {"NoSuchBucket", "ContainerNotFound"}
_NO_TOKEN = "no credentials could be obtained"
_JITTER = random.SystemRandom()  # the shared generator is the training script's to seed

_first_user: int | None = None


class Bucket:
    remote = True

    def __init__(self, url: str) -> None:
        self._address = Address.parse(url)
        self.location = str(self._address)
        self._lock = threading.RLock()
        self._access: Access | None = None
        self._clients: dict[bool, Client] = {}
        self._answering = self._prepared = False
        self._quiet_until = 0.0

    @property
    def index_path(self) -> Path:
        cache = require("platformdirs", "cloud").user_cache_path("ckptstore")
        name = hash_text(self._found().server, self.location)
        return Path(cache, f"{self._address.bucket}-{name}.sqlite").absolute()

    def get(self, key: str) -> bytes:
        return self._request("read", lambda client: bytes(client.get(key).bytes()))

    def is_cold(self, key: str) -> bool:
        return False

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> int:
        data, at = self.read(key, offset, sum(map(len, buffers))), 0
        for buffer in buffers:
            piece = data[at : at + len(buffer)]
            buffer[: len(piece)] = piece
            at += len(piece)
        return at

    def read(self, key: str, offset: int, length: int, cold: bool = False) -> memoryview:
        def fetch(client: Client) -> memoryview:
            try:
                return memoryview(client.get_range(key, start=offset, length=length))
            except BaseError as error:
                if _Failure.of(error).status == 416:  # the range starts past the end
                    return memoryview(b"")
                raise

        return self._request("read", fetch) if length else memoryview(b"")

    def exists(self, key: str) -> bool:
        with suppress(FileNotFoundError):
            self._request("read", lambda client: client.head(key))
            return True
        return False

    def children(self, folder: str) -> list[str]:
        if folder:  # asked for folders, some servers go on naming those that were emptied
            return sorted({e.key[len(folder) + 1 :].partition("/")[0] for e in self.walk(folder)})
        # The top may be someone's whole bucket, and far too large to walk.
        found = self._request("read", lambda client: client.list_with_delimiter())
        return sorted({*found["common_prefixes"], *(x["path"] for x in found["objects"])} - {""})

    def documents(self, folder: str, depth: int) -> list[Entry]:
        slashes = folder.count("/") + depth + 1
        return [
            entry
            for entry in self.walk(folder)
            if entry.key.count("/") == slashes and entry.key.endswith(f"/{DOCUMENT}")
        ]

    def walk(self, folder: str) -> list[Entry]:
        found = self._request("read", lambda client: client.list(folder or None).collect())
        return [_entry(meta) for meta in found if meta["path"] != folder]

    def prepare(self) -> None:
        # Some servers accept the condition and ignore it. Only a refusal shows that it is kept.
        if self._prepared or not self._create(_PROBE, b"") or not self._create(_PROBE, b""):
            self._prepared = True
            return
        with suppress(StorageError):
            self.delete(_PROBE.partition("/")[0])
        raise self._unconditional()

    def put(self, key: str, buffers: Sequence[Bytes]) -> None:
        body = b"".join(buffers)
        self._request(
            "write to", lambda client: client.put(key, body, use_multipart=False), len(body)
        )

    def publish(self, folder: str, document: bytes) -> bool:
        key = f"{folder}/{DOCUMENT}"
        for pause in (0, 0.1, 1, 5):
            time.sleep(pause)
            if self._create(key, document):
                return True
            # What is there may be our own write, whose answer was lost. Or nothing may be there
            # yet, since S3 also refuses a create while another is under way.
            with suppress(FileNotFoundError):
                return self.get(key) == document
        raise StorageError(
            f"cannot write to the store {self.location}: the server neither creates {key} nor "
            "has it. Try again later."
        )

    def sync(self, folder: str) -> None:
        """A write is durable once the server has answered."""

    def delete(self, folder: str) -> None:
        def remove(client: Client) -> None:
            # obstore lists by whole path segments, so "a" does not take in "ab".
            while keys := [meta["path"] for meta in client.list(folder).collect()]:
                with suppress(FileNotFoundError):  # another process is deleting it too
                    client.delete(keys)
                    return

        self._request("delete from", remove)

    def _create(self, key: str, body: bytes) -> bool:
        def create(client: Client) -> bool:
            with suppress(AlreadyExistsError, PreconditionError):
                client.put(key, body, mode="create", use_multipart=False)
                return True
            return False

        return self._request("write to", create, len(body))

    def _request[Result](
        self, action: str, call: Callable[[Client], Result], upload: int = 0
    ) -> Result:
        """obstore would not retry a create that timed out, or a listing that was cut short."""
        client = self._client(upload > _LARGE)
        deadline, pause = None, FIRST_PAUSE
        while not is_abandoned():
            try:
                result = call(client)
            except (BaseError, OSError) as error:
                # Only the codes are kept: a server's own words can quote keys and tokens.
                failure = _Failure.of(error)
            else:
                self._answering = True
                return result
            if failure.status == 404 and action == "read" and failure.code not in _NO_BUCKET:
                self._answering = True
                raise FileNotFoundError(self.location)
            if failure.status not in _TRANSIENT and failure.code != "RequestTimeout":
                raise self._explain(action, failure)
            patience = PATIENCE if self._answering else FIRST_PATIENCE
            deadline = deadline or time.monotonic() + patience
            if time.monotonic() + pause > deadline:
                self._answering = False
                raise self._explain(action, failure)
            if pause > _LONG_PAUSE and self._answering:
                self._say_waiting(failure)
            time.sleep(pause * (0.5 + _JITTER.random() / 2))
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise StorageError(f"cannot {action} the store {self.location}: it was called off.")

    def _say_waiting(self, failure: _Failure) -> None:
        with self._lock:
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + PATIENCE
                cause = f"answered {failure.status}" if failure.status else failure.code
                notice(f"the server of {self.location} {cause}. Trying again for {PATIENCE:g} s.")

    def _client(self, uploading: bool) -> Client:
        access = self._found()
        with self._lock:
            if uploading not in self._clients:
                silence = _LONGEST_REQUEST if uploading else SILENCE
                client = access.client(timeout=_LONGEST_REQUEST, read_timeout=silence)
                self._clients[uploading] = client
            return self._clients[uploading]

    def _found(self) -> Access:
        global _first_user
        _first_user = _first_user or os.getpid()
        if _first_user != os.getpid():  # obstore's threads did not survive, and it would hang
            raise StorageError(
                f"cannot use {self.location} in a process that was forked after a bucket had been "
                "used. Start it with multiprocessing.get_context('spawn')."
            )
        with self._lock:
            self._access = self._access or Access.find(self._address)
            return self._access

    def _explain(self, action: str, failure: _Failure) -> StorageError:
        status, code = failure
        server = self._found().server or "the server"
        cause = f"{server} answered {status} {code}".strip()
        if code == _NO_TOKEN:
            cause, remedy = code, f"Set {CREDENTIALS[self._address.scheme]}."
        elif status is None:
            cause, remedy = f"{server} {code}", "Check the network and the endpoint's address."
        elif status == 404:
            cause = f"{server} has no bucket {self._address.bucket!r}"
            remedy = "Create it, or check its name."
        elif status == 501 and action == "write to":
            return self._unconditional()
        elif status in (301, 307) or code == "AuthorizationHeaderMalformed":
            remedy = "Set AWS_REGION to the bucket's region."
        elif status in (401, 403) or "Token" in code:
            remedy = f"Check {CREDENTIALS[self._address.scheme]}, and what they may do."
        else:
            remedy = "Try again later." if status in _TRANSIENT else "Check the bucket's settings."
        return StorageError(f"cannot {action} the store {self.location}: {cause}. {remedy}")

    def _unconditional(self) -> StorageError:
        return StorageError(
            f"the server of {self.location} does not honour create-if-absent (If-None-Match), so "
            "two writers could overwrite each other. Upgrade it, or record to a folder."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.location,)


class _Failure(NamedTuple):
    status: int | None
    """None if no answer came."""
    code: str

    @classmethod
    def of(cls, error: Exception) -> _Failure:
        """obstore gives the status only as text."""
        text = str(error)
        code = match[1] if (match := re.search(r"<Code>(\w{1,64})</Code>", text)) else ""
        if match := re.search(r"status code: (\d{3})", text):
            return cls(int(match[1]), code)
        if "StartTooLarge" in text:
            return cls(416, code)
        if isinstance(error, FileNotFoundError):
            return cls(404, code)
        if "redirect without LOCATION" in text:
            return cls(301, code)
        if match := re.search(r"DeleteObjects request failed.*\(code: (\w+)\)", text):
            return cls(403 if match[1] == "AccessDenied" else 500, match[1])
        if "token request" in text or isinstance(error, UnauthenticatedError):
            return cls(None, _NO_TOKEN)
        if "peer certificate" in text or "InvalidCertificate" in text:
            return cls(None, "has a certificate that is not trusted")
        return cls(None, "timed out" if "TimedOut" in text else "cannot be reached")


def _entry(meta: Any) -> Entry:
    modified = meta["last_modified"].timestamp()
    return Entry(meta["path"], meta["size"], modified, f"{meta['size']} {modified} {meta['e_tag']}")
