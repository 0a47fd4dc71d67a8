"""An ordinary Keras script, which knows nothing of ckptstore."""

import argparse

import cifar
import keras

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--epochs", type=int, default=60)
args = parser.parse_args()

keras.utils.set_random_seed(args.seed)
cifar.network().fit(
    cifar.Augmented(*cifar.training()),
    validation_data=cifar.validation(),
    epochs=args.epochs,
    callbacks=[keras.callbacks.EarlyStopping(patience=5)],
    verbose=2,
)
