"""Run by test_backends.py under `ckpt record`: Keras takes its backend once a process."""

import keras
import numpy as np

import ckptstore
from ckptstore import models
from ckptstore.keras import CosineRestarts
from ckptstore.notices import collected
from tests.keras import zoo
from tests.keras.zoo import X

store = ckptstore.open()
normalize = keras.layers.Normalization()
normalize.adapt(X)
model = zoo.stack(
    normalize,
    keras.layers.Dense(5, dtype="bfloat16"),
    keras.layers.BatchNormalization(momentum=0.5),
    optimizer=keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5),
    run_eagerly=False,
)
logs = zoo.fit(model, keras.callbacks.SwapEMAWeights(), CosineRestarts(0.1, cycles=2))

history = store.history("on_backend")
assert [(c.epoch, c.step, c.cycle, c.tag) for c in history] == [
    (1, 1, 1, None),
    (1, 2, 1, None),
    (2, 3, 2, None),
    (2, 4, 2, None),
    (2, 4, 2, "final"),
], history.rows()
assert history[0].weights["layers/dense/vars/0"].dtype.name == "bfloat16"
runner = models.runner(history[0].blueprint)
for checkpoint, val_loss in zip(history[1::2], logs["val_loss"], strict=True):
    runner.load(checkpoint.weights)
    assert models.capture(runner.model).weights.fingerprint() == checkpoint.fingerprint
    [probabilities] = runner.predict([X[32:]])[0].values()
    np.testing.assert_allclose(zoo.log_loss(probabilities), val_loss, rtol=1e-3)

runner = models.runner(history[0].blueprint, lambda: zoo.stack(keras.layers.BatchNormalization()))
mean, variance = runner.recalibrate([X[:10], X[10:]]).values()
np.testing.assert_allclose([mean, variance], [X.mean(axis=0), X.var(axis=0)], rtol=1e-4)
runner = models.runner(history[0].blueprint)
for checkpoint in history[0], history[-1]:  # traced once, and yet with each one's weights
    runner.load(checkpoint.weights)
    mean, _ = runner.recalibrate([X]).values()
    hidden = runner.model.layers[1](runner.model.layers[0](X))
    hidden = keras.ops.convert_to_numpy(keras.ops.cast(hidden, "float32"))
    np.testing.assert_allclose(mean, hidden.mean(axis=0), atol=3e-3)

if keras.backend.backend() == "torch":
    import torch

    wrapped = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4))
    with collected() as notices:
        models.runner(history[0].blueprint, lambda: zoo.stack(wrapped)).recalibrate([X])
    assert "not recalibrated" in notices[0]
print("checked on", keras.backend.backend())
