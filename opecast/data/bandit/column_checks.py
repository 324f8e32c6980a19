"""Statistical tests of whether a column means what it was read as."""

import numpy as np
import pandas as pd

from opecast.data.tables import Table
from opecast.data.tables.header import quote_value
from opecast.data.tables.inference import MIN_ROWS_PER_CODE
from opecast.utilities.errors import InputError

# Each test acts only at this z-score, so that it practically never fires on a column that was read correctly.
Z_THRESHOLD = 4.5
MIN_LEVEL_COUNT = 10
MAX_TESTED_ROWS = 100_000


def find_code_columns(
    features: pd.DataFrame, actions: np.ndarray, rewards: np.ndarray, continuous: bool
) -> list[str]:
    """Return the whole-number columns whose neighbouring values have unrelated actions or rewards."""
    rows = slice(None, None, len(rewards) // MAX_TESTED_ROWS + 1)
    taken = actions if continuous else actions == np.bincount(actions).argmax()
    outcomes = [
        np.clip(values[rows], *np.quantile(values[rows], [0.01, 0.99])) for values in (taken * 1.0, rewards)
    ]
    found = []
    for column, cells in features.items():
        if cells.dtype == float and not np.any(cells.iloc[:200] % 1 > 0):
            codes, levels = pd.factorize(cells.to_numpy()[rows], sort=True, use_na_sentinel=False)
            is_candidate = MIN_LEVEL_COUNT <= len(levels) <= len(codes) / MIN_ROWS_PER_CODE + 1
            if is_candidate and any(_is_rough(codes, outcome) for outcome in outcomes):
                found.append(column)
    return found


def _is_rough(codes: np.ndarray, outcome: np.ndarray) -> bool:
    """Test whether most of the variance between level means remains after interpolating from adjacent levels."""
    counts, outcome = np.bincount(codes), outcome / (outcome.std() or 1)
    means = np.bincount(codes, outcome) / counts
    noise = (np.sum((outcome - means[codes]) ** 2) / (len(codes) - len(counts)) + 1e-9) / counts
    residuals, residual_noise = np.diff(means, 2) / 2, noise[1:-1] + (noise[:-2] + noise[2:]) / 4
    # For a smooth function, the mean of these correlated chi-squared terms is 1, with variance 3.9 / levels.
    # They are capped for the significance test, so that one level with a rare reward cannot decide it.
    terms = residuals**2 / residual_noise
    is_significant = (
        np.minimum(terms, Z_THRESHOLD**2).mean() - 1 > Z_THRESHOLD * (3.9 / len(terms)) ** 0.5 + 0.5
    )
    total_excess = np.mean((means - outcome.mean()) ** 2 / noise) - 1
    return is_significant and terms.mean() - 1 > total_excess / 2


def check_merged_spellings(table: Table, column: str, actions: np.ndarray, rewards: np.ndarray) -> None:
    """Refuse two spellings that were merged into one action if their rewards differ."""
    spellings = table.labels(column, exact=True)
    if len(spellings.categories) == actions.max() + 1:
        return
    groups = pd.Series(rewards).rank().groupby([actions, np.asarray(spellings)]).agg(["mean", "var", "size"])
    for _, group in groups[groups["size"] >= 15].sort_values("mean").groupby(level=0):
        low, high = group.iloc[0], group.iloc[-1]
        if (
            high["mean"] - low["mean"]
            > Z_THRESHOLD * (low["var"] / low["size"] + high["var"] / high["size"]) ** 0.5
        ):
            raise InputError(
                f"{table.name}, column {quote_value(column)}: {quote_value(low.name[1])} and "
                f"{quote_value(high.name[1])} look like one action, but their rewards differ. If they are two, add "
                "this column to --categorical. If they are one, use one spelling."
            )


def find_complemented_action(propensities: np.ndarray, actions: np.ndarray) -> int | None:
    """Return the action, of two, whose rows hold the probability of the other action; None if there is none.

    If p is the probability of the logged action, (1 - p) * sign(action) and (1 - p) * (2p - 1) have mean zero.
    """

    def compute_z_score(values: np.ndarray) -> float:
        moments = (1 - values) * np.stack([2 * actions - 1, 2 * values - 1])
        return np.max(np.abs(moments.sum(1)) / np.sqrt(np.sum(moments**2, axis=1) + 1e-12))

    if actions.max() != 1 or compute_z_score(propensities) < Z_THRESHOLD:
        return None
    scores = [
        compute_z_score(np.where(actions == action, 1 - propensities, propensities)) for action in (0, 1)
    ]
    return int(np.argmin(scores)) if min(scores) < 3 else None
