"""Running stored weights: one model, built and traced once, for one member after another."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Any

import keras
import numpy as np
from keras.src.saving.serialization_lib import ObjectSharingScope, SafeModeScope

from ckptstore.blueprint import Blueprint
from ckptstore.dtypes import is_inexact
from ckptstore.errors import CkptError, some
from ckptstore.models import USE_A_FACTORY, Inputs
from ckptstore.models.keras import legacy
from ckptstore.models.keras.batchnorm import Recalibrator
from ckptstore.models.keras.capturing import view
from ckptstore.models.keras.layout import Layout
from ckptstore.models.keras.loading import MisfitError, load_into
from ckptstore.models.keras.losses import loss_facts, output_names
from ckptstore.models.keras.masks import Masks, may_mask
from ckptstore.models.keras_files import uncompiled
from ckptstore.tensors import Tensors


def runner(blueprint: Blueprint, model: keras.Model | None) -> KerasRunner:
    return KerasRunner(blueprint, model)


class KerasRunner:
    def __init__(self, blueprint: Blueprint, model: keras.Model | None) -> None:
        self._rebuilt = model is None
        self.model = _rebuild(blueprint) if model is None else model
        self.blueprint = _with_loss_facts(blueprint, self.model)
        self._waiting: Tensors | None = None
        self._names: list[str] = []
        self._recalibrator: Recalibrator | None = None
        # A subclassed model may have no variables until it has seen a batch.
        self._built = all(layer.built for layer in self.model._flatten_layers())

    def load(self, weights: Tensors) -> None:
        self._names = list(weights)
        try:
            if load_into(self.model, weights, self.blueprint):
                self._recalibrator = None
            self._waiting = None
        except MisfitError as error:
            if not self._built:
                self._waiting = weights
            elif self._rebuilt:
                raise CkptError(f"{error} {USE_A_FACTORY}") from error
            else:
                raise
        else:
            if regularised := [w for w in self.model.trainable_weights if w.regularizer]:
                penalty = sum(float(view(w.regularizer(w))) for w in regularised)
                facts = {**self.blueprint.facts, "penalty": penalty if isfinite(penalty) else 0}
                self.blueprint = replace(self.blueprint, facts=facts)

    def begin(self) -> int | None:
        size = None
        for layer in self.model._flatten_layers():
            if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.states:
                for state in keras.tree.flatten(layer.states):  # `reset_state` fails on nested ones
                    state.assign(keras.ops.zeros(state.shape, state.dtype))
                    size = state.shape[0]
        return size

    def predict(self, batches: Iterable[Inputs]) -> list[dict[str, np.ndarray]]:
        return list(map(self._predict, batches))

    def _predict(self, x: Inputs) -> dict[str, np.ndarray]:
        self._build_on(x)
        outputs = self._call(self.model.predict_on_batch, x)
        arrays = keras.tree.flatten(outputs)
        # Automatic names differ from one build to the next, so the recorded ones come first.
        names = [output["name"] for output in self.blueprint.facts["outputs"]]
        if len(names) != len(arrays):
            names = output_names(self.model, outputs)
        return {name: _widened(array) for name, array in zip(names, arrays, strict=True)}

    def masks(self, batches: Iterable[Inputs]) -> Iterator[dict[str, np.ndarray]]:
        if may_mask(self.model):
            masks = Masks(self.model)
            for x in batches:
                if not (found := self._call(masks.predict_on_batch, x)):
                    return
                yield found

    def recalibrate(self, batches: Iterable[Inputs]) -> dict[str, np.ndarray]:
        batches = iter(batches)
        if (first := next(batches, None)) is None:
            raise CkptError("the data for --recalibrate is empty.")
        self._build_on(first)
        if legacy.is_legacy(self.blueprint):
            variables = legacy.variables(self.model, self._names, self.blueprint)
        else:
            variables = Layout.of(self.model).variables()
        if self._recalibrator is None:
            self._recalibrator = Recalibrator(self.model, first, self._call)
        return self._recalibrator.statistics(variables, first, batches)

    def _call(self, function: Callable[[Any], Any], x: Inputs) -> Any:
        with self._explained(x):
            return function(_nested(x))

    def _build_on(self, x: Inputs) -> None:
        if self._waiting is not None:
            self._call(partial(self.model, training=False), x)
            self._built = True
            self.load(self._waiting)

    @contextmanager
    def _explained(self, x: Inputs) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # every backend has errors of its own
            named = x if isinstance(x, Mapping) else dict(enumerate(keras.tree.flatten(x)))
            found = some(
                f"{f'{name} ' * isinstance(name, str)}{array.dtype}{list(array.shape)}"
                for name, array in named.items()
            )
            inputs = getattr(self.model, "inputs", None) or ()
            takes = some(f"{i.name} {i.dtype}{list(i.shape)}" for i in inputs)
            raise CkptError(
                f"the model {f'takes {takes}, and ' * bool(takes)}cannot run on a batch of "
                f"{found}: {_gist(error)}"
            ) from error


def _rebuild(blueprint: Blueprint) -> keras.Model:
    if "config.json" not in blueprint.files:
        raise CkptError(f"this run holds no Keras 3 architecture. {USE_A_FACTORY}")
    try:
        return _deserialize(uncompiled(blueprint.files["config.json"]))
    except Exception as error:
        text = str(error)
        if custom := re.search(r"Could not locate (?:class|function) '([^']+)'", text):
            why = f"it uses {custom[1]!r}, which is your own code, and a store holds none"
        elif "safe_mode" in text:
            why = "it has a Lambda layer or the like, and code from a store is never run"
        else:
            why = _gist(error).rstrip(".")
        raise CkptError(f"the model cannot be rebuilt: {why}. {USE_A_FACTORY}") from error


def _deserialize(config: Any) -> Any:
    # The scope wins over `enable_unsafe_deserialization`, which the argument does not.
    with SafeModeScope(True), ObjectSharingScope():
        return keras.saving.deserialize_keras_object(config)


def _with_loss_facts(blueprint: Blueprint, model: keras.Model) -> Blueprint:
    """An imported run has no facts, but its config or the user's model may name the losses."""
    if blueprint.facts.get("outputs"):
        return blueprint
    compiled = None
    with suppress(Exception):  # no config, or a loss that is the user's own code
        stored = json.loads(blueprint.files["config.json"])["compile_config"]
        compiled = _deserialize(
            {"loss": stored["loss"], "loss_weights": stored.get("loss_weights")}
        )
    facts = loss_facts(model, list(Layout.of(model).layers.values()), compiled)
    return replace(blueprint, facts={**blueprint.facts, **facts})


def _nested(x: Inputs) -> Any:
    if isinstance(x, np.ndarray):
        return x
    return dict(x) if isinstance(x, Mapping) else list(x)


def _widened(array: np.ndarray) -> np.ndarray:
    narrow = is_inexact(array.dtype) and array.dtype.itemsize < 4
    return array.astype(np.float32) if narrow else array


def _gist(error: Exception) -> str:
    """The line of a Keras error that says what went wrong."""
    lines = [line.strip() for line in re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()]
    wrapping = ("Exception encountered", "in user code", "File ", "Graph execution", "Detected at")
    return next((x[:300] for x in lines if x and not x.startswith(wrapping)), type(error).__name__)
