"""Readable rules for the rows where a score is high, found on half of the rows and measured on the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
from scipy.special import bdtr, ndtri

from opecast.data.bandit.subgroup_rules import Condition
from opecast.functional.unit_scores import UnitScores

MAX_SEARCH_ROWS = 20_000
MAX_SEARCH_COLUMNS = 40
MAX_LEVELS = 12
QUANTILES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
BEAM_WIDTH = 12
# A second condition is kept only if it raises the rule's strength by this factor.
GAIN_FOR_SECOND_CONDITION = 1.1
# An overlap gap's coverage is below this share of the other rows', at this significance level.
MAX_GAP_RATIO, SIGNIFICANCE = 0.5, 0.01

# A column without its Series, whose comparisons cost more than those of the 20,000 values in it.
Cells: TypeAlias = np.ndarray | pd.Categorical


@dataclass(frozen=True)
class Subgroup:
    """`ratio` is the score's mean in the subgroup over its mean overall, on rows that did not choose the rule."""

    conditions: tuple[Condition, ...]
    share: float
    ratio: float

    @property
    def rule(self) -> str:
        return " and ".join(map(str, self.conditions))

    def mask(self, features: pd.DataFrame) -> np.ndarray:
        return _compute_mask(self.conditions, features)


def split_halves(row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows on which rules are found, and those on which they are measured."""
    order = np.random.default_rng(seed).permutation(row_count)
    return order[: row_count // 2], order[row_count // 2 :]


def select_held_out_rows(row_count: int, seed: int) -> np.ndarray:
    """Return a mask of the half that is not used to find subgroups."""
    return np.isin(np.arange(row_count), split_halves(row_count, seed)[1])


def find_subgroups(
    features: pd.DataFrame,
    score: np.ndarray,
    seed: int = 0,
    max_count: int = 3,
    min_ratio: float = 1.25,
    min_share: float = 0.04,
) -> list[Subgroup]:
    """Find rules of one or two conditions whose ratio is significantly above `min_ratio`, the highest first."""
    search, held_out = (rows[:MAX_SEARCH_ROWS] for rows in split_halves(len(score), seed))
    min_size = max(10, min_share * len(search))
    # Winsorise, so that a few extreme rows do not select the rule.
    capped = np.minimum(score[search], np.quantile(score[search], 0.99))
    proposed = _search_rules(features.iloc[search], capped, max_count, min_size)
    rows, values, found = features.iloc[held_out], score[held_out], []
    for conditions in proposed:
        inside = _compute_mask(conditions, rows)
        if inside.sum() < min_size / 2 or values.mean() <= 0:
            continue
        # The mean of these scores is the subgroup's mean minus `min_ratio` times the overall mean.
        inside_mean = values[inside].mean()
        excess = UnitScores(
            torch.from_numpy(
                (values - inside_mean) * inside / inside.mean() + inside_mean - min_ratio * values
            )
        )
        if excess.mean > ndtri(1 - 0.05 / len(proposed)) * excess.standard_error:
            found.append(Subgroup(conditions, float(inside.mean()), float(inside_mean / values.mean())))
    return sorted(found, key=lambda subgroup: -subgroup.ratio)


def find_overlap_gaps(features: pd.DataFrame, coverage: np.ndarray, seed: int) -> list[Subgroup]:
    """Find where the log has far fewer of the target's decisions than elsewhere. `coverage` is in [0, 1]."""
    measured = select_held_out_rows(len(coverage), seed)

    def is_gap(mask: np.ndarray) -> bool:
        inside, outside = coverage[measured & mask], coverage[measured & ~mask]
        return (
            len(outside) > 0
            and bdtr(int(np.ceil(inside.sum())), len(inside), MAX_GAP_RATIO * outside.mean()) < SIGNIFICANCE
        )

    return [
        group
        for group in find_subgroups(features, 1 - coverage, seed, min_ratio=1.0)
        if is_gap(group.mask(features))
    ]


def _compute_mask(conditions: Sequence[Condition], features: pd.DataFrame) -> np.ndarray:
    return np.logical_and.reduce([condition.mask(features) for condition in conditions])


def _search_rules(
    features: pd.DataFrame, score: np.ndarray, max_count: int, min_size: float
) -> list[tuple[Condition, ...]]:
    if not score.std() > 0:
        return []
    excess = ((score - score.mean()) / score.std()).astype(np.float32)
    conditions, masks = _select_columns(features, excess)
    rules: list[tuple[Condition, ...]] = []
    while conditions and len(rules) < max_count:
        single = _compute_strength(masks @ excess, masks.sum(1), min_size)
        beam = np.argsort(-single, kind="stable")[:BEAM_WIDTH]
        paired = _compute_strength((masks[beam] * excess) @ masks.T, masks[beam] @ masks.T, min_size)
        first, second = np.unravel_index(paired.argmax(), paired.shape)
        best = [beam[0]]
        if paired[first, second] > GAIN_FOR_SECOND_CONDITION * single[beam[0]]:
            best = [beam[first], second]
        if max(paired.max(), single.max()) <= 0:
            break
        rules.append(tuple(conditions[index] for index in best))
        # Remove these rows' excess, so that the next rule selects other rows.
        inside = masks[best].all(0)
        excess = np.where(inside, np.minimum(excess, 0), excess)
    return rules


def _compute_strength(sums: np.ndarray, sizes: np.ndarray, min_size: float) -> np.ndarray:
    return np.where(sizes >= min_size, sums / np.maximum(sizes, 1) ** 0.6, -np.inf)


def _select_columns(features: pd.DataFrame, excess: np.ndarray) -> tuple[list[Condition], np.ndarray]:
    """Return the conditions on the strongest columns, and their masks as a (conditions, rows) matrix."""
    scored = []
    for column, series in features.items():
        cells = series.values.copy()  # Makes a strided column contiguous.
        if conditions := _list_conditions(column, cells):
            masks = np.array([condition.match_values(cells) for condition in conditions], np.float32)
            scored.append((_compute_strength(masks @ excess, masks.sum(1), 1).max(), conditions, masks))
            scored = sorted(scored, key=lambda entry: -entry[0])[:MAX_SEARCH_COLUMNS]
    stacked = np.concatenate([masks for _, _, masks in scored] or [np.empty(0, np.float32)])
    return [condition for _, conditions, _ in scored for condition in conditions], stacked


def _list_conditions(column: str, cells: Cells) -> list[Condition]:
    known = cells[~pd.isna(cells)]
    missing = [Condition(column, "is missing")] if len(known) < len(cells) else []
    if isinstance(known, pd.Categorical) or np.count_nonzero(np.diff(ordered := np.sort(known))) < 2:
        levels = pd.Series(known).value_counts().index[:MAX_LEVELS].tolist()
        return [*missing, *(Condition(column, "=", level) for level in levels)]
    cuts = ordered[(np.multiply(QUANTILES, len(ordered) - 1)).astype(int)]
    digits = 2 - int(np.floor(np.log10(max(cuts[-1] - cuts[0], 1e-300))))
    rounded = sorted({round(float(cut), digits) for cut in cuts})
    return [*missing, *(Condition(column, sign, cut) for cut in rounded for sign in (">", "<="))]
