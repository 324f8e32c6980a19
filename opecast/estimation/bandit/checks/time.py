"""Time as a confounder, when a rollout coincides with a change in rewards, and as a modifier of the effect."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from scipy.special import stdtr

from opecast.data.bandit.log import MIN_ROWS, BanditLog
from opecast.data.tables.header import quote_value
from opecast.estimation.bandit.checks.dependence import (
    compute_dependence_p_value,
    encode_actions,
    encode_column,
    encode_rewards,
)
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding
from opecast.estimation.bandit.checks.leaks import build_action_weights, compute_excess_p_value
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.records import Period
from opecast.estimation.bandit.values import (
    PolicyEstimate,
    estimate_difference,
    estimate_logging_value,
    estimate_value,
)
from opecast.estimation.results import ValueEstimate, Verdict
from opecast.utilities.terminal import format_number

# A date column with a longer span is an attribute, such as a date of birth.
MAX_SPAN = np.timedelta64(25 * 365, "D")
MAX_MISSING_SHARE = 0.05
MAX_PERIODS = 8
MIN_EFFECTIVE_ROWS_PER_PERIOD = 100


def select_time_column(log: BanditLog) -> BanditLog:
    """Set `time` and `times` to the date column that orders the rows or, failing that, has the shortest span."""
    if log.times is not None:
        return log
    candidates = []
    for column in log.date_columns:
        dates = pd.Series(log.get_dates(column))
        if (
            dates.isna().mean() <= MAX_MISSING_SHARE
            and pd.Timedelta(0) < (span := dates.max() - dates.min()) <= MAX_SPAN
        ):
            dates = dates.fillna(dates.median())
            is_sorted = dates.is_monotonic_increasing or dates.is_monotonic_decreasing
            candidates.append((not is_sorted, span, column, dates.to_numpy()))
    if not candidates:
        return log
    *_, column, times = min(candidates, key=lambda candidate: candidate[:3])
    return replace(log, time=column, times=times)


def convert_times(times: np.ndarray) -> np.ndarray:
    """Return dates as days since 1970, which is their form in the context. Numbers are unchanged."""
    return (times - np.datetime64(0, "D")) / np.timedelta64(1, "D") if times.dtype.kind == "M" else times


def split_periods(times: np.ndarray, period_count: int) -> np.ndarray:
    """Return each row's period. The periods have about equal sizes, and equal times share one."""
    starts = np.sort(times)[np.arange(1, period_count) * len(times) // period_count]
    return np.unique(np.searchsorted(starts, times, "right"), return_inverse=True)[1]


def adjust_for_time(log: BanditLog) -> tuple[BanditLog, list[Finding]]:
    """Add the time to the context if it can confound the estimate."""
    if log.time is None or log.times is None:
        return log, []
    days, name = convert_times(log.times), quote_value(log.time)
    periods = pd.Series(split_periods(days, MAX_PERIODS), dtype="category")
    trend = encode_column(days)
    contrasts = np.vstack(
        [trend, trend**2 - np.mean(trend**2, axis=1, keepdims=True), encode_column(periods)]
    )
    adjusted = (
        replace(log, features=log.features.assign(**{log.time: days}))
        if log.time not in log.features
        else log
    )
    if log.propensities is not None:
        if compute_excess_p_value(contrasts, build_action_weights(log), log) >= SIGNIFICANCE / 2:
            return log, []
        reason = (
            f"The choice of actions changes with {name}, and the given propensities do not. They were replaced by "
            "propensities fitted from the context and the time."
        )
        return replace(adjusted, propensities=None), [Finding(Verdict.UNCERTAIN, reason, "time")]
    if adjusted is log:
        return log, []
    if compute_dependence_p_value(contrasts, encode_actions(log), log.cluster_codes) < SIGNIFICANCE / 2:
        reason = f"The choice of actions changes with {name}, so that column was added to the context."
        return adjusted, [Finding(Verdict.RELIABLE, reason, "time")]
    # If the reward changes with time, even a rollout too slight to detect could bias the estimate.
    is_seasonal = compute_dependence_p_value(contrasts, encode_rewards(log), None) < SIGNIFICANCE
    return adjusted if is_seasonal else log, []


def check_drift(
    estimate: PolicyEstimate, logging: Evidence, log: BanditLog
) -> tuple[list[Period] | None, list[Finding]]:
    """If the target's effect differs between periods, return each period's own value."""
    if log.times is None:
        return None, []
    period_count = int(
        np.clip(estimate.clipped.effective_rows // MIN_EFFECTIVE_ROWS_PER_PERIOD, 2, MAX_PERIODS)
    )
    periods = split_periods(log.times, period_count)
    if (
        np.bincount(periods, None if log.sample_weights is None else log.sample_weights > 0).min() < MIN_ROWS
        or _compute_drift_p_value(estimate, logging, periods) * len(log.targets) >= SIGNIFICANCE
    ):
        return None, []
    summaries = []
    for period in range(periods.max() + 1):
        rows = np.flatnonzero(periods == period)
        evidence = estimate.evidence.select_rows(rows)
        value = estimate_value(evidence, log)
        gain = estimate_difference(value, estimate_logging_value(logging.select_rows(rows), log), log)
        start, end = _format_time(log.times[rows].min()), _format_time(log.times[rows].max())
        summaries.append(Period(start, end, len(rows), ValueEstimate(value.value, value.interval), gain))
    first, last = summaries[0], summaries[-1]
    reason = (
        f"The effect drifts with {quote_value(log.time)}: the difference from the logging policy was "
        f"{format_number(first.versus_logging.value, 2)} up to {first.end}, and is "
        f"{format_number(last.versus_logging.value, 2)} since {last.start}. The overall value averages the periods, "
        "and may not hold in future."
    )
    return summaries, [Finding(Verdict.UNCERTAIN, reason, "time")]


def _compute_drift_p_value(estimate: PolicyEstimate, logging: Evidence, period_ids: np.ndarray) -> float:
    """Test whether the gain per changed decision has a trend, or differs in one period from the others.

    The gain itself changes with the logger during a rollout, whereas its ratio to the share of decisions that the
    target would change does not. Residuals are centred by period, so that a seasonal baseline has no effect.
    """
    evidence, weights, periods = estimate.evidence, estimate.clipped.weights, torch.from_numpy(period_ids)
    # The logger's weights are 1 unless rewards are missing.
    population, logged = evidence.relative_weights, logging.weights
    sizes = torch.bincount(periods, population * logged).clamp_min(1e-300)
    changed = (logged - evidence.weights).clamp_min(0)
    changed_means = torch.bincount(periods, population * changed) / sizes
    if len(sizes) < 2 or not changed.any():
        return 1.0
    period_means = torch.bincount(periods, population * logged * evidence.residuals) / sizes
    gains = logged * (evidence.add_costs(evidence.direct) - logging.add_costs(evidence.predicted))
    gains += (weights - logged) * (evidence.residuals - period_means[periods])
    deviations = gains - changed * (population @ gains) / (population @ changed)
    steps = torch.arange(len(sizes), dtype=torch.float64)
    contrasts = torch.vstack([steps, (steps - steps.mean()).abs(), torch.eye(len(sizes))])
    # Each of the two smooth contrasts gets a third of the false alarm rate, and the single periods share the rest.
    multipliers, p_value = [3, 3, *[3 * len(sizes)] * len(sizes)], 1.0
    precision = sizes * changed_means
    for contrast, multiplier in zip(contrasts, multipliers, strict=True):
        loadings = (contrast - contrast @ precision / precision.sum())[periods]
        scores = evidence.build_scores(loadings * deviations)
        # The forecast variance holds in a period in which a rare reward did not occur.
        forecast = float((loadings * population * (weights - logged)).square() @ evidence.noise) ** 0.5 / len(
            periods
        )
        if (error := max(scores.standard_error, forecast)) > 1e-9 * evidence.reward_std > 0:
            freedom = max(scores.unit_count / len(sizes), 2)
            p_value = min(p_value, 2 * multiplier * float(stdtr(freedom, -abs(scores.mean) / error)))
    return p_value


def _format_time(time: np.generic) -> str:
    return str(time.astype("datetime64[D]")) if isinstance(time, np.datetime64) else f"{time:.15g}"
