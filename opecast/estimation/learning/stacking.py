"""The weights of the candidate effect models, from their cross-validated R-loss."""

import numpy as np
from scipy.special import softmax

WEIGHT_GRID = np.linspace(0, 1.2, 25)
# The prior standard deviation of the weights' total around 1.
TOTAL_STD = 0.3


def fit_stack_weights(
    rewards: np.ndarray, predictions: np.ndarray, fold_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mean of the weights for all the rows, and (folds, candidates) weights that ignore a fold.

    `predictions` are (rows, candidates), each from models that did not see the row's fold. Omitting fold k's rows is
    not enough to ignore it, because the other folds' models were fitted on them. For a symmetric linear smoother,
    those models' products with their rewards owe as much to fold k as fold k's own products amount to. So fold k's
    products are subtracted a second time.
    """
    fold_count, size = fold_ids.max() + 1, predictions.shape[1]
    # A few rows on which one candidate extrapolates wildly must not decide the weights.
    spread = predictions.var(1) / max(float(np.square(rewards[:, None] - predictions).mean(0).min()), 1e-12)
    rewards, predictions = rewards / np.sqrt(1 + spread), predictions / np.sqrt(1 + spread)[:, None]
    grid = np.stack(np.meshgrid(*[WEIGHT_GRID] * size), -1).reshape(-1, size)
    products = np.stack(
        [rewards[fold_ids == fold] @ predictions[fold_ids == fold] for fold in range(fold_count)]
    )
    gram, total = predictions.T @ predictions, products.sum(0)
    variance = max(float(np.square(rewards - predictions.mean(1)).mean()), 1e-12)
    squares, log_prior = (grid @ gram * grid).sum(1), -np.square((grid.sum(1) - 1) / TOTAL_STD) / 2

    def compute_weights(alignment: np.ndarray, share: float) -> np.ndarray:
        return softmax((grid @ alignment - share * squares / 2) / variance + log_prior) @ grid

    by_fold = [compute_weights(total - 2 * own, 1 - 2 / fold_count) for own in products]
    return compute_weights(total, 1.0), np.stack(by_fold)
