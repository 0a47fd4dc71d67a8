"""What a Keras model's JSON config tells, without Keras."""

from collections.abc import Mapping
from typing import Any


def facts(config: Mapping[str, Any]) -> dict[str, Any]:
    return {}
