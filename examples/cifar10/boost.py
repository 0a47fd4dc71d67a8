"""Snapshot boosting: three rounds of at most ten epochs, at the budget of one ordinary run.

python boost.py
ckpt compare --data cifar.py:validation --test cifar.py:test
"""

import argparse

import cifar
import keras
import numpy as np

from ckptstore.keras import snapshot_boost

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--budget", type=int, default=30, help="epochs in all")
parser.add_argument("--learning-rate", type=float, default=1e-2, help="after the first round")
args = parser.parse_args()

keras.utils.set_random_seed(args.seed)
vote = snapshot_boost(
    cifar.network,
    *cifar.training(),
    validation_data=cifar.validation(),
    run="boost",
    rounds=args.rounds,
    epochs=args.budget // args.rounds,
    batch_size=cifar.BATCH,
    batches=cifar.Augmented,
    learning_rate=args.learning_rate,
    seed=args.seed,
    verbose=2,
)
x, y = cifar.test()
print(f"test accuracy of the stacked vote: {np.mean(vote.predict(x).argmax(axis=1) == y):.4f}")
