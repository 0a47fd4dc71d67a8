"""What a model's outputs are called, and what its losses say about them."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

_PLAIN = {"label_smoothing": 0.0, "ignore_class": None, "axis": -1}
_SQUASHING = (keras.activations.softmax, keras.activations.sigmoid)
_NOTED = ("ignore_class", "own_loss")
_STEPS = ("test_step", "compute_loss")


def loss_facts(
    model: keras.Layer, layers: Sequence[Any], compiled: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The facts `outputs` and `penalised`. `compiled` stands in for the arguments of `compile`."""
    built = getattr(model, "_compile_loss", None)
    if compiled is None:
        weights = getattr(built, "_user_loss_weights", None)
        compiled = {"loss": getattr(built, "_user_loss", None), "loss_weights": weights}
    symbolic = symbolic_outputs(model)
    if isinstance(model, keras.Sequential) and symbolic:
        structure = model._functional.output
    elif isinstance(model, keras.Function):
        structure = model.output
    else:
        structure = built._y_pred_build_structure if built and built.built else compiled.get("loss")
    names = output_names(model, structure)
    losses = [_resolve(loss) for loss in _for_each(compiled.get("loss"), names)]
    penalised = any(map(_adds_loss, layers)) or any(
        getattr(type(model), step, None) is not getattr(keras.Model, step) for step in _STEPS
    )
    outputs = []
    for name, (loss, options), weight, tensor in zip(
        names,
        losses,
        _for_each(compiled.get("loss_weights"), names),
        symbolic if symbolic and len(symbolic) == len(names) else [None] * len(names),
        strict=True,
    ):
        from_logits = bool(options.get("from_logits"))
        squashing = _squashing(tensor)
        if from_logits and squashing:  # the loss is mistaken: these are probabilities
            from_logits, penalised = False, True
        # A cross-entropy takes the logits from behind either activation, and applies its own.
        if squashing and (loss or "").endswith("crossentropy"):
            penalised |= (squashing == "sigmoid") != (loss or "").startswith("binary")
        penalised |= any(options.get(option, plain) != plain for option, plain in _PLAIN.items())
        penalised |= options.get("reduction") in ("sum", "mean_with_sample_weight")
        penalised |= getattr(tensor, "_keras_mask", None) is not None
        weight = weight if isinstance(weight, int | float) else 1.0
        outputs.append({"name": name, "loss": loss, "from_logits": from_logits, "weight": weight})
        outputs[-1] |= {key: options[key] for key in _NOTED if options.get(key) is not None}
    return {"outputs": outputs, "penalised": penalised}


def symbolic_outputs(model: keras.Layer) -> Sequence[Any] | None:
    """A subclass has none, though it may call a layer `outputs`."""
    is_graph = isinstance(model, keras.Sequential | keras.Function)
    return getattr(model, "outputs", None) if is_graph else None


def output_names(model: keras.Layer, outputs: Any) -> list[str]:
    """A name for each output, in the order of `keras.tree.flatten`."""
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    if isinstance(outputs, dict):
        return ["/".join(map(str, path)) for path in paths]
    names = list(getattr(model, "output_names", None) or ())
    if len(set(names)) == len(paths):
        return names
    return ["output"] if len(paths) == 1 else [f"output_{i}" for i in range(len(paths))]


def _for_each(argument: Any, names: Sequence[str]) -> list[Any]:
    """Spread an argument of `compile` over the outputs."""
    if isinstance(argument, dict) and any(name in argument for name in names):
        return [argument.get(name) for name in names]
    if not keras.tree.is_nested(argument):
        return [argument] * len(names)
    flat = keras.tree.flatten(argument)
    return flat if len(flat) == len(names) else [None] * len(names)


def _resolve(loss: Any) -> tuple[str | None, dict[str, Any]]:
    """Keras's name for a loss, if it is one of Keras's own, and its options."""
    try:
        loss = keras.losses.get(loss)
    except ValueError:
        return None, {}
    function = getattr(loss, "fn", loss)
    options = getattr(loss, "_fn_kwargs", {}) | {"reduction": getattr(loss, "reduction", None)}
    own = all(getattr(part, "__module__", "").startswith("keras.") for part in (loss, function))
    name = getattr(function, "__name__", None)
    if own or loss is None:
        return name, options
    return None, options | {"own_loss": name or type(function).__name__}


def _squashing(tensor: Any) -> str | None:
    operation = getattr(getattr(tensor, "_keras_history", None), "operation", None)
    if isinstance(operation, keras.layers.Softmax):
        return "softmax"
    activation: Any = getattr(operation, "activation", None)
    return activation.__name__ if activation in _SQUASHING else None


def _adds_loss(layer: Any) -> bool:
    if not isinstance(layer, keras.Layer):
        return False
    # What `add_loss` adds is gone once a traced step ends, so look for the call itself.
    code = getattr(type(layer).call, "__code__", None)
    return (
        layer.activity_regularizer is not None
        or any(variable.regularizer is not None for variable in layer._trainable_variables)
        or (code is not None and "add_loss" in code.co_names)
    )
