"""A strategy in a distribution of its own."""

import numpy as np

from ckptstore import History, Merge, NotApplicableError


def trimmed(history: History, *, k: int = 7, trim: int = 1) -> Merge:
    """Average the k best checkpoints, leaving out each weight's extreme values."""
    members = history.best(k)
    if not 0 <= 2 * trim < len(members):
        raise NotApplicableError(f"cannot trim {trim} from each end of {len(members)} checkpoints.")

    def mean_of_middle(block: np.ndarray) -> np.ndarray:
        return np.sort(block, axis=0)[trim : len(block) - trim].mean(axis=0)

    return Merge(members, mean_of_middle)
