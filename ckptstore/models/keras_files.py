"""What the Keras adapter and the Keras formats both know of a blueprint. It never imports Keras."""

import json
from typing import Any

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
