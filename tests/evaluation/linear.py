"""A linear classifier in NumPy: a framework to count calls on, and the tests' reference."""

import numpy as np
from scipy.special import softmax
from sklearn.metrics import log_loss

from ckptstore.blueprint import Blueprint
from ckptstore.models import Capture
from ckptstore.tensors import Arrays

TRUTH = np.random.default_rng(0).normal(size=(16, 4)) * 0.5
OUTPUT = {"name": "y", "loss": "sparse_categorical_crossentropy", "from_logits": True, "weight": 1}
BLUEPRINT = Blueprint(facts={"outputs": [OUTPUT]})


class Meter:
    def __init__(self):
        self.built, self.loaded, self.batches = 0, [], []

    def runner(self, blueprint, factory=None):
        self.built += 1
        return _Runner(self, blueprint)


class _Runner:
    def __init__(self, meter, blueprint):
        self.meter, self.blueprint = meter, blueprint

    def load(self, weights):
        self.w = weights["w"]
        self.meter.loaded.append(self.w.tobytes())

    def begin(self):
        return None

    def predict(self, batches):
        outputs = [{"y": x @ self.w} for x in batches]
        self.meter.batches += [len(output["y"]) for output in outputs]
        return outputs

    def masks(self, batches):
        return ()


def labelled(count, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 16)).astype(np.float32)
    return x, (x @ TRUTH + random.gumbel(size=(count, 4))).argmax(1)


def probabilities(w, x):
    return softmax(x.astype(float) @ w, axis=1)


def loss(p, y):
    return log_loss(y, p, labels=range(4))


def add(run, w, val, epoch, blueprint=BLUEPRINT, **metrics):
    p = probabilities(w, val[0])
    found = {"val_loss": loss(p, val[1]), "val_accuracy": np.mean(p.argmax(1) == val[1])}
    run.add(Capture(Arrays({"w": w}), blueprint), epoch=epoch, metrics=found | metrics)


def noisy(count, seed):
    noise = np.random.default_rng(seed).normal(size=(count, *TRUTH.shape))
    return dict(enumerate((TRUTH + 0.25 * noise).astype(np.float32), 1))


def record(store, name, val, epochs=8, seed=5, cycle=None, **attributes):
    """The truth plus fresh noise at each epoch, so that combining helps."""
    weights = noisy(epochs, seed)
    with store.record(name) as run:
        for attribute, value in attributes.items():
            setattr(run, attribute, value)
        for epoch, w in weights.items():
            if cycle and epoch > 1 and epoch % cycle == 1:
                run.new_cycle()
            add(run, w, val, epoch)
    return weights


def ranked(weights, val):
    return sorted(weights, key=lambda epoch: loss(probabilities(weights[epoch], val[0]), val[1]))


def mean(weights, epochs):
    return np.mean([weights[epoch] for epoch in epochs], 0, dtype=float).astype(np.float32)
