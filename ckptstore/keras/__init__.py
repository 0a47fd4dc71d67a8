"""Recording Keras training, and training for snapshot ensembles."""

from ckptstore.errors import require

require("keras", "tensorflow")

from ckptstore.keras.boosting import snapshot_boost  # noqa: E402
from ckptstore.keras.hook import install  # noqa: E402
from ckptstore.keras.recorder import Recorder  # noqa: E402
from ckptstore.keras.restarts import CosineRestarts  # noqa: E402

__all__ = ["CosineRestarts", "Recorder", "install", "snapshot_boost"]
