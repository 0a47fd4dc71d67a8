"""Keras models of the benchmark's shapes, and the script that people write to average them."""

import math
import sys

import keras
import numpy as np

from benchmarks.inputs import MODELS


@keras.saving.register_keras_serializable("benchmarks")
class Bank(keras.Layer):
    """Many tensors that change at every step. With a layer for each, tracing takes minutes."""

    def __init__(self, shapes: list, **options) -> None:
        super().__init__(**options)
        self.held = [self.add_weight(shape, trainable=False) for shape in shapes]

    def call(self, x):
        for tensor in self.held:
            tensor.assign(tensor + 1e-3)
        return x

    def compute_output_shape(self, shape):
        return shape


def build(name: str) -> tuple[keras.Model, tuple[np.ndarray, np.ndarray]]:
    """A compiled model and one small batch for it."""
    images = np.random.default_rng(0).random((2, 32, 32, 3), np.float32), np.array([0, 1])
    if name == "resnet":
        model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3))
    elif name == "cifar":
        from examples.cifar10.cifar import network

        model = network()
    elif name == "tiny":
        banks = [Bank(MODELS[name].shapes[start::50]) for start in range(50)]
        head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)]
        model = keras.Sequential([keras.Input((32, 32, 3)), *banks, *head])
    else:  # stock layers that hold the right tensors, and cost little to run
        x, dtype = keras.Input((1,), dtype="int32"), np.dtype(MODELS[name].dtype).name
        tables = [
            keras.layers.Embedding(shape[0], math.prod(shape[1:]), dtype=dtype)(x)
            for shape in MODELS[name].shapes
        ]
        model = keras.Model(x, keras.layers.Flatten()(keras.layers.Concatenate()(tables)))
        images = np.zeros((2, 1), np.int32), images[1]
    # Plain SGD has no state, so the peers have no more to save than ckptstore has.
    model.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy")
    return model, images


def average(output: str, architecture: str, *others: str) -> None:
    model = keras.saving.load_model(architecture, compile=False)
    totals = [weights.astype(np.float64) for weights in model.get_weights()]
    for path in others:
        model.load_weights(path)
        for total, weights in zip(totals, model.get_weights(), strict=True):
            total += weights.astype(np.float64)
    model.set_weights([total / (1 + len(others)) for total in totals])
    model.save(output)


if __name__ == "__main__":
    average(*sys.argv[1:])
