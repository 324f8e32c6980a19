"""Pooling the rows of several logging policies.

Let logger k write the share s_k of the rows. For any h_k(x, a) that sum to 1 over the loggers, multiplying a row's own
weight by h_k / s_k leaves the estimate unbiased (Veach and Guibas 1995). The efficient choice is
h_k = s_k·π_k / Σ s_j·π_j, which divides by the loggers' mixture (Kallus, Saito and Uehara 2021). That h_k is also the
probability that logger k wrote a row, so a classifier estimates it where each row has its own logger's propensity only.
"""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor

from opecast.data.bandit.log import MIN_ROWS, BanditLog
from opecast.data.recommender.loggers import MAX_LOGGERS
from opecast.data.tables.header import normalize_name, quote_value
from opecast.estimation.bandit.checks.dependence import (
    compute_dependence_p_value,
    encode_actions,
    encode_column,
)
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.recommender.embeddings import encode_features

_LOGGER_NAME = re.compile(r"logger|logging|behaviou?r_?policy|^policy(_?(id|name|version))?$")
MAX_TREE_ROWS, MAX_TREE_INPUTS = 50_000, 64
# A smaller difference between the loggers' mean residuals, in standard deviations, can be the reward model's error.
MIN_RESIDUAL_SHIFT = 0.03


def find_loggers(log: BanditLog) -> pd.Series | None:
    """Return each row's logger: the column that the user named, or an unused one that its name and effect suggest."""
    if log.loggers is not None or log.propensities is None or log.labels is None:
        return None if log.loggers is None or log.loggers.nunique() < 2 else log.loggers
    for column, cells in log.auxiliary.items():
        if (
            _LOGGER_NAME.search(normalize_name(column))
            and cells.notna().all()
            and 1 < cells.nunique() <= MAX_LOGGERS
        ):
            loggers, choices = (
                cells.astype("category"),
                np.vstack([encode_actions(log), encode_column(log.propensities)]),
            )
            if compute_dependence_p_value(encode_column(loggers), choices, None) < SIGNIFICANCE:
                return loggers
    return None


def find_pooling_fault(log: BanditLog, loggers: pd.Series, residuals: np.ndarray) -> str | None:
    """Say why one logger's rows cannot stand for another's, if the log shows that."""
    groups = encode_column(loggers)
    for column, cells in log.features.items():
        p_value = compute_dependence_p_value(encode_column(cells), groups, log.cluster_codes)
        if p_value < SIGNIFICANCE / (2 * log.features.shape[1]):
            return f"saw different values of {quote_value(column)}"
    centred = (residuals - residuals.mean())[None]
    shift = np.max(np.abs(groups @ centred[0]) / np.square(groups).sum(1))
    p_value = compute_dependence_p_value(centred, groups, log.cluster_codes)
    if p_value < SIGNIFICANCE / 2 and shift > MIN_RESIDUAL_SHIFT * residuals.std():
        return "got different rewards for the same contexts and actions"
    return None


def compute_pooling_factors(log: BanditLog, loggers: pd.Series) -> np.ndarray:
    """Return each row's h_k / s_k: exactly if the log has every logger's propensity, and else from a classifier."""
    codes = loggers.cat.codes.to_numpy(np.int64)
    shares = np.bincount(codes, log.sample_weights)
    shares = shares / shares.sum()
    if log.logger_propensities is not None:
        return np.asarray(log.propensities) / (log.logger_propensities @ shares)
    # A target's probability of the action is a function of the context and the action, and often close to a logger's.
    columns = [log.actions, *(np.asarray(target.at_logged) for target in log.targets.values())]
    tables = [encode_features(log.features)]
    tables += [] if log.action_features is None else [encode_features(log.action_features)[log.actions]]
    inputs = np.column_stack([*columns, *(table[:, :MAX_TREE_INPUTS] for table in tables)])
    order, factors = np.random.default_rng(0).permutation(len(log)), np.ones(len(log))
    if np.bincount(codes)[codes].min() < MIN_ROWS:
        return factors
    for rows in np.array_split(order, 3):
        others = order[~np.isin(order, rows)][:MAX_TREE_ROWS]
        trees = HistGradientBoostingClassifier(
            learning_rate=0.2,
            max_leaf_nodes=16,
            l2_regularization=1.0,
            categorical_features=[0] if len(log.labels or ()) < 256 else None,
            early_stopping=np.bincount(codes[others])[codes[others]].min() > 1
            and len(others) > 10 * len(shares),
            n_iter_no_change=5,
            random_state=0,
        ).fit(inputs[others], codes[others])
        is_own = trees.classes_ == codes[rows, None]
        factors[rows] = (trees.predict_proba(inputs[rows]) * is_own).sum(1) / shares[codes[rows]].clip(1e-300)
    return factors


def select_pooled_weights(evidence: Evidence, loggers: pd.Series, factors: np.ndarray) -> Tensor:
    """Return the pooled weights with the least variance, among those that cover as much of the target as any do."""
    candidates = [evidence.weights * each for each in _list_factors(evidence, loggers, factors)]
    scores = [evidence.build_scores(weights.clamp_max(len(weights) / 20)) for weights in candidates]
    covered = min(
        max(each.mean - each.standard_error for each in scores), 1 - evidence.average(evidence.unlogged)
    )
    complete = [
        weights
        for weights, each in zip(candidates, scores, strict=True)
        if each.mean + 2 * each.standard_error >= covered
    ]
    return min(
        complete, key=lambda weights: float(weights.square() @ evidence.noise / weights.sum().square())
    )


def _list_factors(evidence: Evidence, loggers: pd.Series, factors: np.ndarray) -> Iterator[Tensor]:
    """Yield `factors`, and those of a constant h_k in proportion to each logger's precision (Agarwal et al. 2017)."""
    yield torch.from_numpy(factors)
    codes = torch.from_numpy(loggers.cat.codes.to_numpy(np.int64, copy=True))
    counts = torch.bincount(codes).clamp_min(1)
    means, squares = (torch.bincount(codes, evidence.weights**power) / counts for power in (1, 2))
    # A logger that never takes some of the target's actions cannot estimate its value alone.
    errors = ((squares - means**2).clamp_min(0) / counts).sqrt()
    is_complete = (means + 2 * errors >= 1 - evidence.average(evidence.unlogged) - 1e-9) & (means > 0)
    if is_complete.any():
        precisions = torch.where(is_complete, means**2 / squares, 0)[codes]
        yield precisions / evidence.average(precisions)
