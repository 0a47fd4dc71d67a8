"""Strategies, found by entry point and loaded only when asked for."""

import inspect
import os
import sys
import types
import typing
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptstore.errors import CkptError, NotApplicableError, some
from ckptstore.functions import signature_of
from ckptstore.history import History
from ckptstore.recipes.base import Recipe
from ckptstore.recipes.vote import Vote
from ckptstore.scoring.holdout import Holdout

if TYPE_CHECKING:
    from importlib.metadata import Distribution, EntryPoint

GROUP = "ckptstore.strategies"
# Options of `ensemble` and `predict` themselves, which a strategy's would collide with.
RESERVED = frozenset(
    {"strategy", "run", "metric", "mode", "data", "vote", "model", "task", "outputs", "output"}
    | {"batch_size", "recalibrate", "executor", "cluster", "store", "json", "dry_run", "input"}
    | {"help"}
)


class Option(typing.NamedTuple):
    name: str
    type: Any
    """The annotation without its `| None`, or else the default's type."""
    default: Any
    required: bool


@dataclass(frozen=True)
class Strategy:
    """A plugin function, with what its signature and docstring say."""

    name: str
    function: Callable[..., Recipe]
    package: str
    options: Mapping[str, Option]
    takes_runs: bool
    holdout_parameter: str | None
    needs_data: bool

    @classmethod
    def of(cls, function: Callable[..., Recipe], name: str, package: str = "") -> Strategy:
        parameters = _parameters(function)
        if not parameters:
            raise CkptError("a strategy's first parameter is a History or a list of them")
        options, holdout, needs_data = {}, None, False
        for parameter in parameters[1:]:
            kind, optional = _without_none(parameter.annotation)
            required = parameter.default is parameter.empty
            if kind is Holdout:
                holdout, needs_data = parameter.name, not optional
            elif parameter.name in RESERVED:
                raise CkptError(f"its option {parameter.name!r} is one of ckpt's own; rename it")
            elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                default = None if required else parameter.default
                if kind is parameter.empty or isinstance(kind, ForwardRef):
                    kind = str if default is None else type(default)
                options[parameter.name] = Option(parameter.name, kind, default, required)
        takes_runs = typing.get_origin(parameters[0].annotation) in (list, Sequence)
        takes_runs |= (
            parameters[0].annotation is inspect.Parameter.empty and parameters[0].name == "runs"
        )
        return cls(name, function, package, options, takes_runs, holdout, needs_data)

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def summary(self) -> str:
        return " ".join(self.doc.partition("\n\n")[0].split())

    def __call__(
        self, source: History | Sequence[History], holdout: Holdout | None = None, **options: Any
    ) -> Recipe:
        """Apply the strategy to one history, or to one for each run."""
        self._check_options(options)
        histories = [source] if isinstance(source, History) else list(source)
        first: History | list[History]
        if self.takes_runs:
            first = [run for history in histories for run in history.by_run()]
        else:
            first = History.joined(histories)
        if self.holdout_parameter:
            available = holdout is not None and holdout.available
            if self.needs_data and not available:
                raise NotApplicableError(
                    f"strategy {self.name!r} needs validation data. "
                    "Add --data, or record with --save-validation."
                )
            options[self.holdout_parameter] = holdout if available else None
        try:
            recipe = self.function(first, **options)
        except CkptError:
            raise
        except Exception as error:
            raise CkptError(f"strategy {self.name!r}{self._source} failed: {error!r}.") from error
        if not isinstance(recipe, Recipe):
            raise CkptError(
                f"strategy {self.name!r}{self._source} returned {type(recipe).__name__}. "
                "It must return an Average, a Merge or a Vote."
            )
        return recipe

    def apply(
        self, history: History, holdout: Holdout, vote: str | None, options: Mapping[str, Any]
    ) -> Recipe:
        """The recipe ready for use: named, checked, and fitted if its rule needs that."""
        recipe, runtime = self(history, holdout, **options), holdout.scorer.runtime
        if recipe.strategy is not None and recipe.runtime.recalibrate is None:
            runtime = replace(runtime, recalibrate=None)  # a comparison found it best as recorded
        defaults = {name: option.default for name, option in self.options.items()}
        recipe = recipe.using(runtime, self.name, {**defaults, **options})
        if isinstance(recipe, Vote):
            recipe = recipe.fitted(vote, holdout)
            if holdout.scorer.consulted:
                recipe = recipe.knowing(holdout.scorer)
            elif runtime.model and holdout.available and recipe.blueprint.framework != "keras":
                # Only labels tell where a torch model's classes are.
                with suppress(NotApplicableError):
                    recipe = recipe.knowing(holdout.scorer)
        elif vote is not None:
            raise CkptError(f"{self.name!r} makes one model, so --vote does not apply. Try ce.")
        recipe.check()
        return recipe

    def _check_options(self, given: Mapping[str, Any]) -> None:
        if unknown := given.keys() - self.options.keys():
            takes = f"It takes: {some(self.options)}." if self.options else "It takes none."
            raise CkptError(f"strategy {self.name!r} has no option {min(unknown)!r}. {takes}")
        if missing := [o.name for o in self.options.values() if o.required and o.name not in given]:
            raise CkptError(f"strategy {self.name!r} needs the option {missing[0]!r}.")

    @property
    def _source(self) -> str:
        return f" of {self.package}" if self.package else ""


def names() -> list[str]:
    """Every registered strategy's name. It loads none of them."""
    return sorted(_entry_points())


def strategy(name: str) -> Strategy:
    """Load one registered strategy."""
    registered = _entry_points()
    if name not in registered:
        raise CkptError(
            f"there is no strategy {name!r}. There are: {some(sorted(registered), 40)}."
        )
    return _load(name, registered[name])


def available() -> tuple[list[Strategy], dict[str, str]]:
    """Every strategy that loads, and why each of the others does not."""
    loaded, broken = [], {}
    for name, points in sorted(_entry_points().items()):
        try:
            loaded.append(_load(name, points))
        except CkptError as error:
            broken[name] = str(error)
    return loaded, broken


def _load(name: str, points: Sequence[EntryPoint]) -> Strategy:
    packages = [_name_of(point.dist) if point.dist else point.module for point in points]
    if len(points) > 1:
        raise CkptError(
            f"the strategy name {name!r} is registered by both {' and '.join(sorted(packages))}. "
            "Uninstall one, or rename its entry point."
        )
    try:
        return Strategy.of(points[0].load(), name, packages[0])
    except (Exception, SystemExit) as error:
        cause = error if isinstance(error, CkptError) else repr(error)
        raise CkptError(
            f"strategy {name!r} of {packages[0]} cannot be loaded: {cause}. "
            "Repair or uninstall that package."
        ) from error


@lru_cache(maxsize=64)
def _name_of(package: Distribution) -> str:
    return package.name  # which parses the package's whole description


def _entry_points() -> dict[str, list[EntryPoint]]:
    # Scanning takes longer than averaging a small model. An install changes its folder's time.
    folders = filter(os.path.exists, sys.path)
    return _scan(tuple((folder, os.stat(folder).st_mtime_ns) for folder in folders))


@lru_cache(maxsize=1)
def _scan(folders: tuple[tuple[str, int], ...]) -> dict[str, list[EntryPoint]]:
    from importlib.metadata import entry_points

    found: dict[str, list[EntryPoint]] = {}
    for point in entry_points(group=GROUP):
        found.setdefault(point.name, []).append(point)
    return found


def _parameters(function: Callable[..., Recipe]) -> list[inspect.Parameter]:
    """With their annotations evaluated, which may name what only a type checker imports."""
    parameters = signature_of(function).parameters.values()
    written = types.SimpleNamespace(__annotations__={p.name: p.annotation for p in parameters})
    names = {kind.__name__: kind for kind in (History, Holdout, Sequence, Path)}
    names |= getattr(inspect.unwrap(function), "__globals__", {})
    hints = typing.get_type_hints(written, names, format=Format.FORWARDREF)
    return [parameter.replace(annotation=hints[parameter.name]) for parameter in parameters]


def _without_none(annotation: Any) -> tuple[Any, bool]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        others = [kind for kind in typing.get_args(annotation) if kind is not type(None)]
        return others[-1], len(others) < len(typing.get_args(annotation))
    return annotation, False
