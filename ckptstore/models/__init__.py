"""Live models: taking their weights, giving them weights, and running them.

A framework is imported only by its own adapter, `ckptstore.models.<framework>`, which offers
the functions of `Adapter`.
"""

import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError, require
from ckptstore.tensors import Arrays, Tensors

USE_A_FACTORY = "Add --model file.py:factory, naming a function that builds the model."

Inputs = np.ndarray | Sequence[np.ndarray] | Mapping[str, np.ndarray]
"""One batch for a model: an array, or a list or dict of them."""


class Capture(NamedTuple):
    """A model at this moment. `weights` may be a view of its live memory."""

    weights: Tensors
    blueprint: Blueprint


class Runner(Protocol):
    """One model, built and traced once, that takes the weights of one member after another."""

    model: Any
    blueprint: Blueprint
    """The stored blueprint, with any facts that only the built model could tell."""

    def load(self, weights: Tensors) -> None: ...

    def begin(self) -> int | None:
        """Forget earlier batches, if the model keeps a state, and give the size that it needs."""

    def predict(self, batches: Iterable[Inputs]) -> list[dict[str, np.ndarray]]:
        """Each batch's outputs by name, in order. Inputs that do not fit are a `CkptError`."""

    def masks(self, batches: Iterable[Inputs]) -> Iterable[dict[str, np.ndarray]]:
        """For each batch, by an output's position, what is not padding. Nothing if none is."""

    def recalibrate(self, batches: Iterable[Inputs]) -> dict[str, np.ndarray]:
        """Exact BatchNorm statistics for the loaded weights, by tensor name."""


class Adapter(Protocol):
    def capture(self, model: Any) -> Capture:
        """Called at every checkpoint. The blueprint is the same object until the model changes."""

    def load_into(self, model: Any, weights: Tensors, blueprint: Blueprint) -> object: ...

    def runner(self, blueprint: Blueprint, model: Any | None) -> Runner:
        """Run `model`, or else rebuild one from the blueprint."""


_PLAIN = Blueprint()


def capture(model: Any) -> Capture:
    """The weights and blueprint of a mapping of arrays, a Keras model or a torch module."""
    if isinstance(model, Capture):
        return model
    if isinstance(model, Tensors):
        return Capture(model, _PLAIN)
    if isinstance(model, Mapping):
        if any(_packages(value) & {"torch"} for value in model.values()):
            return _adapter("torch").capture(model)
        return Capture(Arrays(model), _PLAIN)
    return _adapter(_framework_of(model)).capture(model)


def weights_of(model: Any) -> Tensors:
    """The weights alone. Keras's blueprint is kept once taken, so it must wait for a first step."""
    if "keras" in _packages(model):
        from ckptstore.models.keras.capturing import weights_of

        return weights_of(model)
    return capture(model).weights


def load_into(model: Any, weights: Tensors, blueprint: Blueprint) -> None:
    """Give a live model these weights. If they do not fit, it is left as it was."""
    _adapter(_framework_of(model)).load_into(model, weights, blueprint)


def runner(blueprint: Blueprint, factory: Callable[[], Any] | None = None) -> Runner:
    """Build a model to run: by `factory` if there is one, else from the blueprint."""
    if factory is not None:
        if _packages(inspect.unwrap(factory)) & {"keras", "torch"}:
            raise CkptError("that is a model. Name a function that builds one, as in model=build.")
        model = factory(**_arguments(inspect.unwrap(factory), blueprint))
        return _adapter(_framework_of(model)).runner(blueprint, model)
    if blueprint.framework == "numpy":
        raise CkptError(f"this run holds arrays and no architecture. {USE_A_FACTORY}")
    if blueprint.framework == "keras":
        require("keras", "tensorflow")
        return _adapter("keras").runner(blueprint, None)
    require("torch", "transformers" if blueprint.framework == "transformers" else "torch")
    return _adapter("torch").runner(blueprint, None)


def _arguments(factory: Any, blueprint: Blueprint) -> dict[str, Any]:
    """A `LightningModule`'s class is given what `load_from_checkpoint` would give it."""
    if "hyperparameters" not in blueprint.facts or not hasattr(factory, "load_from_checkpoint"):
        return {}
    from ckptstore.models.torch.hyperparameters import arguments

    return arguments(factory, blueprint)


def _packages(value: Any) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(value).__mro__}


def _framework_of(model: Any) -> str:
    # Keras first: on its torch backend, a Keras model is a torch module too.
    for framework in ("keras", "torch"):
        if framework in _packages(model):
            return framework
    if "tf_keras" in _packages(model):
        raise CkptError(
            "this is a legacy tf_keras model. Save it with ModelCheckpoint, then run `ckpt import`."
        )
    raise CkptError(
        "expected a Keras model, a torch module or a mapping of arrays, "
        f"not {type(model).__name__}."
    )


def _adapter(framework: str) -> Adapter:
    return cast(Adapter, importlib.import_module(f"{__name__}.{framework}"))
