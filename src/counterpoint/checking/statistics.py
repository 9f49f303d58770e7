"""The statistics that checking needs: two regressions, and the area under a ROC curve."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def auroc(scores: Sequence[float] | Tensor, labels: Sequence[bool] | Tensor) -> float:
    """The chance that a true label has a higher score than a false one. With one kind only, it is 0.5."""
    values, is_true = torch.as_tensor(scores, dtype=torch.float64), torch.as_tensor(labels, dtype=torch.bool)
    if is_true.all() or not is_true.any():
        return 0.5
    false_scores = values[~is_true].sort().values
    below = torch.searchsorted(false_scores, values[is_true])
    below_or_equal = torch.searchsorted(false_scores, values[is_true], right=True)
    return float((below + below_or_equal).double().mean() / (2 * len(false_scores)))


def ridge_regression(features: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, float]:
    """Return the weights and the bias of least squares, for `features` [rows, columns] and `targets` [rows].

    The features are standardised, and the `penalty` grows with their number, so it suits any model.
    """
    mean, spread = features.mean(0), features.std(0, correction=0).clamp_min(1e-6)
    standardised, centred = (features - mean) / spread, targets - targets.mean()
    rows, columns = features.shape
    ridge = penalty * columns * torch.eye(min(rows, columns))
    # The two forms give the same weights. Each solves a system as large as the smaller side.
    if rows < columns:
        weights = standardised.T @ torch.linalg.solve(standardised @ standardised.T + ridge, centred)
    else:
        weights = torch.linalg.solve(standardised.T @ standardised + ridge, standardised.T @ centred)
    slopes = weights / spread
    return slopes, float(targets.mean() - slopes @ mean)


def logistic_regression(features: Tensor, labels: Tensor, penalty: float) -> tuple[Tensor, float]:
    """Return the weights and the bias that best predict `labels` [rows] from `features` [rows, columns].

    `penalty` is that of ridge regression, on standardised features and against the summed loss.
    """
    mean, spread = features.mean(0), features.std(0, correction=0).clamp_min(1e-6)
    standardised = (features - mean) / spread
    weights = torch.zeros(features.shape[1] + 1, dtype=features.dtype)
    optimiser = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")
    targets = labels.to(features.dtype)

    def loss() -> Tensor:
        log_odds = standardised @ weights[1:] + weights[0]
        errors = log_odds.sigmoid() - targets
        gradient = torch.cat([errors.sum()[None], errors @ standardised + penalty * weights[1:]])
        weights.grad = gradient / len(targets)
        fit = functional.binary_cross_entropy_with_logits(log_odds, targets, reduction="sum")
        return (fit + penalty / 2 * weights[1:].square().sum()) / len(targets)

    optimiser.step(loss)
    slopes = weights[1:] / spread
    return slopes, float(weights[0] - slopes @ mean)
