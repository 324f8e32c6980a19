"""Columns whose groups of rows are not independent, such as the rows of one user, store or day."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from opecast.data.bandit.log import BanditLog
from opecast.data.tables.header import quote_value
from opecast.estimation.bandit.checks.dependence import (
    GroupEffect,
    compute_sum_variance,
    encode_actions,
    encode_rewards,
    estimate_group_effect,
    remove_projection,
)
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding
from opecast.estimation.results import Verdict

# A column with fewer groups is a covariate whose levels recur in new data, unless the action is assigned by group.
MIN_GROUPS, MIN_CONTEXT_GROUPS = 20, 65
# Clustering without need costs little width, so weaker evidence suffices to cluster than to report a failed check.
MAX_CLUSTERING_P_VALUE = 0.1
MIN_DESIGN_EFFECT = 1.1
# In a numeric identifier, at least this share of the variance between groups is also between adjacent values.
MIN_ROUGHNESS = 0.3
# Above this intraclass correlation of the action, it counts as assigned by group.
MIN_ASSIGNMENT_CORRELATION = 0.8
MAX_REGRESSORS = 30


class Clusters(NamedTuple):
    """`design_effect` is a lower confidence bound on the factor by which the groups raise the variance of a mean."""

    column: str
    ids: np.ndarray
    p_value: float = 0.0
    design_effect: float = 1.0


def find_clusters(log: BanditLog) -> tuple[Clusters | None, list[Finding]]:
    """Return the clusters that the user named, or else the column with the largest design effect, if any."""
    if log.cluster is not None:
        return None if log.cluster_codes is None else Clusters(log.cluster, log.cluster_codes), []
    candidates = list(_list_candidates(log))
    if not candidates:
        return None, []
    scores = _build_scores(log)
    tested = [_test_candidate(log, scores, *candidate) for candidate in candidates]
    found = [each._replace(p_value=each.p_value * len(tested)) for each in tested]
    found = [each for each in found if each.p_value < MAX_CLUSTERING_P_VALUE]
    if not found:
        return None, []
    best = max(found, key=lambda each: (each.p_value < SIGNIFICANCE, each.design_effect))
    if best.p_value >= SIGNIFICANCE:
        return best, []
    reason = (
        f"Rows with the same {quote_value(best.column)} are correlated, so the intervals treat its "
        f"{best.ids.max() + 1:,} groups as the independent units. --cluster overrides this."
    )
    findings = [Finding(Verdict.RELIABLE, reason, "clusters")]
    for other in found:
        if other.p_value < SIGNIFICANCE and other is not best and _adds_variance(scores, best.ids, other.ids):
            reason = f"Rows are also correlated within {quote_value(other.column)}, which the intervals omit."
            findings.append(Finding(Verdict.UNCERTAIN, reason, "clusters"))
    return best, findings


def estimate_assignment_effect(log: BanditLog, ids: np.ndarray) -> GroupEffect:
    """Test whether the groups `ids` differ in how often they take the commonest action."""
    actions = encode_actions(log)
    return estimate_group_effect(actions[0], ids) if len(actions) else GroupEffect(1.0, 0.0)


def _list_candidates(log: BanditLog) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Yield the name, group ids and orderedness of each column of repeated labels, whole numbers or days."""
    columns = {**dict(log.auxiliary.items()), **dict(log.features.items())}
    dates = {column: log.get_dates(column) for column in log.date_columns if column in columns}
    if log.time and log.times is not None:
        dates[log.time] = log.times
    for column, times in dates.items():
        columns[column] = pd.Series(times).dt.floor("D") if times.dtype.kind == "M" else pd.Series(times)
    for column, cells in columns.items():
        if cells.dtype.kind == "f" and (cells % 1 > 0).any():
            continue
        ids, levels = pd.factorize(cells, sort=True)
        missing = ids < 0
        ids[missing] = len(levels) + np.arange(missing.sum())
        if 3 < len(levels) < 0.95 * (~missing).sum():
            yield str(column), ids, cells.dtype != "category"


def _build_scores(log: BanditLog) -> np.ndarray:
    """Return stand-ins for the estimate's scores: the reward, its linear residual, an effect's score and the action."""
    actions = encode_actions(log)
    numbers = log.features.select_dtypes("number").iloc[:, :MAX_REGRESSORS]
    numbers = ((numbers - numbers.mean()) / numbers.std()).fillna(0).clip(-5, 5).to_numpy(float).T
    residuals = remove_projection(log.rewards, np.vstack([np.ones(len(log)), actions, numbers]))
    residuals = residuals.clip(-4 * residuals.std(), 4 * residuals.std()) * (
        residuals.std() > 1e-9 * log.rewards.std() > 0
    )
    scores = np.zeros((4, len(log)))
    scores[0], scores[1], scores[3] = encode_rewards(log).sum(0), residuals, actions[:1].sum(0)
    scores[2] = scores[1] * scores[3]
    return scores - scores.mean(1, keepdims=True)


def _test_candidate(
    log: BanditLog, scores: np.ndarray, column: str, ids: np.ndarray, is_ordered: bool
) -> Clusters:
    sizes, result = np.bincount(ids), Clusters(column, ids, p_value=1.0)
    group_count = np.count_nonzero(sizes > 1)
    is_covariate = column in log.features and column not in log.date_columns
    if group_count < (MIN_CONTEXT_GROUPS if is_covariate else MIN_GROUPS):
        is_assigned = estimate_group_effect(scores[3], ids).correlation >= MIN_ASSIGNMENT_CORRELATION
        # A context that determines the action, under unknown propensities, is a lack of overlap and not a cluster.
        if not is_assigned or (is_covariate and log.propensities is None and group_count < MIN_GROUPS):
            return result
    else:
        # A dominant value is usually a placeholder or the zero of a count, so it is no evidence.
        rows = sizes[ids] <= len(ids) / 4
        scores, ids, sizes = scores[:, rows], ids[rows], sizes[sizes <= len(ids) / 4]
    if group_count < MIN_GROUPS:
        scores = scores[:2]
    for values in scores:
        p_value, correlation = estimate_group_effect(values, ids)
        if is_ordered and p_value < MAX_CLUSTERING_P_VALUE:
            rough = estimate_group_effect(values, ids, adjacent=True)
            p_value = max(p_value, rough.p_value) if rough.correlation >= MIN_ROUGHNESS * correlation else 1.0
        design_effect = 1 + correlation * (sizes @ sizes / max(sizes.sum(), 1) - 1)
        if design_effect >= MIN_DESIGN_EFFECT and p_value * len(scores) < MAX_CLUSTERING_P_VALUE:
            lower_bound = design_effect * np.exp(-2 * np.sqrt(2 / group_count))
            result = result._replace(
                p_value=min(result.p_value, p_value * len(scores)),
                design_effect=max(result.design_effect, lower_bound),
            )
    return result


def _adds_variance(scores: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two-way clustering (Cameron, Gelbach and Miller 2011) gives clearly more variance than `first` alone."""
    cells = pd.factorize(first * (second.max() + 1) + second)[0]
    for values in scores[:3]:
        one_way, other, both = (compute_sum_variance(values, ids) for ids in (first, second, cells))
        if other - both > 0.25 * one_way + 4 * both * np.sqrt(2 / (second.max() + 1)):
            return True
    return False
