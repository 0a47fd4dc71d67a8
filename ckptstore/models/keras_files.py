"""What the Keras adapter and the Keras formats both know of a blueprint. It never imports Keras."""

import json
from typing import Any

from ckptstore.notices import notice
from ckptstore.redaction import is_secret

LEGACY_ORDER = "legacy_layers.json"
"""The file that lists each layer's weights as a legacy `.h5` had them."""
LEGACY_TOP_LEVEL = "top_level_model_weights"


def uncompiled(text: bytes) -> dict[str, Any]:
    """The config without `compile_config`, which makes Keras look for an optimizer's state."""

    def drop(node: dict[str, Any]) -> dict[str, Any]:
        if "class_name" in node:
            node.pop("compile_config", None)
        return node

    return json.loads(text, object_hook=drop)


def without_secrets(text: str) -> bytes:
    """Keras puts every argument of a custom layer in its config, a download's token too."""

    def hide(settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if isinstance(value, str) and is_secret(name, value):
                notice(f"the argument {name!r} seems to be a secret, so it is stored as None.")
                settings[name] = None
            elif isinstance(value, dict) and "class_name" not in value:
                hide(value)

    def visit(node: dict[str, Any]) -> dict[str, Any]:
        is_custom = node.get("registered_name") and not str(node.get("module")).startswith("keras.")
        if is_custom and isinstance(node.get("config"), dict):
            hide(node["config"])
        return node

    return json.dumps(json.loads(text, object_hook=visit)).encode()
