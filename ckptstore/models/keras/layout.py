"""Where Keras's own files keep each layer of a model, and what each layer saves there."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.saving.saving_lib import _walk_saveable
from keras.src.utils.naming import to_snake_case

from ckptstore.blueprint import Blueprint
from ckptstore.models.files import saved_by

_NOT_THE_MODEL = (keras.optimizers.Optimizer, keras.metrics.Metric, keras.losses.Loss)


class Layout:
    """A model's layers by their paths in a `.weights.h5` file. It keeps none of them alive."""

    def __init__(self, model: keras.Layer) -> None:
        found = _walk(model, "", set())
        self._layers = {path: weakref.ref(layer) for path, layer in found}
        self._state = self._current_state()
        self.blueprint: Blueprint | None = None
        """Kept here by `capture`, so that it lasts until the model changes."""

    @classmethod
    def of(cls, model: keras.Layer) -> Layout:
        """The walk costs far more than a capture, so it is kept until the model changes."""
        if hasattr(model, "state_sync"):  # while JAX trains, the variables are empty
            model.state_sync()
        layout = _layouts.get(model)
        if layout is None or layout._state != layout._current_state():
            layout = _layouts[model] = cls(model)
        return layout

    @property
    def layers(self) -> dict[str, Any]:
        """Each path is empty or ends in a slash."""
        return {path: layer() for path, layer in self._layers.items()}

    def variables(self) -> dict[str, Any]:
        """Everything that `save_weights` would write but the optimizers, by its name there."""
        return {
            f"{path}vars/{key}": value
            for path, layer in self.layers.items()
            for key, value in own_variables(layer).items()
        }

    def assets(self) -> dict[str, bytes]:
        """Vocabularies and the like, by their names in a `.keras` file."""
        return {
            f"assets/{path}{name}": data
            for path, layer in self.layers.items()
            for name, data in own_assets(layer).items()
        }

    def _current_state(self) -> list[object]:
        return [_state(layer()) for layer in self._layers.values()]


_layouts: weakref.WeakKeyDictionary[Any, Layout] = weakref.WeakKeyDictionary()


def own_variables(layer: Any) -> dict[str, Any]:
    """Only the layer knows what to save: this is what merges LoRA factors into a kernel."""
    saved: dict[str, Any] = {}
    layer.save_own_variables(saved)
    return saved


def own_assets(layer: Any) -> dict[str, bytes]:
    return saved_by(layer.save_assets) if hasattr(layer, "save_assets") else {}


@contextmanager
def shadowed(layer: Any, **methods: Any) -> Iterator[None]:
    """Replace methods of one layer for a while, unseen by Keras's attribute tracking."""
    attributes = vars(layer)
    before = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del attributes[name]
        attributes.update(before)


def _walk(saveable: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(saveable) in seen or isinstance(saveable, _NOT_THE_MODEL):
        return
    seen.add(id(saveable))
    if hasattr(saveable, "save_own_variables"):
        yield path, saveable
    for name, child in _walk_saveable(saveable):
        if isinstance(child, KerasSaveable):
            yield from _walk(child, f"{path}{name}/", seen)
        elif isinstance(child, list | tuple | dict):
            yield from _walk_container(child, f"{path}{name}/", seen, set())


def _walk_container(
    container: Any, path: str, seen: set[int], containers: set[int]
) -> Iterator[tuple[str, Any]]:
    if id(container) in containers:
        return
    containers.add(id(container))
    uses: Counter[str] = Counter()

    def place(name: str) -> str:
        uses[name] += 1
        return f"{path}{name}/" if uses[name] == 1 else f"{path}{name}_{uses[name] - 1}/"

    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, KerasSaveable):
            yield from _walk(item, place(to_snake_case(type(item).__name__)), seen)
        elif isinstance(item, list | tuple | dict):
            yield from _walk_container(item, place("container"), seen, containers)


def _state(layer: Any) -> object:
    """What building, freezing, quantizing, LoRA, adapting and compiling change in a layer."""
    if not isinstance(layer, keras.Layer):
        return layer is None
    attributes = vars(layer)
    parts = (attributes.get("lookup_table"), attributes.get("_compile_loss"), *layer._layers)
    return (
        layer.built,
        layer.trainable,
        layer.dtype_policy.name,
        len(layer._trainable_variables) + len(layer._non_trainable_variables),
        tuple(attributes.get("bin_boundaries") or ()),
        [weakref.ref(part) for part in parts if part is not None],
    )
