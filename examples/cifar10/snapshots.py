"""A snapshot ensemble: five cosine cycles of six epochs, at the budget of one ordinary run.

ckpt record -- python snapshots.py
ckpt compare --data cifar.py:validation --test cifar.py:test
"""

import argparse

import cifar
import keras

from ckptstore.keras import CosineRestarts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--cycles", type=int, default=5)
parser.add_argument("--cycle-epochs", type=int, default=6)
args = parser.parse_args()

keras.utils.set_random_seed(args.seed)
cifar.network().fit(
    cifar.Augmented(*cifar.training()),
    validation_data=cifar.validation(),
    epochs=args.cycles * args.cycle_epochs,
    callbacks=[CosineRestarts(2e-3, cycles=args.cycles)],
    verbose=2,
)
