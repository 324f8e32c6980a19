"""Missing rewards: the weights by which the observed rows stand for them, and the check of those weights."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from opecast.data.bandit.folds import split_clusters, split_rows
from opecast.data.bandit.log import BanditLog
from opecast.data.bandit.log_parts import take_rows
from opecast.data.tables.header import quote_value
from opecast.estimation.bandit.basis import expand_column, group_actions, select_columns
from opecast.estimation.bandit.checks.dependence import (
    compute_dependence_p_value,
    encode_actions,
    encode_column,
    encode_rewards,
)
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding
from opecast.estimation.bandit.checks.time import MAX_PERIODS, split_periods
from opecast.estimation.observation import fit_observation_probabilities
from opecast.estimation.results import Verdict, format_percent

MAX_MISSING_SHARE = 0.5
MIN_STATIONARY_P_VALUE = 0.02
# The customary limit on a standardised mean difference (Austin 2009).
MAX_IMBALANCE = 0.1


def compute_observation_weights(log: BanditLog) -> np.ndarray:
    """Return 1 / P(observed | context, action) where the reward is observed, and 0 elsewhere.

    Multiplying the importance weights by these keeps the estimate doubly robust (Robins, Rotnitzky and Zhao 1994).
    Where no reward is ever observed they average below 1, so the interval allows any reward there.
    """
    if log.observed is None:
        return np.ones(len(log))
    if log.observation_probabilities is not None:
        return log.observed / log.observation_probabilities
    terms = [
        expand_column(log.features[column])
        for column in select_columns(_select_predictors(log), log.observed)
    ]
    folds = split_rows(len(log), 0) if log.cluster_codes is None else split_clusters(log.cluster_codes, 0)
    inputs = np.hstack([np.empty((len(log), 0), np.float32), *terms])
    return log.observed / fit_observation_probabilities(
        inputs, group_actions(log), log.observed, folds, log.sample_weights
    )


def _select_predictors(log: BanditLog) -> pd.DataFrame:
    """Return the context, without the time if the known rewards do not change with it.

    The latest rewards are often all pending. No earlier row could stand for those, if it had to match their time.
    """
    if log.time not in log.features:
        return log.features
    known = take_rows(log, np.flatnonzero(np.asarray(log.observed)), log.name)
    times = known.features[log.time]
    contrasts = np.vstack(
        [
            expand_column(times).T,
            encode_column(pd.Series(split_periods(times.to_numpy(), MAX_PERIODS), dtype="category")),
        ]
    )
    is_stationary = (
        compute_dependence_p_value(contrasts, encode_rewards(known), None) > MIN_STATIONARY_P_VALUE
    )
    return log.features.drop(columns=log.time) if is_stationary else log.features


def describe_missing_rewards(log: BanditLog) -> list[str]:
    if log.observed is None:
        return []
    count = int(np.sum(~log.observed))
    return [
        f"The reward is missing in {count:,} of the rows ({format_percent(count / len(log))}). Similar rows with a "
        "known reward were reweighted to stand for them."
    ]


def check_missing_rewards(log: BanditLog, weights: np.ndarray) -> Iterator[Finding]:
    """Test what the missingness depends on, and whether the observation `weights` restore the context's means."""
    if log.observed is None:
        return
    opening, observed = describe_missing_rewards(log)[0], encode_column(log.observed)
    threshold = SIGNIFICANCE / (log.features.shape[1] + 1)
    population = np.ones(len(log)) if log.sample_weights is None else log.sample_weights
    reweighted = population * np.minimum(weights, len(log) ** 0.5)
    shift = reweighted / reweighted.sum() - population / population.sum()
    p_values, imbalances = {}, {}
    for column, cells in _select_predictors(log).items():
        contrasts = encode_column(cells)
        contrasts /= contrasts.std(1, keepdims=True)
        p_values[column] = compute_dependence_p_value(contrasts, observed, log.cluster_codes)
        imbalances[column] = np.max(np.abs(contrasts @ shift) - 3 * np.linalg.norm(shift), initial=0)
    if np.mean(~log.observed) > MAX_MISSING_SHARE:
        verdict, cause = Verdict.UNCERTAIN, "That is most of them. If a blank means a reward of 0, write 0."
    elif max(imbalances.values(), default=0) > MAX_IMBALANCE:
        worst = max(imbalances, key=imbalances.__getitem__)
        verdict, cause = (
            Verdict.UNCERTAIN,
            f"Even so, the two kinds of row still differ in {quote_value(worst)}.",
        )
        cause += " If the latest rewards are pending, assess only the earlier rows." * (worst == log.time)
    elif compute_dependence_p_value(encode_actions(log), observed, log.cluster_codes) < threshold:
        verdict = Verdict.UNCERTAIN
        cause = "It is missing more often after some actions, which suggests that it could depend on the reward too."
    elif min(p_values.values(), default=1) < threshold:
        strongest = quote_value(min(p_values, key=p_values.__getitem__))
        verdict, cause = (
            Verdict.RELIABLE,
            f"How often it is missing depends on {strongest}, which that corrects for.",
        )
    else:
        yield Finding(Verdict.RELIABLE, opening)
        return
    yield Finding(verdict, f"{opening} {cause}", "missing_rewards")
