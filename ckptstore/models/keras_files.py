"""What the Keras adapter and the Keras formats both know of a blueprint. It never imports Keras."""

import json
from typing import Any

from ckptstore.notices import notice
from ckptstore.redaction import is_secret

LEGACY_ORDER = "legacy_layers.json"
"""The file that lists each layer's weights as a legacy `.h5` had them."""
LEGACY_TOP_LEVEL = "top_level_model_weights"
LARGEST_CONSTANT = 1 << 16
"""Of a layer's initializer. Keras writes each value as text, which the weights then overwrite."""
_VOCABULARY = 100  # a list this long is one, and may hold any text


def uncompiled(text: bytes) -> dict[str, Any]:
    """The config without `compile_config`, which makes Keras look for an optimizer's state."""

    def drop(node: dict[str, Any]) -> dict[str, Any]:
        if "class_name" in node:
            node.pop("compile_config", None)
        return node

    return json.loads(text, object_hook=drop)


def without_secrets(text: str) -> bytes:
    """Keras puts every argument of a custom layer in its config, a download's token too."""

    def visit(node: dict[str, Any]) -> dict[str, Any]:
        is_custom = node.get("registered_name") and not str(node.get("module")).startswith("keras.")
        return node | {"config": _hidden("", node.get("config"))} if is_custom else node

    return json.dumps(json.loads(text, object_hook=visit)).encode()


def _hidden(name: str, value: Any) -> Any:
    match value:
        case str() if is_secret(name, value):
            notice(f"the argument {name!r} seems to hold a secret, which is stored as None.")
            return None
        case list() if len(value) < _VOCABULARY:
            return [_hidden(name, item) for item in value]
        case {"class_name": "__tuple__", "config": {"value": items}}:
            return value | {"config": {"value": _hidden(name, items)}}
        case dict() if "class_name" not in value:
            return {key: _hidden(key, item) for key, item in value.items()}
    return value
