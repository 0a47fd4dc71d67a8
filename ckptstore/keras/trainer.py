"""What a compiled model can tell about its training."""

import os
from typing import Any

import keras

from ckptstore.metrics import Mode
from ckptstore.models.keras.capturing import view

_MODES: dict[object, Mode] = {"up": "max", "down": "min"}


def is_first_rank(model: keras.Model) -> bool:
    """Whether this process is the one that records, of those that train the model together."""
    if any(os.environ.get(name, "0") not in ("0", "") for name in ("RANK", "HOROVOD_RANK")):
        return False
    backend = keras.backend.backend()
    if backend == "jax":
        import jax

        return jax.process_index() == 0
    if backend == "torch":
        from torch import distributed

        together = distributed.is_available() and distributed.is_initialized()
        return not together or distributed.get_rank() == 0
    workers = getattr(getattr(model, "distribute_strategy", None), "extended", None)
    if workers is None or not workers._in_multi_worker_mode():
        return True
    return bool(workers.should_checkpoint)


def learning_rate(model: keras.Model) -> float | None:
    rate = getattr(getattr(model, "optimizer", None), "learning_rate", None)
    if rate is None or isinstance(rate, int | float):
        return rate
    return float(view(rate))


def optimizer_is_used(model: keras.Model) -> bool:
    """A GAN steps optimizers of its own, and leaves the one from `compile` idle."""
    if type(model).train_step is keras.Model.train_step:
        return True
    return model.optimizer is not None and bool(view(model.optimizer.iterations))


def uses_ema(model: keras.Model) -> bool:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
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
