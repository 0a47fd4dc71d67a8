"""Recipes that combine weights into one model."""

import operator
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ckptstore import formats, models
from ckptstore.blueprint import Blueprint
from ckptstore.checkpoint import Checkpoint
from ckptstore.engine.checks import check_common_origin, varying_tensors
from ckptstore.engine.cluster import OnExecutor
from ckptstore.engine.combined import Averaged, Combined, Member, Merged
from ckptstore.engine.spectral import with_own_vectors
from ckptstore.errors import CkptError, NotApplicableError
from ckptstore.formats.base import SavedModel
from ckptstore.parallel import ordered_map
from ckptstore.recipes.base import Recipe
from ckptstore.runtime import Runtime
from ckptstore.tensors import Tensors, hash_text


class Blend(Recipe):
    """One model, whose weights are computed from its members' as they are read."""

    members: tuple[Checkpoint | Blend, ...]

    def __init__(
        self, members: Iterable[Checkpoint | Blend], coefficients: Iterable[float] | None = None
    ) -> None:
        super().__init__(members, coefficients)
        if not all(isinstance(member, Checkpoint | Blend) for member in self.members):
            raise CkptError("a vote has no weights of its own, so it can only be part of a Vote.")

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal only for blends with equal weights. An average reads none to tell."""

    @abstractmethod
    def _view(self, members: Sequence[Member], latest: int, varying: set[str]) -> Combined: ...

    @cached_property
    def blueprint(self) -> Blueprint:
        return self.latest.blueprint

    @cached_property
    def weights(self) -> Tensors:
        """A lazy mapping of NumPy arrays."""
        weights: Tensors = self._combined
        if self.runtime.executor is not None:
            weights = OnExecutor(weights, self.using(Runtime()), self.runtime.executor)
        weights = with_own_vectors(weights, [checkpoint for checkpoint, _ in self.checkpoints])
        if self.runtime.recalibrate is None:
            return weights
        from ckptstore.evaluation.predict import Predictor

        return Predictor(self.runtime).recalibrated(weights, self.blueprint)

    def save(self, path: str | os.PathLike[str]) -> Path:
        return formats.write(path, self.as_saved(self.weights))

    def as_saved(self, weights: Tensors) -> SavedModel:
        latest = self.latest
        return SavedModel(weights, self.blueprint, self.describe(), latest.epoch, latest.step)

    def load_into(self, model: Any) -> None:
        """Give these weights to a Keras model or a torch module."""
        models.load_into(model, self.weights, self.blueprint)

    def predict(self, x: Any) -> Any:
        """The model's predictions: an array, or a dict of them if it has several outputs."""
        from ckptstore.evaluation.predict import predict_weights

        return predict_weights(self.weights, self.blueprint, x, self.runtime)

    def check(self) -> None:
        _ = self._combined

    @cached_property
    def _combined(self) -> Combined:
        # In a bucket each of these waits on the network, so they wait together.
        remote = all(isinstance(m, Checkpoint) and m.contents.remote for m in self.members)
        openings: list[Callable[[], Any]] = [partial(_member, member) for member in self.members]
        openings.append(lambda: self.blueprint)
        *members, _ = ordered_map(operator.call, openings, 16 if remote else 1)
        ends = [m if isinstance(m, Checkpoint) else m.latest for m in self.members]
        latest = max(range(len(ends)), key=lambda at: ends[at].order)
        varying = varying_tensors(members, self.blueprint)
        one_of_each_run = {end.run_id: member for end, member in zip(ends, members, strict=True)}
        first, *others = one_of_each_run.values()
        for other in others:
            check_common_origin(first, other, varying)
        self._check_vocabularies(ends)
        return self._view(members, latest, varying)

    def _check_vocabularies(self, ends: Sequence[Checkpoint]) -> None:
        """A row of an embedding means the same in two models only if their vocabularies agree."""
        stages = {(end.run_id, end.cycle): end for end in ends}
        if len(stages) == 1:
            return
        expected = _vocabularies(self.latest)
        for end in stages.values():
            found = _vocabularies(end)
            if differing := [
                name for name in found if expected.get(name, found[name]) != found[name]
            ]:
                raise NotApplicableError(
                    f"{end} and {self.latest} have different vocabularies ({differing[0]}), so "
                    "their weights cannot be averaged. Use --strategy rie."
                )

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles leave out what was computed, and the executor."""
        computed = ("weights", "blueprint", "_combined")
        state = {k: v for k, v in vars(self).items() if k not in computed}
        return state | {
            "runtime": replace(self.runtime, executor=None),
            "options": dict(self.options),
        }


class Average(Blend):
    """A weighted mean of weights. Coefficients are scaled to sum to 1, and default to equal."""

    @property
    def fingerprint(self) -> str:
        if len(self.members) == 1:
            return self.members[0].fingerprint
        parts = [member.fingerprint for member in self.members]
        pairs = sorted(zip(parts, self.coefficients, strict=True))
        return hash_text("average", pairs, self.latest.fingerprint)

    def _view(self, members: Sequence[Member], latest: int, varying: set[str]) -> Combined:
        return Averaged(members, latest, varying, self._shares)


class Merge(Blend):
    """Weights combined by any function from a (k, n) float64 block to its n results.

    The function sees the weights a block at a time, in no promised grouping, so it must treat
    each column on its own.
    """

    def __init__(
        self, members: Iterable[Checkpoint | Blend], function: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        super().__init__(members)
        if not callable(function):
            raise CkptError(f"Merge needs a function, not {type(function).__name__}.")
        self.function = function

    @cached_property
    def fingerprint(self) -> str:
        # A function has no dependable identity, so hash what it computes.
        return self._combined.fingerprint()

    def _view(self, members: Sequence[Member], latest: int, varying: set[str]) -> Combined:
        return Merged(members, latest, varying, self.function)


def _member(member: Checkpoint | Blend) -> Member:
    if isinstance(member, Blend):
        return Member(repr(member), member._combined)
    return Member(str(member), member.weights, member.diverged, member.order)


def _vocabularies(checkpoint: Checkpoint) -> dict[str, bytes]:
    files = checkpoint.blueprint.files
    return {name: data for name, data in files.items() if "vocab" in name}
