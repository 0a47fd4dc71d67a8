"""What DistributedDataParallel and `torch.compile` put in tensor names. It never imports torch."""

import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

_LEADING = re.compile(r"^(?:module\.|_orig_mod\.)*")
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


def bare_name(names: Collection[str], inner: bool = True) -> Callable[[str], str]:
    """Takes off what leads all of `names`, and the `inner` marks of compiled submodules."""
    prefix = _prefix(names)
    if inner:
        return lambda name: _COMPILED.sub("", name.removeprefix(prefix))
    return lambda name: name.removeprefix(prefix)


def without_wrappers(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """A state dict as the module inside DDP and `torch.compile` would give it."""
    prefix = _prefix(state)
    bare: Any = OrderedDict((k.removeprefix(prefix) if prefix else k, v) for k, v in state.items())
    bare._metadata = {
        f"{layer}."[len(prefix) : -1]: version
        for layer, version in getattr(state, "_metadata", {}).items()
        if f"{layer}.".startswith(prefix)
    }
    return bare


def _prefix(names: Collection[str]) -> str:
    return min((_LEADING.findall(str(name))[0] for name in names), key=len, default="")
