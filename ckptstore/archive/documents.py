"""zarr.json files that know their own place and checksum."""

import json
from typing import Any

import xxhash

from ckptstore.errors import CkptError, DamageError

FORMAT = 1
GROUP = b'{"zarr_format":3,"node_type":"group","attributes":{}}'

# The checksum is the last attribute and covers every byte before its own value.
_TAIL = b'"}}'
_SEAL = 32 + len(_TAIL)


def seal(path: str, attributes: dict[str, Any], **array: Any) -> bytes:
    """The zarr.json of the group at `path`, or of the array that `array` describes."""
    document = {
        "zarr_format": 3,
        "node_type": "array" if array else "group",
        **array,
        "attributes": {"ckptstore": FORMAT, "path": path, **attributes, "checksum": ""},
    }
    head = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()[: -len(_TAIL)]
    return head + xxhash.xxh3_128_hexdigest(head).encode() + _TAIL


def checksum_of(document: bytes) -> str:
    return document[-_SEAL : -len(_TAIL)].decode()


def is_intact(document: bytes) -> bool:
    return document[-_SEAL:] == xxhash.xxh3_128_hexdigest(document[:-_SEAL]).encode() + _TAIL


def unseal(path: str, document: bytes, skipping: slice = slice(0, 0)) -> dict[str, Any]:
    """Parse what `seal` wrote for this path, or say what is wrong with it.

    The bytes in `skipping` are checked, but not parsed.
    """
    if not is_intact(document):
        raise DamageError(f"{path}/zarr.json fails its checksum")
    parsed: dict[str, Any] = json.loads(document[: skipping.start] + document[skipping.stop :])
    check_format(parsed["attributes"]["ckptstore"])
    if parsed["attributes"]["path"] != path:
        raise DamageError(f"{path}/zarr.json belongs at {parsed['attributes']['path']}")
    return parsed


def check_format(version: object) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise CkptError(
            f"this store has format version {version}, and this ckptstore reads up to {FORMAT}. "
            "Upgrade ckptstore to open the newer format."
        )
