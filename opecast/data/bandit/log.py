"""Logged (context, action, reward) tuples and the target policies to evaluate on them, checked and as arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.bandit.objective import Objective
from opecast.data.tables.dates import MIN_NUMERIC_DATE, convert_numeric_dates
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import compute_digest

MIN_ROWS = 20
MAX_ACTIONS = 20_000
# The networks work in float32, and variances square the rewards.
MAX_MAGNITUDE = 1e15

# Builds the error for some rows of a column, from (column, row mask, cause).
ErrorFactory = Callable[[str, np.ndarray, str], InputError]


@dataclass(frozen=True)
class Target:
    """A policy as the actions at which the reward model is evaluated in each row.

    Attributes:
        actions: (rows, slots) action codes, or values if continuous.
        mass: (rows, slots) weights of those actions, which sum to 1 in each row.
        at_logged: (rows,) probability of the logged action. None for continuous actions.
    """

    actions: np.ndarray
    mass: np.ndarray
    at_logged: np.ndarray | None


@dataclass(frozen=True)
class BanditLog:
    """A row per decision.

    Attributes:
        features: The contexts, each column float64 or categorical.
        actions: Positions in `labels`, or the values of continuous actions.
        labels: Every action's name, those that only a target takes included. None if continuous.
        propensities: The logger's probability (density, if continuous) of each logged action, if known.
        declared_range: The minimum and maximum possible reward, if the user gave them.
        action_features: A row of features for each label.
        candidates: (rows, actions, features), where each row has candidate actions of its own.
        row_names: The rows' numbers as the user sees them.
        auxiliary: Columns that have no role and are not context, for detecting clusters and time. Identifiers are
            categorical or int64, and dates are datetime64[us] in UTC.
        date_columns: The columns of `features` and `auxiliary` that hold dates. See `get_dates`.
        cluster: The cluster column that the user named, "none" for independent rows, or None for detection.
        cluster_codes: The named cluster column as int64 codes.
        time: The time column that the user named, or None for detection.
        times: The named time column: datetime64[us] in UTC, or float64 for plain numbers such as weeks.
        target_specs: Each target as the user defined it.
        model_context: The context columns with the user's own labels, dtypes and values, if a target is a model.
        class_order: The logged labels in the order of a scikit-learn classifier's probabilities.
        sample_weights: Each row's sampling weight, on a scale near 1, or None for equal weights.
        observed: Whether each row's reward is known, or None if all are. `rewards` has a placeholder for the others.
        observation_probabilities: The probability that each observed reward was observed, or None to fit it.
        segments: The categorical column by whose levels the values are also reported.
        loggers: The categorical column of the policy that logged each row, if there are several.
        logger_propensities: (rows, loggers) probabilities of the logged action under each of those policies.
        available: (rows, labels) mask of the actions that each row could take.
    """

    name: str
    features: pd.DataFrame
    actions: np.ndarray
    rewards: np.ndarray
    labels: tuple[str, ...] | None
    targets: Mapping[str, Target] = field(default_factory=dict)
    propensities: np.ndarray | None = None
    declared_range: tuple[float, float] | None = None
    action_features: pd.DataFrame | None = None
    candidates: np.ndarray | None = None
    row_names: pd.Index | None = None
    reward_name: str = "reward"
    auxiliary: pd.DataFrame = field(default_factory=pd.DataFrame)
    date_columns: tuple[str, ...] = ()
    cluster: str | None = None
    cluster_codes: np.ndarray | None = None
    time: str | None = None
    times: np.ndarray | None = None
    target_specs: Mapping[str, Any] = field(default_factory=dict)
    model_context: pd.DataFrame | None = None
    class_order: Sequence[str] | None = None
    objective: Objective = field(default_factory=Objective)
    sample_weights: np.ndarray | None = None
    observed: np.ndarray | None = None
    observation_probabilities: np.ndarray | None = None
    segments: pd.Series | None = None
    loggers: pd.Series | None = None
    logger_propensities: np.ndarray | None = None
    available: np.ndarray | None = None

    def __post_init__(self) -> None:
        require_rows(self.name, len(self))

    def __len__(self) -> int:
        return len(self.rewards)

    @cached_property
    def is_binary(self) -> bool:
        return bool(np.all((self.rewards == 0) | (self.rewards == 1)))

    @cached_property
    def reward_range(self) -> tuple[float, float]:
        observed = float(self.rewards.min()), float(self.rewards.max())
        return self.declared_range or ((0.0, 1.0) if self.is_binary else observed)

    @cached_property
    def action_counts(self) -> np.ndarray:
        return np.bincount(self.actions, minlength=len(self.labels or ()))

    @property
    def reward_weights(self) -> np.ndarray | None:
        """Each row's weight in the loss of a reward model, or None for equal weights."""
        if self.observed is None:
            return self.sample_weights
        weights = self.observed / (
            1.0 if self.observation_probabilities is None else self.observation_probabilities
        )
        return weights if self.sample_weights is None else weights * self.sample_weights

    def compute_cost_offsets(self, actions: np.ndarray) -> np.ndarray:
        """Return what the cost of each action code adds to its reward: minus the cost, unless lower is better."""
        if not self.objective.costs:
            return np.zeros(actions.shape)
        costs = np.array([self.objective.costs.get(label, 0.0) for label in self.labels or ()])
        return -self.objective.sign * costs[actions]

    def get_row_name(self, row: int) -> str:
        return str(row if self.row_names is None else self.row_names[row])

    def get_dates(self, column: str) -> np.ndarray:
        """Return one of `date_columns` as datetime64[us], with NaT where it is missing."""
        if column in self.auxiliary:
            return self.auxiliary[column].to_numpy()
        values = self.features[column].to_numpy()
        # Dates that the table stores as numbers keep their unit. All others are days since 1970.
        if np.nanmin(values, initial=np.inf) > MIN_NUMERIC_DATE:
            return convert_numeric_dates(values)
        return (values * 86_400e6).round().astype("datetime64[us]")

    @cached_property
    def fingerprint(self) -> str:
        frames = [frame for frame in (self.features, self.action_features) if frame is not None]
        columns = [compute_feature_digests(frame) for frame in frames]
        return compute_digest(
            columns, self.labels, self.actions, self.rewards, self.propensities, self.candidates
        )

    def compute_digests(self) -> dict[str, str]:
        """Fingerprints of the log and of each target."""
        targets = {
            f"target {name!r}": compute_digest(target.actions, target.mass, target.at_logged)
            for name, target in self.targets.items()
        }
        optional = {
            "the clusters": self.cluster_codes,
            "the weights": self.sample_weights,
            "the missing rewards": self.observed,
            "the loggers": None if self.loggers is None else self.loggers.cat.codes,
            "the loggers' probabilities": self.logger_propensities,
            "the available actions": self.available,
        }
        digests = {name: compute_digest(values) for name, values in optional.items() if values is not None}
        return {"the log": self.fingerprint, **targets, **digests}


def compute_feature_digests(features: pd.DataFrame) -> list[str]:
    return [
        compute_digest(
            name, *([cells.cat.codes, cells.cat.categories] if cells.dtype == "category" else [cells])
        )
        for name, cells in features.items()
    ]


def require_rows(name: str, row_count: int) -> None:
    if row_count < MIN_ROWS:
        raise InputError(
            f"{name} has {row_count} rows. At least {MIN_ROWS} are needed to fit a reward model."
        )


def check_rewards(
    rewards: np.ndarray, declared: tuple[float, float] | None, column: str, build_error: ErrorFactory
) -> None:
    if (missing := ~np.isfinite(rewards)).any():
        raise build_error(column, missing, "the reward is missing or not finite")
    if (huge := np.abs(rewards) > MAX_MAGNITUDE).any():
        raise build_error(
            column, huge, f"the reward is beyond the limit of {MAX_MAGNITUDE:g}. Use a larger unit"
        )
    if declared is None:
        return
    if len(declared) != 2 or not -MAX_MAGNITUDE <= declared[0] < declared[1] <= MAX_MAGNITUDE:
        raise InputError(f"The reward range is {declared}; give two finite numbers, the lower first.")
    if (outside := (rewards < declared[0]) | (rewards > declared[1])).any():
        first = rewards[outside][0]
        raise build_error(
            column, outside, f"{first:g} is outside the reward range {declared[0]:g} to {declared[1]:g}"
        )


def check_propensities(values: np.ndarray, continuous: bool, column: str, build_error: ErrorFactory) -> None:
    is_invalid = ~(values > 0) | ~np.isfinite(values) | ((values > 1 + 1e-6) & (not continuous))
    if not is_invalid.any():
        return
    allowed = "a density above 0" if continuous else "a probability above 0 and at most 1"
    cause = f"{values[is_invalid][0]:g} is not {allowed}"
    if np.mean(values < 0) > 0.5:
        cause += ". The values look like log-probabilities: exponentiate them"
    elif np.mean(values > 1) > 0.5 and np.all(values <= 100) and not continuous:
        cause += ". The values look like percentages: divide them by 100"
    raise build_error(column, is_invalid, cause)


def build_array_error(name: str) -> ErrorFactory:
    """Return the error factory for arrays, whose rows are counted from 0."""

    def build_error(column: str, rows: np.ndarray, cause: str) -> InputError:
        found = np.flatnonzero(rows)
        more = f" and {len(found) - 1:,} more" if len(found) > 1 else ""
        return InputError(f"{name}, {column!r}, row {found[0]}{more}: {cause}.")

    return build_error
