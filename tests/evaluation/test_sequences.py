"""Models that predict tokens are scored as their own frameworks score them."""

import numpy as np
import pytest

from ckptstore import Holdout
from ckptstore.runtime import Runtime

pytestmark = pytest.mark.filterwarnings("ignore")
RANDOM = np.random.default_rng(0)
X = RANDOM.integers(1, 5, (24, 8)) * (np.arange(8) < RANDOM.integers(1, 8, (24, 1)))


def loss(store, data, **options):
    history = store.history()
    holdout = Holdout(history, data, Runtime(**options))
    return holdout.scores(history[0])["log_loss"]


def tagger(kind):
    keras = pytest.importorskip("keras")
    layers = keras.layers
    stack = [
        layers.Embedding(5, 4, mask_zero=kind != "unmasked", embeddings_initializer="he_normal"),
        layers.GlobalAveragePooling1D() if kind == "pooled" else layers.Dense(4),
        layers.Dense(5, "softmax", bias_initializer="he_normal"),
    ]

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = stack

        def call(self, x):
            for layer in self.stack:
                x = layer(x)
            return x

    if kind == "subclassed":
        return Subclassed()
    model = keras.Sequential([keras.Input((8,), dtype="int32"), *stack])
    return keras.Model(model.inputs[0], model.outputs[0]) if kind == "functional" else model


@pytest.mark.parametrize("kind", ["sequential", "functional", "subclassed", "unmasked", "pooled"])
def test_what_keras_masks_is_not_scored(store, kind):
    y = X[:, 0] if kind == "pooled" else X
    (model := tagger(kind)).compile("sgd", "sparse_categorical_crossentropy")
    expected = model.evaluate(X, y, batch_size=len(X), verbose=0)
    if kind != "pooled":  # some layers drop the mask, which would leave nothing to test
        assert (getattr(model(X), "_keras_mask", None) is None) == (kind == "unmasked")
    with store.record() as run:
        run.add(model)
    options = {"model": lambda: tagger(kind)} if kind == "subclassed" else {}
    batches = [(X[rows], y[rows]) for rows in np.split(RANDOM.permutation(len(X)), 3)]
    for data in ((X, y), (X, y), batches):  # the second comes from the cache
        assert loss(store, data, **options) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["Bart", "T5"])
def test_an_encoder_decoder_sees_the_labels_before_each_one(store, family):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    sizes = {"vocab_size": 5, "d_model": 16, "decoder_start_token_id": 0}
    if family == "Bart":
        sizes |= {"encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
    else:
        sizes |= {"num_layers": 1, "d_ff": 8}
    config = getattr(transformers, f"{family}Config")(**sizes)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    with store.record() as run:
        run.add(model)
    for labels in (X[::-1].copy(), np.where(X, X, -100)[:, :5].copy()):
        data = {"input_ids": torch.tensor(X), "labels": torch.tensor(labels)}
        assert loss(store, data) == pytest.approx(model(**data).loss.item(), rel=1e-4)


@pytest.mark.parametrize("family", ["Bart", "Llama"])
def test_a_language_model_is_scored_on_the_labels_that_its_own_loss_takes(store, family):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    sizes = {"d_model": 16, "decoder_layers": 1, "init_std": 0.5}
    if family == "Llama":
        sizes = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    config = getattr(transformers, f"{family}Config")(vocab_size=5, **sizes)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    with store.record() as run:
        run.add(model)
    data = {"input_ids": torch.tensor(X), "labels": torch.tensor(X[::-1].copy())}
    assert loss(store, data) == pytest.approx(model(**data).loss.item(), rel=1e-4)
