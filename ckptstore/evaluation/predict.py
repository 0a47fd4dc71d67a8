"""Running one set of weights after another through a model that is built once."""

import json
import math
import pickle
import re
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from ckptstore import models
from ckptstore.batches import Batch, concatenate
from ckptstore.blueprint import Blueprint
from ckptstore.checkpoint import Checkpoint
from ckptstore.data import Data, open_data
from ckptstore.engine.cluster import dumps, on_workers
from ckptstore.engine.combined import Averaged
from ckptstore.engine.running import RunningMean
from ckptstore.errors import CkptError
from ckptstore.evaluation.factory_key import function_key
from ckptstore.evaluation.tasks import Head, Predicted, find_heads, unwrap
from ckptstore.functions import load_function
from ckptstore.notices import progress
from ckptstore.runtime import Runtime
from ckptstore.tensors import Arrays, Overlay, Tensors, hash_text

_TASKS = 32  # each carries the data to a worker, so there should not be many more than workers
_SCORING_FACTS = ("outputs", "penalised", "penalty")
_worker = threading.local()


class Source(Protocol):
    @property
    def weights(self) -> Tensors: ...
    @property
    def blueprint(self) -> Blueprint: ...


@dataclass(frozen=True)
class Job:
    """One set of weights to run."""

    source: Source
    mean_of: tuple[Checkpoint, ...] = ()
    """If the weights are the plain mean of these, an earlier job's sum may be carried on."""
    recalibrate: bool = False


class Outputs(NamedTuple):
    """A model's own outputs by name, and what its blueprint says of them."""

    arrays: dict[str, np.ndarray]
    blueprint: Blueprint
    masks: dict[str, np.ndarray]
    """For labelled data, by the position of each output that has padding: what is not padding."""


class Predictor:
    """Holds one model, and so one member's weights, at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._built: tuple[str, models.Runner] | None = None
        self._masks: WeakKeyDictionary[Data, dict[str, np.ndarray]] = WeakKeyDictionary()
        self._mean = RunningMean()

    def each(self, jobs: Sequence[Job], datasets: Sequence[Data]) -> Iterator[list[Outputs]]:
        """For each job in order, its outputs on each data set."""
        if jobs and self.runtime.recalibrate is not None:
            self.runtime = replace(self.runtime, recalibrate=open_data(self.runtime.recalibrate))
        if self.runtime.executor is None:
            results = (self._run(job, datasets) for job in jobs)
        else:
            size = math.ceil(len(jobs) / _TASKS) or 1
            groups = (dumps(jobs[start : start + size]) for start in range(0, len(jobs), size))
            task = partial(_on_worker, dumps((replace(self.runtime, executor=None), datasets)))
            done = on_workers(self.runtime.executor, task, groups)
            results = (result for group in done for result in group)
        with progress("predicting", len(jobs)) as advance:
            for result in results:
                advance(1)
                yield result

    def unlabelled(
        self, jobs: Sequence[Job], data: Data, known: Sequence[Head]
    ) -> Generator[Predicted]:
        """Each job's probabilities, or its values for regression."""
        for [outputs] in self.each(jobs, [data]):
            heads = find_heads(outputs.blueprint, self.runtime, outputs.arrays, known=known)
            yield Predicted.of(heads, outputs.arrays)

    def recalibrated(self, weights: Tensors, blueprint: Blueprint) -> Tensors:
        """These weights with exact BatchNorm statistics for the runtime's data."""
        data, runner = open_data(self.runtime.recalibrate), self._runner(blueprint)
        runner.load(weights)
        batches = data.inputs(self._begin(runner))
        return Overlay(weights, Arrays(runner.recalibrate(batches), {}))

    def _run(self, job: Job, datasets: Sequence[Data]) -> list[Outputs]:
        runner = self._runner(job.source.blueprint)
        weights = job.source.weights
        if job.mean_of and isinstance(weights, Averaged):
            weights = self._mean.of(job.mean_of, weights)
        if job.recalibrate:
            weights = self.recalibrated(weights, job.source.blueprint)
        runner.load(weights)
        return [self._outputs(runner, data, weights.nbytes) for data in datasets]

    def _runner(self, blueprint: Blueprint) -> models.Runner:
        key = architecture_key(blueprint)
        if self._built is None or self._built[0] != key:
            self._built = None  # let go of one model before building the next
            self._masks.clear()
            factory = None if self.runtime.model is None else load_function(self.runtime.model)
            self._built = key, models.runner(blueprint, factory)
        return self._built[1]

    def _begin(self, runner: models.Runner) -> int | None:
        """Start a pass over some data, and give its batch size."""
        needed = runner.begin()
        return needed if self.runtime.batch_size is None else self.runtime.batch_size

    def _outputs(self, runner: models.Runner, data: Data, nbytes: int) -> Outputs:
        given = data.batches(self._begin(runner), nbytes)
        prompted = reads_labels(runner.blueprint)
        batches = runner.predict(_prompted(batch) if prompted else batch.x for batch in given)
        arrays = {}
        for name in list(batches[0]):
            array = concatenate(f"output {name!r}", [np.atleast_1d(b.pop(name)) for b in batches])
            if len(array) != len(data):
                raise CkptError(
                    f"expected output {name!r} to have a row for each of {len(data)} samples, "
                    f"and found shape {array.shape}. Give --model a model that returns predictions."
                )
            narrow = array.dtype.kind not in "biu" and array.itemsize < 4
            arrays[name] = array.astype(np.float32) if narrow else array
        kept = {k: v for k, v in runner.blueprint.facts.items() if k in _SCORING_FACTS}
        shapes = [array.shape for array in arrays.values()]
        masks = self._masks_of(runner, data) if data.has_labels else {}
        masks = {
            at: mask for at, mask in masks.items() if mask.shape == shapes[int(at)][: mask.ndim]
        }
        return Outputs(arrays, Blueprint(runner.blueprint.framework, facts=kept), masks)

    def _masks_of(self, runner: models.Runner, data: Data) -> dict[str, np.ndarray]:
        """They depend on the inputs alone, so one set of weights finds them for all."""
        if data not in self._masks:
            each = list(runner.masks(data.inputs(self._begin(runner))))
            self._masks[data] = {
                at: concatenate("the mask", [masks[at] for masks in each])
                for at in (each[0] if each else ())
            }
        return self._masks[data]


def reads_labels(blueprint: Blueprint) -> bool:
    """Whether it is an encoder-decoder of transformers, which is shown each label's forerunners."""
    config = blueprint.files.get("config.json") if blueprint.framework == "transformers" else None
    return bool(config and json.loads(config).get("is_encoder_decoder"))


def _prompted(batch: Batch) -> models.Inputs:
    x = {"input_ids": batch.x} if isinstance(batch.x, np.ndarray) else batch.x
    are_tokens = (
        isinstance(batch.y, np.ndarray) and batch.y.ndim == 2 and batch.y.dtype.kind in "iu"
    )
    if are_tokens and isinstance(x, Mapping) and "decoder_input_ids" not in x:
        return {**x, "labels": batch.y.astype(np.int64)}
    inputs: models.Inputs = batch.x
    return inputs


def predict_weights(weights: Tensors, blueprint: Blueprint, x: Any, runtime: Runtime) -> Any:
    """One model's own outputs for `x`: an array, or a dict of them if it has several."""
    job = Job(models.Capture(weights, blueprint))
    [[outputs]] = Predictor(replace(runtime, executor=None)).each([job], [open_data(x)])
    return unwrap(outputs.arrays)


def architecture_key(blueprint: Blueprint) -> str:
    """Equal for blueprints that build the same model, though they were saved at other times."""
    files = {name: data for name, data in blueprint.files.items() if name != "metadata.json"}
    if "config.json" in files:
        ids: dict[bytes, int] = {}  # Keras writes objects' addresses
        files["config.json"] = re.sub(
            rb'"shared_object_id": \d+',
            lambda match: b"%d" % ids.setdefault(match[0], len(ids)),
            files["config.json"],
        )
    arrays = Arrays({name: np.frombuffer(data, np.uint8) for name, data in files.items()}, {})
    facts = json.dumps(dict(blueprint.facts), sort_keys=True)
    return hash_text(blueprint.framework, facts, arrays.fingerprint())


def _on_worker(shared: bytes, group: bytes) -> list[list[Outputs]]:
    (runtime, datasets), jobs = pickle.loads(shared), pickle.loads(group)
    # A worker's thread keeps its model from one task to the next.
    key = function_key(runtime.model)
    if getattr(_worker, "key", None) != key:
        _worker.key, _worker.predictor = key, Predictor(runtime)
    _worker.predictor.runtime = runtime
    return list(_worker.predictor.each(jobs, datasets))
