"""Connecting to a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from ckptstore.errors import CkptError, require
from ckptstore.redaction import redact

CONNECT_SECONDS = 10.0


@contextmanager
def connect(address: str) -> Iterator[Executor]:
    """An executor for the workers of the scheduler at an address such as tcp://HOST:8786."""
    distributed = require("distributed", "dask")
    remedy = "Give --cluster the address that `dask scheduler` prints, such as tcp://HOST:8786."
    if not address.strip() or "@" in address:
        raise CkptError(f"that is not a scheduler's address. {remedy}")
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except OSError, ValueError, TypeError, RuntimeError:
        raise CkptError(f"no Dask scheduler answers at {redact(address)}. {remedy}") from None
    with client:
        yield client.get_executor(pure=False)
