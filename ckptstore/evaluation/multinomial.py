"""Multinomial logistic regression with scikit-learn's objective, for strongly correlated features.

Log-probabilities of checkpoints are such features. Whitened, they are fitted much sooner, but the
penalty then differs by direction, which scikit-learn's solvers cannot express.
"""

import numpy as np
from scipy.optimize import minimize

_CURVATURE = 0.2  # of the log-loss in a logit, times the classes. Only the speed depends on it
_LEAST_LOGIT = -40  # below this, gradients become subnormal and slow


def fit(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel and bias for centred features, of which the first `classes` are fair logits."""
    weights, samples = weights.astype(x.dtype), np.arange(len(x))
    spreads, axes = np.linalg.eigh(((x.T * weights) @ x).astype(np.float64))
    scales = (np.r_[np.maximum(spreads, 0), weights.sum()] * _CURVATURE / classes + 1) ** -0.5
    whitening = axes * scales[:-1]
    features = np.vstack([whitening.T.astype(x.dtype) @ x.T, np.full(len(x), scales[-1], x.dtype)])
    penalties = np.r_[scales[:-1] ** 2, 0]  # the last feature is the bias's

    def loss_and_slope(flat: np.ndarray) -> tuple[float, np.ndarray]:
        kernel = flat.reshape(classes, -1)
        logits = kernel.astype(x.dtype) @ features
        logits -= logits.max(0)
        true = logits[y, samples]
        errors = np.exp(np.maximum(logits, _LEAST_LOGIT, out=logits), out=logits)
        totals = errors.sum(0)
        loss = (weights * (np.log(totals) - true)).sum(dtype=np.float64)
        errors *= weights / totals
        errors[y, samples] -= weights
        pull = penalties * kernel
        return loss + np.vdot(pull, kernel) / 2, (errors @ features.T + pull).ravel()

    start = np.pad(axes[:classes] / scales[:-1], [(0, 0), (0, 1)])
    options = {"ftol": 1e-7, "gtol": 0, "maxiter": 1000}
    found = minimize(loss_and_slope, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    kernel = found.x.reshape(classes, -1)
    return whitening @ kernel[:, :-1].T, kernel[:, -1] * scales[-1]
