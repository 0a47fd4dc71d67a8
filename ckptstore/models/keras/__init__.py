"""The adapter for Keras 3 models, on the TensorFlow, JAX and torch backends."""

from ckptstore.models.keras.capturing import capture
from ckptstore.models.keras.loading import load_into
from ckptstore.models.keras.running import runner

__all__ = ["capture", "load_into", "runner"]
