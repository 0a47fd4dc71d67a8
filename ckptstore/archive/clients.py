"""From a bucket's URL and the user's environment to an obstore client."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from obstore.store import AzureStore, GCSStore, S3Store

from ckptstore.errors import CkptError, StorageError, require
from ckptstore.redaction import redact

Client = S3Store | GCSStore | AzureStore

CREDENTIALS = {
    "s3": "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
_CLIENTS: dict[str, Any] = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}
_SERVERS = {
    "gs": ["GOOGLE_BASE_URL"],
    "az": ["AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME"],
}
# botocore renews keys that have under ten minutes left, so those it gives last at least this long.
_LEASE = timedelta(minutes=9)


class Address(NamedTuple):
    scheme: str
    bucket: str
    prefix: str

    @classmethod
    def parse(cls, url: str) -> Address:
        """A URL that is refused is never repeated: it may hold a secret."""
        scheme, _, path = url.partition("://")
        scheme = scheme.lower()
        if scheme not in _CLIENTS:
            raise CkptError(
                f"a store cannot be at a URL that starts {scheme}://. Name a folder, or a bucket "
                "as s3://, gs:// or az://BUCKET/PATH. AWS_ENDPOINT_URL names an S3 server."
            )
        bucket, *folders = path.split("/")
        if "?" in path or re.search(r"^[^/]*@|:.*@", path):
            raise CkptError(
                "a store's URL must not hold credentials or a query. "
                f"Write {scheme}://BUCKET/PATH, and set {CREDENTIALS[scheme]}."
            )
        if not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII):
            raise CkptError(f"the store's URL names no bucket. Write {scheme}://BUCKET/PATH.")
        if {".", ".."} & set(folders) or not path.isprintable():
            raise CkptError("a path in a bucket cannot hold '.', '..' or control characters.")
        return cls(scheme, bucket, "/".join(filter(None, folders)))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".rstrip("/")


@dataclass(frozen=True)
class Access:
    """How to reach a bucket. obstore adds what the provider's environment variables say."""

    address: Address
    server: str
    """Tells apart buckets of one name. Empty for the provider's own service."""
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def find(cls, address: Address) -> Access:
        if address.scheme == "s3":
            return _aws(address)
        named = [os.environ.get(variable) for variable in _SERVERS[address.scheme]]
        server = redact(next(filter(None, named), ""))
        return cls(address, server, options={"allow_http": True} if "http://" in server else {})

    def client(self, **timeouts: timedelta) -> Client:
        """A client that tries each request once."""
        scheme, bucket, prefix = self.address
        try:
            client: Client = _CLIENTS[scheme](
                bucket,
                prefix=prefix or None,
                client_options={**self.options, **timeouts},
                retry_config={"max_retries": 0},
                **self.settings,
            )
        except Exception as error:
            raise _misconfigured(self.address, error) from None
        return client


class _Profile(NamedTuple):
    endpoint: str | None
    region: str | None
    certificates: str | None
    signing: Mapping[str, Any]


def _aws(address: Address) -> Access:
    named, region, certificates, signing = _environment_alone() or _profile(address)
    settings, options = dict(signing), dict[str, Any]()
    if region := os.environ.get("AWS_REGION") or region:
        settings["region"] = region
    if endpoint := (named or "").rstrip("/"):
        if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", endpoint, re.ASCII):
            raise StorageError(
                "the S3 endpoint must be a URL such as https://HOST:PORT, with no credentials in "
                "it. Check AWS_ENDPOINT_URL, or endpoint_url in the profile."
            )
        settings["endpoint"] = endpoint
    if endpoint.startswith("http://"):
        options["allow_http"] = True
    elif certificates:
        try:
            options["root_certificate"] = Path(certificates).expanduser().read_bytes()
        except OSError as error:
            raise StorageError(f"cannot read AWS_CA_BUNDLE: {error}. Check its path.") from None
    return Access(address, endpoint, settings, options)


def _environment_alone() -> _Profile | None:
    """With keys in the environment and no profile to read, botocore's slow import is spared."""
    get = os.environ.get
    files = (
        get("AWS_CONFIG_FILE", "~/.aws/config"),
        get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    )
    if get("AWS_PROFILE") or any(os.path.isfile(os.path.expanduser(file)) for file in files):
        return None
    if not (get("AWS_ACCESS_KEY_ID") and get("AWS_SECRET_ACCESS_KEY")):
        return None
    endpoint = get("AWS_ENDPOINT_URL_S3") or get("AWS_ENDPOINT_URL")
    return _Profile(endpoint, get("AWS_DEFAULT_REGION"), get("AWS_CA_BUNDLE"), {})


def _profile(address: Address) -> _Profile:
    """botocore finds the keys, so profiles, single sign-on and roles work as they do for `aws`."""
    require("botocore", "cloud")
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    signing: dict[str, Any]
    try:
        session = Session()
        profile, setting = session.get_scoped_config(), session.get_config_variable
        if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() == "true":
            signing = {"skip_signature": True}
        elif credentials := session.get_credentials():
            _lease(credentials)  # an expired login is best explained here
            signing = {"credential_provider": partial(_lease, credentials)}
        else:
            raise StorageError(f"there are no credentials for {address}. Set {CREDENTIALS['s3']}.")
        endpoint = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
        return _Profile(endpoint, setting("region"), setting("ca_bundle"), signing)
    except (BotoCoreError, ClientError, OSError) as error:
        raise _misconfigured(address, error) from None


def _lease(credentials: Any) -> dict[str, Any]:
    keys = credentials.get_frozen_credentials()
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + _LEASE,
    }


def _misconfigured(address: Address, error: Exception) -> StorageError:
    cause = redact(str(error)).partition("\n")[0].rstrip(".")
    return StorageError(f"cannot open {address}: {cause}. Check {CREDENTIALS[address.scheme]}.")
