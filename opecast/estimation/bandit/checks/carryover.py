"""Tables whose rows are steps of episodes: an action changes the same unit's later context."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import ndtri

from opecast.data.bandit.log import BanditLog
from opecast.data.episodes.ordering import find_step_column
from opecast.data.tables.header import quote_value
from opecast.estimation.bandit.checks.dependence import encode_actions, encode_column
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding
from opecast.estimation.results import Verdict
from opecast.functional.feature_maps import expand_features, remove_linear_fit, standardize

MIN_UNITS, MIN_PAIRS, MAX_PAIRS = 20, 100, 10_000
MAX_UNIT_COLUMNS, MAX_CONTEXT_COLUMNS = 3, 60
MIN_CORRELATION = 0.05


def check_carryover(log: BanditLog) -> list[Finding]:
    """Test, for each column of ids, whether an action predicts its unit's next context given the current one."""
    candidates = list(_list_unit_columns(log))[:MAX_UNIT_COLUMNS]
    for unit, ids in candidates:
        if column := _find_changed_column(log, unit, ids, SIGNIFICANCE / len(candidates)):
            reason = (
                f"An action changes {quote_value(column)} in the next row with the same {quote_value(unit)}, so these "
                "values omit its later effects. For the value of following a policy at every step, add "
                f"--episode {unit} (episode= in Python)."
            )
            return [Finding(Verdict.UNCERTAIN, reason, "episodes")]
    return []


def _list_unit_columns(log: BanditLog) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the columns that could identify units, those with the most units first."""
    columns = {} if log.cluster_codes is None else {str(log.cluster): log.cluster_codes}
    for column, cells in (*log.auxiliary.items(), *log.features.select_dtypes("category").items()):
        if column not in log.date_columns:
            columns.setdefault(str(column), pd.factorize(cells)[0])
    for column, ids in sorted(columns.items(), key=lambda item: -item[1].max()):
        if MIN_UNITS <= ids.max() + 1 <= np.sum(ids >= 0) - MIN_PAIRS:
            yield column, ids


def _find_changed_column(log: BanditLog, unit: str, ids: np.ndarray, significance: float) -> str | None:
    """The test is the generalised covariance measure (Shah and Peters 2020), on pairs of consecutive rows."""
    columns = {name: cells for name, cells in (*log.auxiliary.items(), *log.features.items()) if name != unit}
    step = find_step_column(columns, ids)
    times = columns[step].to_numpy() if step else np.arange(len(log)) if log.times is None else log.times
    order = np.lexsort([times, ids])
    pairs = np.flatnonzero((np.diff(ids[order]) == 0) & (ids[order][1:] >= 0))
    pairs = np.random.default_rng(0).permutation(pairs)[:MAX_PAIRS]
    earlier, later = order[pairs], order[pairs + 1]
    names, parts = [], [np.zeros((0, 2 * len(pairs)))]
    for column, cells in log.features.iloc[:, :MAX_CONTEXT_COLUMNS].items():
        cells = cells.iloc[np.append(earlier, later)]
        is_plain = cells.dtype != "category" and not cells.hasnans
        parts.append(cells.to_numpy()[None] if is_plain else encode_column(cells))
        names += [str(column)] * len(parts[-1])
    contexts, actions = np.split(standardize(np.vstack(parts).T).clip(-5, 5), 2), encode_actions(log).T
    if not names or not actions.size:
        return None

    def compute_association(
        rows: np.ndarray, own: np.ndarray, other: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the partial correlations of the actions at `rows` with the `other` contexts, and their z-scores."""
        regressors = np.hstack([own, expand_features(own, min(len(rows) // 20, 100))])
        residuals = remove_linear_fit(np.hstack([standardize(actions[rows]), other]), regressors).astype(
            float
        )
        left, right = np.hsplit(residuals, [actions.shape[1]])
        # The floor keeps a column that is constant within units from correlating through its rounding errors.
        sizes = np.outer(*(np.square(side).sum(0) + 1e-3 * len(rows) for side in (left, right)))
        products = np.abs(left.T @ right)
        return products / np.sqrt(sizes), products / np.sqrt(
            np.maximum(left.T**2 @ right**2, sizes / len(rows))
        )

    forward, z_scores = compute_association(earlier, *contexts)
    # A lasting trait that guides the actions relates them to the previous context as much as to the next.
    backward = compute_association(later, *contexts[::-1])[0] if (z_scores > 3).any() else forward
    is_changed = (z_scores > -ndtri(significance / 2 / z_scores.size)) & (
        forward > np.maximum(2 * backward, MIN_CORRELATION)
    )
    return names[int((forward * is_changed).max(0).argmax())] if is_changed.any() else None
