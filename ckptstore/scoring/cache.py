"""Predictions, kept in the store and in memory so that nothing is predicted twice."""

import json
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import product

import numpy as np

from ckptstore.blueprint import Blueprint
from ckptstore.checkpoint import Checkpoint
from ckptstore.evaluation.factory_key import function_key
from ckptstore.evaluation.labelled import Labelled
from ckptstore.evaluation.predict import Outputs, Predictor, architecture_key, reads_labels
from ckptstore.evaluation.tasks import Head, Predicted
from ckptstore.parallel import ordered_map
from ckptstore.recipes.vote import Model, job_for
from ckptstore.runtime import Runtime
from ckptstore.tensors import Arrays, Tensors, hash_text

_MEMORY_BYTES = 1 << 30
_ABOUT, _MASK = "about", "mask-"
_REVISION = 2  # goes up whenever the same key would come to mean other outputs
_AT_ONCE = 4  # entries on their way to a bucket, or from it

_Made = tuple[Model, Labelled, Outputs]


class PredictionCache:
    """An entry is a model's own outputs, keyed by its weights, its architecture and the inputs."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._predictor = runtime, Predictor(runtime)
        self._architectures: dict[str, str] = {}
        self._reading_labels: set[str] = set()
        self._memory: dict[tuple[str, Labelled], Predicted] = {}
        self._heads: dict[tuple[str, Labelled], tuple[Head, ...]] = {}
        """Of all that has been predicted, whether or not it is still in memory."""
        self._penalties: dict[str, float] = {}

    def get(self, model: Model, data: Labelled) -> Predicted:
        slot = (self.key(model), data)
        if slot not in self._memory:
            self._heads.pop(slot, None)
            self.fill([model], [data])
        return self._memory[slot]

    def heads(self, model: Model, data: Labelled) -> tuple[Head, ...]:
        self.fill([model], [data])
        return self._heads[self.key(model), data]

    def fill(self, models: Iterable[Model], datasets: Sequence[Labelled]) -> None:
        """Predict whatever is missing, loading each set of weights once for all the data sets."""
        distinct = {self.key(model): model for model in models}.values()
        workers = _AT_ONCE if any(_host(model).contents.remote for model in distinct) else 1
        for lacking, wanted in self._recall(distinct, datasets, workers).items():
            wanted.sort(key=self._architecture)  # each model is then built once
            made = self._predict(wanted, lacking)
            for model, data, outputs in ordered_map(self._keep, made, workers):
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
        stored = host.contents.identity("blueprint")
        if stored not in self._architectures:
            self._architectures[stored] = key = architecture_key(blueprint := host.blueprint)
            if reads_labels(blueprint):
                self._reading_labels.add(key)
        return self._architectures[stored]

    def _entry(self, model: Model, data: Labelled) -> str:
        labels = data.label_digest if self._architecture(model) in self._reading_labels else None
        return hash_text(_REVISION, self.key(model), self._factory, data.data.digest, labels)

    def _recall(
        self, models: Iterable[Model], datasets: Sequence[Labelled], workers: int
    ) -> dict[tuple[Labelled, ...], list[Model]]:
        """Remember what is stored. Returns the other models, by the data sets that they lack."""
        asked = [
            (model, data, self._entry(model, data))
            for model, data in product(models, datasets)
            if (self.key(model), data) not in self._heads
        ]
        found = ordered_map(lambda ask: _host(ask[0]).contents.cached(ask[2]), asked, workers)
        lacking: dict[Model, tuple[Labelled, ...]] = {}
        for (model, data, _), stored in zip(asked, found, strict=True):
            if stored is None:
                lacking[model] = (*lacking.get(model, ()), data)
            else:
                self._remember(model, data, _unpacked(stored))
        missing: dict[tuple[Labelled, ...], list[Model]] = {}
        for model, its_data in lacking.items():
            missing.setdefault(its_data, []).append(model)
        return missing

    def _predict(self, models: Sequence[Model], datasets: Sequence[Labelled]) -> Iterator[_Made]:
        jobs = [job_for(model, self._runtime) for model in models]
        results = self._predictor.each(jobs, [labelled.data for labelled in datasets])
        for model, result in zip(models, results, strict=True):
            for data, found in zip(datasets, result, strict=True):
                yield model, data, _in_order(found, data.data.order)

    def _keep(self, made: _Made) -> _Made:
        model, data, outputs = made
        _host(model).contents.cache(self._entry(model, data), _packed(outputs))
        return made

    def _remember(self, model: Model, data: Labelled, outputs: Outputs) -> None:
        while self._memory and self._bytes_held() > _MEMORY_BYTES:
            del self._memory[next(iter(self._memory))]
        key = self.key(model)
        predicted = data.interpret(outputs, self._runtime, self._architecture(model))
        self._memory[key, data], self._heads[key, data] = predicted, predicted.heads
        self._penalties[key] = outputs.blueprint.facts.get("penalty", 0.0)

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
