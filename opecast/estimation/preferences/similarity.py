"""The mixture of the preference sets that most resembles the target's pairs. It uses no labels."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from opecast.data.preferences.inputs import STYLE_SIZE, PairInputs

MAX_SAMPLE_PAIRS, GROUP_COUNT = 2000, 5
# The penalty on the squared weights, which shares the weight equally among sets that cannot be distinguished.
RIDGE_PENALTY = 0.05
# The weight of the equation that makes the weights sum to 1.
CONSTRAINT_WEIGHT = 100.0


def fit_mixture_weights(sets: Sequence[PairInputs], target: PairInputs) -> np.ndarray:
    """Return the convex weights w that minimise |mean(target) - Σ w·mean(set)|² + RIDGE_PENALTY·|w|².

    This is kernel mean matching (Gretton et al. 2009) on features that ignore the order of the responses. Each group
    of the target's prompts is compared with the sets' other prompts, so that sharing pairs does not count.
    """
    (features, groups), *samples = (_sample_features(pairs) for pairs in (target, *sets))
    means = np.array([values.mean(0) for values, _ in samples])
    variances = np.mean([values.var(0) for values, _ in samples], 0) + means.var(0)
    # The embedding's components share one scale, at which they count as much as the style features together.
    variances[2 * STYLE_SIZE :] = variances[2 * STYLE_SIZE :].sum() / (2 * STYLE_SIZE)
    scales = np.sqrt(np.where(variances > 0, variances, 1.0))
    equations = [np.sqrt(RIDGE_PENALTY) * np.eye(len(sets))]
    for group in np.unique(groups):
        centre = features[groups == group].mean(0)
        gaps = [values[(ids != group) | (ids == group).all()].mean(0) - centre for values, ids in samples]
        equations.append((np.sqrt(np.mean(groups == group)) * np.array(gaps) / scales).T)
    matrix = np.vstack([*equations, np.full(len(sets), CONSTRAINT_WEIGHT)])
    weights = nnls(matrix, np.r_[np.zeros(len(matrix) - 1), CONSTRAINT_WEIGHT])[0]
    return weights / weights.sum()


def _sample_features(pairs: PairInputs) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums and absolute differences of the responses' styles and embeddings, and each pair's group."""
    sample = pairs.take(np.random.default_rng(0).permutation(len(pairs))[:MAX_SAMPLE_PAIRS])
    blocks = sample.styles, sample.features[..., : -2 if pairs.model else None]
    parts = [part for block in blocks for part in (block.sum(1), np.abs(block[:, 0] - block[:, 1]))]
    return np.hstack(parts, dtype=float), sample.prompts % GROUP_COUNT
