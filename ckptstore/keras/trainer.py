"""What a compiled model can tell about its training."""

from typing import Any

import keras

from ckptstore import ranks
from ckptstore.metrics import Mode
from ckptstore.models.keras.capturing import view

_MODES: dict[object, Mode] = {"up": "max", "down": "min"}


def is_first_rank(model: keras.Model) -> bool:
    """Whether this process is the one that records, of those that train the model together."""
    if not ranks.is_first_rank():
        return False
    if keras.backend.backend() == "jax":
        import jax

        return jax.process_index() == 0
    workers = getattr(getattr(model, "distribute_strategy", None), "extended", None)
    if workers is None or not workers._in_multi_worker_mode():
        return True
    return bool(workers.should_checkpoint)


def learning_rate(model: keras.Model) -> float | None:
    return _number(getattr(getattr(model, "optimizer", None), "learning_rate", None))


def last_learning_rate(model: keras.Model) -> float | None:
    """That of the step just taken. An optimizer with a schedule shows the next one's."""
    optimizer = _inner_optimizer(model)
    schedule = getattr(optimizer, "_learning_rate", None)
    if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        return _number(schedule(keras.ops.maximum(optimizer._iterations - 1, 0)))
    return learning_rate(model)


def optimizer_is_used(model: keras.Model) -> bool:
    """A GAN steps optimizers of its own, and leaves the one from `compile` idle."""
    if type(model).train_step is keras.Model.train_step:
        return True
    return model.optimizer is not None and bool(view(model.optimizer.iterations))


def uses_ema(model: keras.Model) -> bool:
    optimizer = _inner_optimizer(model)
    return any(getattr(o, "use_ema", False) for o in getattr(optimizer, "optimizers", [optimizer]))


def directions(model: keras.Model) -> dict[str, Mode]:
    """Which way each compiled metric improves, by its names in the logs."""
    compiled: Any = getattr(model, "_compile_metrics", None)
    if compiled is None or not compiled.built:
        return {}
    names, metrics = list(compiled.result()), compiled.metrics
    if len(names) != len(metrics):
        return {}
    return {
        prefix + name: _MODES[metric._direction]
        for name, metric in zip(names, metrics, strict=True)
        if getattr(metric, "_direction", None) in _MODES
        for prefix in ("", "val_")
    }


def _inner_optimizer(model: keras.Model) -> Any:
    """Mixed precision wraps the one that `compile` was given."""
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)


def _number(rate: Any) -> float | None:
    return rate if rate is None or isinstance(rate, int | float) else float(view(rate))
