"""Context columns that were recorded after the decision. Conditioning on one removes part of the action's effect."""

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd
from scipy.special import ndtr
from scipy.stats import hypergeom

from opecast.data.bandit.log import BanditLog
from opecast.data.bandit.log_parts import take_rows
from opecast.data.tables.header import quote_value
from opecast.estimation.bandit.checks.dependence import (
    MAX_LEVELS,
    compute_dependence_p_value,
    compute_sum_variance,
    encode_actions,
    encode_column,
    encode_rewards,
)
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding
from opecast.estimation.results import Verdict

# A constant reward within a level is structural if chance gives it with a probability below this.
MAX_CHANCE = 1e-7
MIN_LEVEL_SHARE = 0.1
MAX_ACTION_GROUPS = 12


def find_outcome_columns(log: BanditLog, named: Collection[str]) -> Iterator[tuple[str | None, Finding]]:
    """Yield findings on columns that reveal the reward, each with the column to drop. No propensities are needed.

    A column that determines the reward is an outcome. One that only rules a reward out, as a visit does for a
    purchase, could also be a precondition such as eligibility. It is kept if the user `named` it without a glob.
    """
    if log.observed is not None:
        log = take_rows(log, np.flatnonzero(log.observed), log.name)
    if not np.ptp(log.rewards):
        return
    for column, cells in log.features.items():
        name, is_determined = quote_value(column), _determines_reward(cells, log.rewards)
        if not is_determined and not _restricts_reward(cells, log.rewards):
            continue
        # Dropping a column is always valid with given propensities. With fitted ones it could be a confounder.
        is_ambiguous = (
            log.propensities is None
            and (column in named or not is_determined)
            and compute_dependence_p_value(encode_column(cells), encode_actions(log), log.cluster_codes)
            < 0.05
        )
        evidence = (
            "determines the reward" if is_determined else "has a value at which the reward never varies"
        )
        if is_determined or column not in named:
            reason = f"Column {name} {evidence}, so it was treated as an outcome and left out of the context."
            if is_ambiguous:
                reason += " If it was known before the decision, it is a confounder and the answer needs it."
            yield (
                str(column),
                Finding(Verdict.UNCERTAIN if is_ambiguous else Verdict.RELIABLE, reason, "leaks"),
            )
        elif is_ambiguous:
            reason = f"Column {name} {evidence} and varies with the action."
            reason += " If it is an outcome, remove it from --context."
            yield None, Finding(Verdict.UNCERTAIN, reason, "leaks")


def _determines_reward(cells: pd.Series, rewards: np.ndarray) -> bool:
    if cells.dtype == "category":
        return cells.nunique() <= min(MAX_LEVELS, len(cells) / 20) and bool(
            (pd.Series(rewards).groupby(cells.cat.codes.to_numpy()).nunique() == 1).all()
        )
    values = cells.fillna(0).to_numpy()
    if not np.ptp(values):
        return False
    # The reward differs from its minimum exactly where the column is set, or is a monotone function of the column.
    is_set, is_positive = cells.notna().to_numpy() & (values != values.min()), rewards > rewards.min()
    for mask in (is_set, cells.notna().to_numpy()):
        if np.array_equal(mask, is_positive) and min(mask.sum(), (~mask).sum()) >= 5:
            return True
    step = len(values) // 2000 + 1
    for rows in (slice(None, None, step), slice(None)):
        changes = np.diff(rewards[rows][np.argsort(values[rows], kind="stable")])
        if changes.min() < 0 < changes.max():
            return False
    return int(np.count_nonzero(rewards != np.median(rewards))) >= 5


def _restricts_reward(cells: pd.Series, rewards: np.ndarray, min_share: float = MIN_LEVEL_SHARE) -> bool:
    if cells.dtype == "category":
        masks = [(cells == level).to_numpy() for level in cells.value_counts().index[:MAX_LEVELS]]
    else:
        masks = [(cells == bound).to_numpy() for bound in (cells.min(), cells.max())]
    for mask in (*masks, cells.isna().to_numpy()):
        inside = rewards[mask]
        if mask.mean() <= min_share or np.ptp(inside):
            continue
        if hypergeom.pmf(0, len(mask), np.count_nonzero(rewards != inside[0]), len(inside)) < MAX_CHANCE:
            return True
    return False


def find_caused_columns(log: BanditLog) -> Iterator[tuple[str, Finding]]:
    """Yield the context columns that predict the action better than the given propensities allow."""
    columns = [column for column in log.features if column != log.time]
    weights, rewards = build_action_weights(log), encode_rewards(log)
    p_values, relevance, is_predictive = {}, {}, {}
    for column in columns:
        contrasts = encode_column(log.features[column])
        p_values[column] = compute_excess_p_value(contrasts, weights, log)
        relevance[column] = float(
            np.max((contrasts @ rewards.T) ** 2 / np.square(contrasts).sum(1)[:, None], initial=1e-300)
        )
        is_predictive[column] = compute_dependence_p_value(contrasts, rewards, log.cluster_codes) < 0.01
    for column in columns:
        # Half of the false alarm rate goes to the columns that predict the reward, since only those can bias it.
        share = (1 / len(columns) + relevance[column] / sum(relevance.values())) / 2
        if p_values[column] < SIGNIFICANCE * share:
            reason = (
                f"Column {quote_value(column)} varies with the action more than the propensities allow, so it was "
                "treated as a result of the action and left out of the context."
            )
            # A confounder that the propensities omit has the same joint distribution as a mediator.
            is_ambiguous = is_predictive[column] and not _restricts_reward(
                log.features[column], log.rewards, 0
            )
            if is_ambiguous:
                reason += (
                    " Remove it from --context to confirm that. If it was known before the decision, the "
                    "propensities are wrong: omit them, so that they are fitted."
                )
            yield column, Finding(Verdict.UNCERTAIN if is_ambiguous else Verdict.RELIABLE, reason, "leaks")


def build_action_weights(log: BanditLog) -> np.ndarray:
    """Return (groups, rows) importance weights of policies that each stay within one group of actions."""
    assert log.propensities is not None
    if log.labels is None:
        edges = np.quantile(log.actions, [0.1, 0.5, 0.9])
        mass = (np.digitize(log.actions, edges) == np.array([[1], [2]])) / np.maximum(np.diff(edges), 1e-300)[
            :, None
        ]
    else:
        groups = log.actions % MAX_ACTION_GROUPS
        mass = (
            (groups == np.unique(groups)[:, None])
            * log.action_counts[log.actions]
            / np.bincount(groups)[groups]
        )
    weights = np.minimum(mass / log.propensities, len(log) ** 0.5)
    return weights / np.maximum(np.average(weights, 1, log.sample_weights, keepdims=True), 1)


def compute_excess_p_value(contrasts: np.ndarray, weights: np.ndarray, log: BanditLog) -> float:
    """Test E[w | x] ≤ 1, which true propensities imply for every policy and every x known before the decision.

    For each contrast f, the statistic is Σ f⁺·(w_k - 1) + Σ f⁻·(w_l - 1) for the best pair of policies k and l. It is
    one-sided, because an action that is unavailable in some contexts gives E[w | x] = 0 there without any leak.
    """
    p_value, excess = 1.0, weights - 1
    # Both estimate Var(w). The second holds where every row took the likely action, and the first where none did.
    sample_variances, model_variances = excess**2, weights * excess
    for contrast in contrasts if log.sample_weights is None else contrasts * log.sample_weights:
        sides = np.maximum([contrast, -contrast], 0)
        sums = sides @ excess.T
        variances = np.maximum(sides**2 @ sample_variances.T, sides**2 @ model_variances.T) + 1e-12
        totals, total_variances = np.add.outer(*sums), np.add.outer(*variances)
        pair = np.unravel_index(np.argmax(totals / np.sqrt(total_variances)), totals.shape)
        robust_variance = compute_sum_variance((sides * excess[list(pair)]).sum(0), log.cluster_codes)
        z = totals[pair] / np.sqrt(max(total_variances[pair], robust_variance))
        p_value = min(p_value, len(contrasts) * len(weights) * max(len(weights) - 1, 1) * float(ndtr(-z)))
    return p_value
