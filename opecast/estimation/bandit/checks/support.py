"""Actions that the logger could not take in some contexts, where the log is no evidence about them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.stats import hypergeom

from opecast.data.bandit.log import BanditLog
from opecast.estimation.bandit.checks.dependence import compute_sum_variance
from opecast.estimation.bandit.checks.findings import Finding
from opecast.estimation.bandit.checks.time import convert_times
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.subgroups import Subgroup
from opecast.estimation.results import Verdict, mark_private

# An action's absence from a region is structural if chance gives it with a probability below this.
MAX_CHANCE = 1e-6
MAX_SCANNED_ACTIONS = 10
MIN_REGION_ROWS = 10
MAX_PROPENSITY_LEVELS = 20
MAX_GAP_SHARE = 0.15


class SupportGap(NamedTuple):
    """The `rows` (a mask) that satisfy `rule`, in which the logger never took `action`."""

    action: int
    rows: np.ndarray
    rule: str


def mark_unlogged_actions(actions: np.ndarray, log: BanditLog, gaps: Sequence[SupportGap]) -> np.ndarray:
    """Return a mask of the (rows, slots) `actions` that the logger never took in their row's context."""
    unlogged = (log.action_counts == 0)[actions]
    if log.propensities is not None:
        unlogged |= (log.propensities >= 1)[:, None] & (actions != log.actions[:, None])
    for gap in gaps:
        unlogged |= gap.rows[:, None] & (actions == gap.action)
    return unlogged


def find_support_gaps(log: BanditLog) -> list[SupportGap]:
    """Scan each column for levels and ranges in which an action is absent although it is common next to them."""
    if log.labels is None or not log.targets:
        return []
    usage = sum(
        np.bincount(each.actions.ravel(), each.mass.ravel(), len(log.labels)) for each in log.targets.values()
    )
    usage = usage * (log.action_counts >= MIN_REGION_ROWS) * (log.action_counts < len(log))
    scanned = {
        int(action): log.actions == action
        for action in np.argsort(-usage)[:MAX_SCANNED_ACTIONS]
        if usage[action]
    }
    # Actions assigned by cluster have long runs by chance, so the threshold is raised to the design effect.
    thresholds = {}
    for action, taken in scanned.items():
        variance = compute_sum_variance(taken - taken.mean(), log.cluster_codes)
        thresholds[action] = math.log(MAX_CHANCE) * max(variance / taken.var() / len(log), 1.0)
    columns = dict(log.features.items())
    if log.time and log.times is not None:
        columns[log.time] = pd.Series(convert_times(log.times))
    gaps = []
    for column, cells in columns.items():
        is_date = column in log.date_columns or (
            column == log.time and np.asarray(log.times).dtype.kind == "M"
        )
        is_category = cells.dtype == "category"
        levels = cells.cat.codes.to_numpy(np.int64) + 1 if is_category else cells.notna().to_numpy(np.int64)
        values = np.empty(0) if is_category else cells.to_numpy()
        ordered = np.sort(values[~np.isnan(values)])
        for action, taken in scanned.items():
            for level in _find_empty_levels(levels, taken, thresholds[action]):
                label = f"= {cells.cat.categories[level - 1]}" if is_category and level else "is missing"
                if is_category or not level:
                    gaps.append(SupportGap(action, levels == level, f"{column} {label}"))
            for low, high in (
                () if is_category else _find_empty_ranges(ordered, values[taken], thresholds[action])
            ):
                bounds = [(sign, bound) for sign, bound in ((">", low), ("<", high)) if math.isfinite(bound)]
                rule = " and ".join(
                    f"{column} {sign} {np.datetime64(int(bound), 'D') if is_date else f'{bound:.6g}'}"
                    for sign, bound in bounds
                )
                gaps.append(SupportGap(action, (values > low) & (values < high), rule))
    return gaps + list(_find_propensity_gaps(log, scanned))


def check_overlap_gaps(gaps: Sequence[Subgroup], evidence: Evidence, log: BanditLog) -> Iterator[Finding]:
    """Report a subgroup, which can combine two columns, whose rows carry almost none of the weight that they need."""
    for gap in gaps if log.cluster_codes is None and not evidence.unlogged.any() else ():
        rows = torch.from_numpy(gap.mask(log.features))
        inside, outside = (evidence.weights[each].clamp_max(1).mean() for each in (rows, ~rows))
        if inside < MAX_GAP_SHARE * outside and evidence.weights[rows].mean() < 2 * MAX_GAP_SHARE:
            reason = f"Where {mark_private(gap.rule)}, the logger almost never did what the target does."
            yield Finding(Verdict.UNCERTAIN, reason, "support")
            return


def _find_empty_levels(levels: np.ndarray, taken: np.ndarray, threshold: float) -> np.ndarray:
    if levels.min() == levels.max():
        return levels[:0]
    sizes, counts = np.bincount(levels), np.bincount(levels, taken)
    # The lower quartile of the other levels' rates allows for levels that merely take the action less often.
    rate = np.quantile(
        counts[counts > 0] / sizes[counts > 0], 0.25, weights=sizes[counts > 0], method="inverted_cdf"
    )
    chance = sizes * math.log1p(-min(rate, 0.9)) + math.log(len(sizes))
    return np.flatnonzero((counts == 0) & (chance < threshold))


def _find_empty_ranges(
    ordered: np.ndarray, taken: np.ndarray, threshold: float
) -> Iterator[tuple[float, float]]:
    """Test both tails and the longest inner range without a `taken` value against as many rows on each side."""
    bounds = np.concatenate([[-np.inf], np.sort(taken[~np.isnan(taken)]), [np.inf]])
    starts, ends = (
        np.searchsorted(ordered, bounds[:-1], "right"),
        np.searchsorted(ordered, bounds[1:], "left"),
    )
    for index in sorted({0, int(np.argmax(ends - starts)), len(starts) - 1}):
        start, end, size = starts[index], ends[index], ends[index] - starts[index]
        if size < MIN_REGION_ROWS:
            continue
        low, high = ordered[max(start - size, 0)], ordered[min(end + size, len(ordered)) - 1]
        window, count = (
            np.searchsorted(each, high, "right") - np.searchsorted(each, low) for each in (ordered, bounds)
        )
        search_count = len(starts) if 0 < index < len(starts) - 1 else 1
        if hypergeom.logpmf(0, window, count, size) + math.log(search_count) < threshold:
            yield float(bounds[index]), float(bounds[index + 1])


def _find_propensity_gaps(log: BanditLog, scanned: dict[int, np.ndarray]) -> Iterator[SupportGap]:
    """Find rows randomised uniformly over fewer actions, for logs whose context does not record availability."""
    if log.propensities is None:
        return
    levels, values = pd.factorize(log.propensities)
    for level, propensity in enumerate(values if 1 < len(values) <= MAX_PROPENSITY_LEVELS else ()):
        rows = levels == level
        available = np.unique(log.actions[rows])
        if rows.sum() * propensity < -math.log(MAX_CHANCE) or abs(len(available) * propensity - 1) > 0.02:
            continue
        if len(available) == 1 and propensity < 1:
            continue
        for action in sorted(scanned.keys() - set(available.tolist())):
            # The action could have another propensity in those contexts. Its mean weight would then be 1.
            shortfall = 1 - scanned[action] / log.propensities
            error = math.sqrt(compute_sum_variance(shortfall, log.cluster_codes)) / len(log)
            if shortfall.mean() > max(rows.mean() - 3 * error, 0):
                yield SupportGap(action, rows, f"the propensity is {propensity:.4g}")
