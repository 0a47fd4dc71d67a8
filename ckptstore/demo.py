"""`ckpt demo`: record a small network on scikit-learn's digits, and see what smoothing does."""

from dataclasses import dataclass
from typing import Any

from ckptstore.checkpoint import Checkpoint
from ckptstore.errors import require
from ckptstore.notices import progress
from ckptstore.recipes.weights import Average
from ckptstore.store import Store

RUN = "digits"
EPOCHS = 30
K = 5


@dataclass(frozen=True)
class Score:
    """One model on the test images, which nothing was trained on or chosen by."""

    strategy: str
    epochs: list[int | None]
    log_loss: float
    accuracy: float


@dataclass(frozen=True)
class Demo:
    test_images: int
    before: Score
    after: Score


def run_demo(store: Store, seed: int = 0) -> Demo:
    """Train once, then score the best checkpoint and the average of the best few."""
    store.check_writable()
    keras = require("keras", "tensorflow")
    from sklearn.datasets import load_digits
    from sklearn.metrics import accuracy_score, log_loss
    from sklearn.model_selection import train_test_split

    from ckptstore.keras import Recorder

    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    x, x_test, y, y_test = train_test_split(x, y, test_size=500, stratify=y, random_state=seed)
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    # A rate that is high and never lowered leaves noise in the weights, which averaging removes.
    model.compile(
        keras.optimizers.Adam(0.02),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
        steps_per_execution=32,
    )
    with progress("training", EPOCHS) as advance:
        bar = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: advance(1))
        recorder = Recorder(store, RUN, save_validation=True)
        model.fit(x, y, validation_split=0.25, epochs=EPOCHS, callbacks=[recorder, bar], verbose=0)

    def score(strategy: str, **options: Any) -> Score:
        recipe = store.ensemble(strategy, RUN, **options)
        assert isinstance(recipe, Average)
        recipe.load_into(model)
        probabilities = model.predict_on_batch(x_test)
        return Score(
            strategy,
            [member.epoch for member in recipe.members if isinstance(member, Checkpoint)],
            float(log_loss(y_test, probabilities)),
            float(accuracy_score(y_test, probabilities.argmax(axis=1))),
        )

    return Demo(len(y_test), score("best"), score("cs", k=K))
