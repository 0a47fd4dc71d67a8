"""Small models, each with something that is easy to store wrongly."""

import keras
import numpy as np
from keras import layers

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(3, 2, (48, 4)).astype("float32")
Y = (X[:, 0] > 3).astype("int32") + (X[:, 1] > 3)
WORDS = np.array([" ".join(RANDOM.choice(list("abcdefg"), 3)) for _ in X], dtype=object)
LOSS = "sparse_categorical_crossentropy"


def compiled(model, optimizer=None, **options):
    # Eager steps skip tracing, which is most of the time that so small a model takes.
    options = {"loss": LOSS, "run_eagerly": True} | options
    model.compile(optimizer or keras.optimizers.SGD(0.05), **options)
    return model


def stack(*hidden, **options):
    head = layers.Dense(3, activation="softmax", dtype="float32")
    return compiled(keras.Sequential([keras.Input((4,)), *hidden, head]), **options)


def batch_norm():
    return stack(layers.Dense(5), layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3))


def normalization():
    layer = layers.Normalization()
    layer.adapt(X)
    return stack(layer)


def shared_and_nested():
    shared = layers.Dense(4, activation="tanh")
    inner = keras.Sequential([layers.Dense(4), layers.BatchNormalization()])
    x = keras.Input((4,))
    return compiled(keras.Model(x, layers.Dense(3, "softmax")(inner(shared(shared(x))))))


def lora():
    model = stack(layers.Dense(6, activation="tanh"))
    model.layers[0].enable_lora(2)
    return compiled(model, keras.optimizers.SGD(0.5))


def mixed_precision():
    return stack(layers.Dense(6, dtype="mixed_bfloat16"), layers.Dense(4, dtype="bfloat16"))


def ema():
    return stack(optimizer=keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.7))


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.blocks = [[layers.Dense(4), layers.Dense(4)], {"norm": layers.BatchNormalization()}]
        self.head = layers.Dense(3, activation="softmax")

    def call(self, x):
        return self.head(self.blocks[1]["norm"](self.blocks[0][1](self.blocks[0][0](x))))


def subclassed():
    return compiled(Subclassed())


def text(output_mode="int", corpus=WORDS):
    vectorize = layers.TextVectorization(max_tokens=9, output_mode=output_mode)
    vectorize.adapt(corpus)
    pool = [layers.Embedding(9, 4), layers.GlobalAveragePooling1D()] * (output_mode == "int")
    parts = [keras.Input((), dtype="string"), vectorize, *pool, layers.Dense(3, "softmax")]
    return compiled(keras.Sequential(parts))


def lookup():
    layer = layers.IntegerLookup(output_mode="one_hot")
    layer.adapt(Y * 7)
    parts = [keras.Input((), dtype="int64"), layer, layers.Dense(3, "softmax")]
    return compiled(keras.Sequential(parts))


def fit(model, *callbacks, x=X, **options):
    options = {"epochs": 2, "batch_size": 16, "validation_data": (x[32:], Y[32:])} | options
    return model.fit(x[:32], Y[:32], callbacks=list(callbacks), verbose=0, **options).history


def log_loss(probabilities, labels=Y[32:]):
    return -np.log(probabilities[np.arange(len(labels)), labels].astype("float64")).mean()
