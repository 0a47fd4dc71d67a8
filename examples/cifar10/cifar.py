"""The data and the network that the CIFAR-10 examples share.

CIFAR-10 is by Krizhevsky, Nair and Hinton. It comes through Keras, or from the `.npz` that
the CIFAR10 environment variable names (uint8 x_train, y_train, x_test and y_test).
"""

import math
import os

import keras
import numpy as np
from keras import layers

BATCH = 128
HELD_OUT = 5000
SHIFT = 3


def _load():
    if path := os.environ.get("CIFAR10"):
        data = np.load(path)
        return (data["x_train"], data["y_train"]), (data["x_test"], data["y_test"])
    return keras.datasets.cifar10.load_data()


def training():
    (x, y), _ = _load()
    return x[:-HELD_OUT], y[:-HELD_OUT].ravel()


def validation():
    (x, y), _ = _load()
    return x[-HELD_OUT:], y[-HELD_OUT:].ravel()


def test():
    _, (x, y) = _load()
    return x, y.ravel()


class Augmented(keras.utils.PyDataset):
    """Shuffled batches, each image shifted and perhaps mirrored."""

    def __init__(self, x, y):
        super().__init__()
        self.x = np.pad(x, [(0, 0), (SHIFT, SHIFT), (SHIFT, SHIFT), (0, 0)], mode="edge")
        self.y = y
        self.on_epoch_end()

    def __len__(self):
        return math.ceil(len(self.y) / BATCH)

    def __getitem__(self, index):
        rows = self.order[index * BATCH : (index + 1) * BATCH]
        corners = np.random.randint(0, 2 * SHIFT + 1, (len(rows), 2))
        x = np.stack(
            [self.x[i, r : r + 32, c : c + 32] for i, (r, c) in zip(rows, corners, strict=True)]
        )
        mirrored = np.random.rand(len(rows)) < 0.5
        x[mirrored] = x[mirrored, :, ::-1]
        return x, self.y[rows]

    def on_epoch_end(self):
        self.order = np.random.permutation(len(self.y))


def network(learning_rate=1e-3):
    model = keras.Sequential([keras.Input((32, 32, 3)), layers.Rescaling(1 / 255)])
    for filters in (64, 128, 256):
        model.add(layers.Conv2D(filters, 3, padding="same", activation="relu"))
        model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    model.add(layers.Dropout(0.4))
    model.add(layers.Dense(512, activation="relu"))
    model.add(layers.Dense(10, activation="softmax"))
    model.compile(
        keras.optimizers.Adam(learning_rate),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model
