import pytest

import ckptstore
from tests.cloud.proxy import proxy_to


@pytest.fixture
def proxy(new_url, s3_endpoint, monkeypatch):
    """Stores opened from now on reach the server through it."""
    with proxy_to(s3_endpoint) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


@pytest.fixture
def bucket(proxy, new_url):
    """An empty store behind the proxy."""
    return ckptstore.open(new_url())
