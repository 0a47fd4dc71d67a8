"""Metric values as they are stored, and the direction in which each one improves."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

Mode = Literal["min", "max"]

DEFAULT_METRICS = ("val_loss", "valid_loss", "eval_loss")
_LARGEST_KEPT = 1000

_WORDS: dict[Mode, set[str]] = {
    "min": {"loss", "logloss", "error", "err", "crossentropy", "nll", "perplexity", "ppl", "hinge"}
    | {"mse", "mae", "rmse", "mape", "msle", "wer", "cer", "fid", "divergence", "brier"},
    "max": {"acc", "accuracy", "auc", "auroc", "auprc", "f1", "fbeta", "precision", "recall", "r2"}
    | {"iou", "miou", "dice", "bleu", "rouge", "rouge1", "rouge2", "rougel", "psnr", "ssim", "mcc"},
}


def direction_by_name(metric: str) -> Mode | None:
    """Whether lower or higher is better, if the name's words leave no doubt."""
    words = set(re.split(r"[^a-z0-9]+", metric.lower()))
    if words & {"neg", "negative", "minus"}:
        return None
    if "loss" in words:  # dice_loss is a loss
        return "min"
    modes = [mode for mode, known in _WORDS.items() if words & known]
    return modes[0] if len(modes) == 1 else None


def plain_metrics(metrics: Mapping[Any, Any]) -> dict[str, Any]:
    """Floats for scalars, lists for small arrays and text for the rest. It never raises."""
    plain: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            plain |= plain_metrics({f"{name}_{inner}": v for inner, v in value.items()})
        elif value is not None:
            plain[str(name)] = _plain(value)
    return plain


def _plain(value: Any) -> Any:
    try:
        if hasattr(value, "detach"):  # torch, perhaps on a device or needing gradients
            value = value.detach().cpu().double()
        array = np.asarray(value, dtype=np.float64)
    except Exception:  # whatever a training loop logs, it must not end the training
        return str(value)[:200]
    if array.size == 1:
        return array.item()
    return array.tolist() if array.size <= _LARGEST_KEPT else f"array of shape {array.shape}"
