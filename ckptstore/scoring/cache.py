"""Predictions, kept in the store and in memory so that nothing is predicted twice."""

import json
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

import numpy as np

from ckptstore.blueprint import Blueprint
from ckptstore.checkpoint import Checkpoint
from ckptstore.evaluation.factory_key import function_key
from ckptstore.evaluation.labelled import Labelled
from ckptstore.evaluation.predict import Outputs, Predictor, architecture_key, reads_labels
from ckptstore.evaluation.tasks import Predicted
from ckptstore.recipes.vote import Model, job_for
from ckptstore.runtime import Runtime
from ckptstore.tensors import Arrays, Tensors, hash_text

_MEMORY_BYTES = 1 << 30
_ABOUT, _MASK = "about", "mask-"
_REVISION = 2  # goes up whenever the same key would come to mean other outputs


class PredictionCache:
    """An entry is a model's own outputs, keyed by its weights, its architecture and the inputs."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._predictor = runtime, Predictor(runtime)
        self._architectures: dict[Checkpoint, str] = {}
        self._reading_labels: set[str] = set()
        self._memory: dict[tuple[str, Labelled], Predicted] = {}
        self._penalties: dict[str, float] = {}

    def get(self, model: Model, data: Labelled) -> Predicted:
        slot = (self.key(model), data)
        if slot not in self._memory:
            self.fill([model], [data])
        return self._memory[slot]

    def fill(self, models: Iterable[Model], datasets: Sequence[Labelled]) -> None:
        """Predict whatever is missing, loading each set of weights once for all the data sets."""
        missing: dict[tuple[Labelled, ...], list[Model]] = {}
        for model in {self.key(model): model for model in models}.values():
            if lacking := tuple(data for data in datasets if not self._recall(model, data)):
                missing.setdefault(lacking, []).append(model)
        for lacking, wanted in missing.items():
            wanted.sort(key=self._architecture)  # each model is then built once
            jobs = [job_for(model, self._runtime) for model in wanted]
            results = self._predictor.each(jobs, [labelled.data for labelled in lacking])
            for model, result in zip(wanted, results, strict=True):
                for data, found in zip(lacking, result, strict=True):
                    outputs = _in_order(found, data.data.order)
                    _host(model).contents.cache(self._entry(model, data), _packed(outputs))
                    self._remember(model, data, outputs)

    def penalty(self, model: Model) -> float:
        """What weight regularisers add to the loss of a model that has been predicted."""
        return self._penalties[self.key(model)]

    def key(self, model: Model) -> str:
        """Equal for models that predict the same."""
        recalibration = None if isinstance(model, Checkpoint) else self._recalibration
        return hash_text(model.fingerprint, self._architecture(model), recalibration)

    @cached_property
    def _recalibration(self) -> Hashable:
        runtime = self._runtime
        return runtime.recalibrate and (runtime.recalibrate.digest, runtime.batch_size)

    @cached_property
    def _factory(self) -> str:
        return function_key(self._runtime.model)

    def _architecture(self, model: Model) -> str:
        host = _host(model)
        if host not in self._architectures:
            self._architectures[host] = key = architecture_key(blueprint := host.blueprint)
            if reads_labels(blueprint):
                self._reading_labels.add(key)
        return self._architectures[host]

    def _entry(self, model: Model, data: Labelled) -> str:
        labels = data.label_digest if self._architecture(model) in self._reading_labels else None
        return hash_text(_REVISION, self.key(model), self._factory, data.data.digest, labels)

    def _recall(self, model: Model, data: Labelled) -> bool:
        if (self.key(model), data) in self._memory:
            return True
        stored = _host(model).contents.cached(self._entry(model, data))
        if stored is not None:
            self._remember(model, data, _unpacked(stored))
        return stored is not None

    def _remember(self, model: Model, data: Labelled, outputs: Outputs) -> None:
        while self._memory and self._bytes_held() > _MEMORY_BYTES:
            del self._memory[next(iter(self._memory))]
        self._penalties[self.key(model)] = outputs.blueprint.facts.get("penalty", 0.0)
        self._memory[self.key(model), data] = data.interpret(
            outputs, self._runtime, self._architecture(model)
        )

    def _bytes_held(self) -> int:
        return sum(array.nbytes for entry in self._memory.values() for array in entry.arrays)


def _host(model: Model) -> Checkpoint:
    return model if isinstance(model, Checkpoint) else model.latest


def _in_order(outputs: Outputs, order: np.ndarray | slice) -> Outputs:
    arrays = {name: array[order] for name, array in outputs.arrays.items()}
    return Outputs(arrays, outputs.blueprint, {at: m[order] for at, m in outputs.masks.items()})


def _packed(outputs: Outputs) -> Tensors:
    arrays, blueprint, masks = outputs
    about = {"names": list(arrays), "framework": blueprint.framework, "facts": blueprint.facts}
    numbered = {str(index): array for index, array in enumerate(arrays.values())}
    numbered |= {_MASK + at: mask for at, mask in masks.items()}
    return Arrays(numbered | {_ABOUT: np.frombuffer(json.dumps(about).encode(), np.uint8)}, {})


def _unpacked(stored: Tensors) -> Outputs:
    about = json.loads(stored[_ABOUT].tobytes())
    arrays = {name: stored[str(index)] for index, name in enumerate(about.pop("names"))}
    masks = {name.removeprefix(_MASK): stored[name] for name in stored if name.startswith(_MASK)}
    return Outputs(arrays, Blueprint(**about), masks)
