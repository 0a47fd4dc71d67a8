"""Keeping a run's validation data if the user asked, without disturbing the training."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from ckptstore import data
from ckptstore.notices import notice
from ckptstore.recording import Recording


def save_validation(recording: Recording, source: Callable[[], Any]) -> data.Data | None:
    """Give the recording what `source` returns, or say why that cannot be done."""
    try:
        with keeping_random_state():
            opened = data.open_data(source())
        recording.validation = opened.tensors()
    except Exception as error:  # the user's data set may raise anything, and training goes on
        cause = str(error).rstrip(".")
        notice(f"the validation data was not saved: {cause}. Give it to compare with --data.")
        return None
    return opened


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """So that the training goes as it would have, whatever a data set draws."""
    python, numpy, torch = random.getstate(), np.random.get_state(), sys.modules.get("torch")
    try:
        with torch.random.fork_rng(devices=[]) if torch else nullcontext():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
