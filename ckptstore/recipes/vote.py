"""The recipe that combines predictions instead of weights."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from ckptstore import vote_files
from ckptstore.checkpoint import Checkpoint
from ckptstore.data import open_data
from ckptstore.errors import CkptError, some
from ckptstore.evaluation.predict import Job, Predictor
from ckptstore.evaluation.rules import FITTED_RULES, RULES, Stack, Tally, fit_stack, fit_weights
from ckptstore.evaluation.scores import Targets
from ckptstore.evaluation.tasks import Head, Predicted
from ckptstore.notices import without_repeats
from ckptstore.recipes.base import Recipe
from ckptstore.recipes.weights import Average, Blend
from ckptstore.runtime import Runtime
from ckptstore.vote_files.keras import Panel

Model = Checkpoint | Blend
"""One set of weights."""


class _Scorer(Protocol):
    def for_fitting(self, members: Sequence[Any]) -> tuple[Targets, list[Predicted]]: ...
    def heads(self, models: Sequence[Model]) -> tuple[Head, ...]: ...


class _Holdout(Protocol):
    @property
    def scorer(self) -> _Scorer: ...


class Vote(Recipe):
    """Combined predictions. Members are checkpoints or other recipes, run one at a time.

    soft      the mean of the probabilities, by the coefficients
    weighted  the same, with coefficients fitted on validation data
    hard      the majority, ties going to the mean probability
    stacked   a linear meta-learner, fitted on validation data
    """

    def __init__(
        self,
        members: Iterable[Checkpoint | Recipe],
        coefficients: Iterable[float] | None = None,
        rule: str = "soft",
    ) -> None:
        super().__init__(members, coefficients)
        if min(self._shares) < 0:
            raise CkptError(f"a vote's coefficients cannot be negative; got {list(self._shares)}.")
        self.rule = _checked(rule)
        self._unfitted = rule in FITTED_RULES
        self._stacks: tuple[Stack | None, ...] = ()
        self._heads: tuple[Head, ...] = ()

    def fitted(self, rule: str | None, holdout: _Holdout) -> Self:
        """This vote under `rule`, or under its own, fitted on the holdout if the rule needs it."""
        return self.fitted_by(rule, holdout.scorer)

    def fitted_by(self, rule: str | None, scorer: _Scorer) -> Self:
        vote = copy.copy(self)
        vote.members = tuple(
            m.fitted_by(None, scorer) if isinstance(m, Vote) else m for m in self.members
        )
        if rule is not None:
            vote.rule, vote._stacks, vote._unfitted = _checked(rule), (), rule in FITTED_RULES
        if not vote._unfitted:
            return vote
        targets, members = scorer.for_fitting(vote.members)
        vote._unfitted = False
        if vote.rule == "weighted":
            vote._shares = tuple(fit_weights(targets, [member.arrays for member in members]))
        else:
            vote._shares = (1.0,) * len(members)
            vote._stacks = tuple(
                fit_stack(targets[i], [m.arrays[i] for m in members]) if i in targets else None
                for i in range(len(members[0].heads))
            )
        return vote.knowing(scorer)

    @without_repeats()
    def predict(self, x: Any) -> np.ndarray | dict[str, np.ndarray]:
        """Probabilities, or values for regression: an array, or a dict for several outputs."""
        jobs = [job_for(model, self.runtime) for model in self.models]
        with closing(Predictor(self.runtime).unlabelled(jobs, open_data(x), self._heads)) as each:
            return self.tally.combine(each).plain()

    def save(self, path: str | PathLike[str]) -> Path:
        """Write one `.keras` file if that is asked for and possible, or else a folder."""
        return vote_files.write(Path(path).expanduser(), self._panel, self.describe())

    @property
    def natural_ending(self) -> str:
        return vote_files.natural_ending(self._panel)

    def load_into(self, model: Any) -> None:
        raise CkptError(
            "a vote is several models, so it cannot be loaded into one. "
            "Use its predict or save, or an averaging strategy such as cs."
        )

    @property
    def models(self) -> list[Model]:
        """Every set of weights that a prediction runs."""
        return [model for member, _ in self._counted for model in models_of(member)]

    @property
    def tally(self) -> Tally:
        if self._unfitted:
            raise CkptError(
                f"a {self.rule} vote must be fitted first. "
                "Make it with store.ensemble(..., data=...), or call its fitted(None, holdout)."
            )
        members, shares = zip(*self._counted, strict=True)
        nested = tuple(m.tally if isinstance(m, Vote) else None for m in members)
        return Tally(self.rule, shares, nested, self._stacks)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"vote": self.rule}

    def knowing(self, scorer: _Scorer) -> Self:
        """The same vote, told what labelled data has shown its outputs to be."""
        vote = copy.copy(self)
        vote._heads = scorer.heads(self.models)
        return vote

    @property
    def _panel(self) -> Panel:
        return Panel(self.tally, self.models, self._heads, self.runtime)

    @property
    def _counted(self) -> list[tuple[Checkpoint | Recipe, float]]:
        return [pair for pair in zip(self.members, self.coefficients, strict=True) if pair[1] > 0]


def models_of(member: Checkpoint | Recipe) -> list[Model]:
    """The sets of weights that it takes to predict with a checkpoint or a recipe."""
    if isinstance(member, Vote):
        return member.models
    if isinstance(member, Checkpoint | Blend):
        return [member]
    raise CkptError(
        f"expected a checkpoint, an Average, a Merge or a Vote, not {type(member).__name__}."
    )


def job_for(model: Model, runtime: Runtime) -> Job:
    if isinstance(model, Checkpoint):
        return Job(model)
    plain = isinstance(model, Average) and len(set(model._shares)) == 1
    checkpoints = tuple(m for m in model.members if isinstance(m, Checkpoint))
    mean_of = checkpoints if plain and 1 < len(checkpoints) == len(model.members) else ()
    # Unbound: the job may go to a worker, and the predictor's own model recalibrates.
    return Job(model.using(Runtime()), mean_of, runtime.recalibrate is not None)


def _checked(rule: str) -> str:
    if rule not in RULES:
        raise CkptError(f"a vote is one of {some(RULES)}, not {rule!r}.")
    return rule
