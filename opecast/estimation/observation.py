"""The probability that an outcome is observed: for missing rewards, and for survival times that are censored."""

import numpy as np
from scipy.special import xlogy

from opecast.data.bandit.folds import FOLD_COUNT, FoldSplit, split_clusters

MAX_TRAINING_ROWS = 50_000
# With fewer rows than this of either outcome, only the rate in each group is fitted.
MIN_EVENT_COUNT = 20
MAX_INTERACTIONS = 100
MIN_PROBABILITY = 1e-3
PERIOD_COUNT = 8


def fit_observation_probabilities(
    inputs: np.ndarray,
    groups: np.ndarray,
    observed: np.ndarray,
    folds: FoldSplit,
    sample_weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the cross-fitted P(observed | inputs, group), for standardised (rows, columns) `inputs`.

    It blends each group's rate, a logistic regression and boosted trees, in the shares with the best held-out
    likelihood. `groups` are small integers, such as actions.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

    weights = np.ones(len(observed)) if sample_weights is None else sample_weights
    design = np.hstack([3 * np.eye(groups.max() + 1, dtype=np.float32)[groups], inputs])
    linear_design = design
    if (groups.max() + 1) * inputs.shape[1] <= MAX_INTERACTIONS:
        # Shorter columns are penalised more, so the groups share an effect unless the data says otherwise.
        linear_design = np.hstack(
            [design, *(0.5 * inputs * (groups == group)[:, None] for group in np.unique(groups))]
        )
    linear = LogisticRegression(C=0.1, tol=1e-3, max_iter=1000)
    trees = HistGradientBoostingClassifier(
        learning_rate=0.2,
        max_leaf_nodes=8,
        min_samples_leaf=50,
        max_bins=63,
        l2_regularization=5.0,
        early_stopping=True,
        n_iter_no_change=3,
        random_state=0,
    )
    predictions = np.empty((3, len(observed)))
    for rows in map(folds.get_rows, range(FOLD_COUNT)):
        others = np.delete(np.arange(len(observed)), rows)
        others = np.random.default_rng(0).permutation(others)[:MAX_TRAINING_ROWS]
        hits, totals = (
            np.bincount(groups[others], each[others], groups.max() + 1)
            for each in (weights * observed, weights)
        )
        predictions[:, rows] = ((hits + observed.mean()) / (totals + 1))[groups[rows]]
        if inputs.shape[1] and np.bincount(observed[others], minlength=2).min() >= MIN_EVENT_COUNT:
            for index, (model, matrix) in enumerate([(linear, linear_design), (trees, design)], 1):
                model.fit(matrix[others], observed[others], sample_weight=weights[others])
                predictions[index, rows] = model.predict_proba(matrix[rows])[:, 1]
    predictions = predictions.clip(MIN_PROBABILITY, 1 - 1e-9)
    likelihoods, shares = np.where(observed, predictions, 1 - predictions), np.full(3, 1 / 3)
    for _ in range(100):
        # Expectation-maximisation of a mixture's shares.
        shares *= (likelihoods / (shares @ likelihoods)) @ weights / weights.sum()
    return shares @ predictions


def fit_follow_up_probabilities(inputs: np.ndarray, years: np.ndarray, censored: np.ndarray) -> np.ndarray:
    """Return G(years | inputs), the probability of still being followed at each patient's own time.

    Weighting the uncensored patients by 1 / G removes the bias of censoring (Robins and Rotnitzky 1992). G is the
    product over periods of the probability of remaining observed, which is fitted on a row for each patient and
    period. A patient who dies within a period is exposed to a part of its risk.
    """
    if not censored.any():
        return np.ones(len(years))
    ends = np.unique([*np.quantile(years[censored], np.arange(1, PERIOD_COUNT) / PERIOD_COUNT), years.max()])
    starts, last_periods = np.append(0, ends[:-1]), np.searchsorted(ends, years)
    patients, periods = np.nonzero(np.arange(len(ends)) <= last_periods[:, None])
    remains = ~(censored[patients] & (periods == last_periods[patients]))
    exposure = ((years[patients] - starts[periods]) / np.maximum(ends - starts, 1e-9)[periods]).clip(0, 1)
    probabilities = fit_observation_probabilities(
        inputs[patients], periods, remains, split_clusters(patients, 0), np.where(remains, exposure, 1.0)
    )
    return np.exp(np.bincount(patients, xlogy(exposure, probabilities)))
