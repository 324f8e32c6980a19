"""The Markov check: given the context and the action, does an episode's past still predict what follows?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opecast.data.episodes.inputs import EpisodeInputs
from opecast.data.episodes.log import EpisodeLog
from opecast.estimation.bandit.checks.findings import Finding
from opecast.estimation.results import Verdict, format_percent
from opecast.functional.feature_maps import (
    compute_principal_components,
    expand_features,
    remove_linear_fit,
    standardize,
)

MIN_TESTED_ROWS, MAX_TESTED_ROWS = 100, 20_000
MAX_CONTEXT_SERIES, MAX_ACTION_SERIES, MAX_HISTORY_COLUMNS = 24, 6, 20
# The check fails at the first z-score. After that, omitting a column costs more than a needless one does.
CHECK_Z_SCORE, SELECTION_Z_SCORE = 4.5, 3.0
# The share of a response's residual variance that a history column must explain. The check fails at the first share
# for actions, which a target changes, and otherwise at the second, since any error in the features can cause less.
MIN_GAIN, MIN_OBSERVATION_GAIN = 0.003, 0.025
# Weights of the past in the moving sums. 0 is the previous step alone, and 1 the sum of all earlier steps.
DECAYS = np.array([0.0, 0.6, 0.85, 1.0], np.float32)
MAX_ACTION_LAG = 6


def add_history(inputs: EpisodeInputs, hidden: np.ndarray) -> tuple[EpisodeInputs, list[Finding]]:
    """Add the summaries of the past that predict the reward, the end, the next context or the targets' next actions.

    `hidden` holds nonlinear features of the states, so that the past cannot stand in for a function of the present.
    """
    log, contexts, codes = inputs.log, inputs.contexts, inputs.codes[:, 1 : 1 + MAX_ACTION_SERIES]
    if contexts.shape[1] > MAX_CONTEXT_SERIES:
        contexts = compute_principal_components(contexts, MAX_CONTEXT_SERIES)
    contexts, hidden = standardize(contexts), compute_principal_components(hidden, 64)
    interactions = hidden[:, None, : 96 // max(codes.shape[1], 3)] * codes[:, :, None]
    present = np.hstack([inputs.states, inputs.codes[:, 1:], hidden, interactions.reshape(len(codes), -1)])
    # A policy shifts rewards without any change in the hidden state. Their innovations are evidence under any policy.
    innovations = remove_linear_fit(standardize(log.decisions.rewards[:, None]), present)
    actions = np.hstack([codes, _measure_agreement(inputs)])
    history = _summarize_history(log, actions, np.hstack([innovations, contexts]), codes)
    kinds = ["actions"] * actions.shape[1] + ["rewards"] + ["contexts"] * contexts.shape[1]
    first_lag = len(kinds := kinds * len(DECAYS))
    kinds += ["actions"] * (history.shape[1] - first_lag)

    rows = np.random.default_rng(inputs.seed).permutation(np.flatnonzero(log.steps > 0))[:MAX_TESTED_ROWS]
    outcomes = np.stack([log.decisions.rewards, log.is_terminal & (log.steps < log.horizon - 1)], 1)
    # Where only the last step pays, the other rows would dilute the evidence.
    groups = [
        (rows, outcomes),
        (rows[log.is_last[rows]], outcomes[:, :1]),
        (rows[~log.is_last[rows]], np.roll(np.hstack([contexts, inputs.target_inputs]), -1, 0)),
    ]
    residuals = []
    for subset, responses in (group for group in groups if len(group[0]) >= MIN_TESTED_ROWS):
        decisions = np.hstack([inputs.states[subset], standardize(codes[subset])])
        regressors = np.hstack([present[subset], expand_features(decisions, 128, inputs.seed)])
        both = np.hstack([standardize(responses[subset]), history[subset]])
        both = remove_linear_fit(both, regressors[:, : len(subset) // 5]).astype(float)
        residuals.append(np.hsplit(both, [responses.shape[1]]))

    def select_history(z_score: float, min_gain: float) -> dict[int, float]:
        gains: dict[int, float] = {}
        for responses, candidates in residuals:
            gains |= _select_columns(responses, candidates, list(gains), z_score, min_gain)
        return gains

    gains = select_history(CHECK_Z_SCORE, MIN_GAIN)
    found = sorted({kinds[column] for column in gains})
    if "actions" not in found and max(gains.values(), default=0) < MIN_OBSERVATION_GAIN:
        return inputs, []
    selected = set(select_history(SELECTION_Z_SCORE, MIN_GAIN / 3))
    # The state must predict its own history, so an action's lag needs all the shorter ones.
    for column in [column for column in selected if column >= first_lag]:
        selected |= {*range(column, first_lag - 1, -codes.shape[1]), (column - first_lag) % codes.shape[1]}
    reason = (
        f"The context is not the whole state: earlier {' and '.join(found)} explain "
        f"{format_percent(max(gains.values()))} of what it leaves open about the next step. The models were given "
        "that history."
    )
    history = standardize(history[:, sorted(selected)])
    return replace(inputs, history=history), [Finding(Verdict.RELIABLE, reason, "markov")]


def _measure_agreement(inputs: EpisodeInputs) -> np.ndarray:
    """Return how closely each logged action follows the targets. Their episodes differ most from the log in this."""
    decisions = inputs.log.decisions
    columns = [
        np.exp(-np.square((decisions.actions - target.actions[:, 0]) / (decisions.actions.std() or 1)))
        if target.at_logged is None
        else target.at_logged
        for target in decisions.targets.values()
    ]
    agreement = standardize(np.reshape(columns, (-1, len(decisions))).T)
    is_wide = len(columns) > MAX_ACTION_SERIES
    return compute_principal_components(agreement, MAX_ACTION_SERIES) if is_wide else agreement


def _summarize_history(
    log: EpisodeLog, actions: np.ndarray, observations: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Return the moving sums of `actions` and `observations` at each decay, then `codes` at each lag from 2."""
    series = np.hstack([actions, observations])
    sums = np.zeros((len(series), len(DECAYS), series.shape[1]), np.float32)
    for rows in log.rows_by_step[1:]:
        sums[rows] = DECAYS[:, None] * sums[rows - 1] + series[rows - 1, None]
    # Actions accumulate, whereas observations are repeated measurements of a lasting trait.
    sums[:, -1, actions.shape[1] :] /= np.maximum(log.steps, 1)[:, None]
    lags = [np.roll(codes, lag, 0) * (log.steps >= lag)[:, None] for lag in range(2, MAX_ACTION_LAG + 1)]
    return np.hstack([sums.reshape(len(series), -1), *lags])


def _select_columns(
    responses: np.ndarray, history: np.ndarray, selected: list[int], z_score: float, min_gain: float
) -> Iterator[tuple[int, float]]:
    """Forward selection among residualised columns, after those already `selected`. Yield each with its gain."""
    # A response that the present all but determines has no residual worth explaining.
    floor = 0.02 * len(responses)
    for count in range(MAX_HISTORY_COLUMNS):
        sizes = np.square(history).sum(0) + 1e-4 * len(history)
        if count >= len(selected):
            products = history.T @ responses
            gains = products**2 / np.outer(sizes, np.square(responses).sum(0) + floor)
            # Under the null hypothesis the products are martingale differences, so rows count as independent.
            z_squares = products**2 / (np.square(history).T @ np.square(responses) + 1e-12)
            gains = (gains * (z_squares > z_score**2)).max(1, initial=0)
            if gains.max() < min_gain:
                return
            selected.append(int(gains.argmax()))
            yield selected[-1], float(gains.max())
        direction = history[:, selected[count]] / np.sqrt(sizes[selected[count]])
        responses, history = (
            values - np.outer(direction, direction @ values) for values in (responses, history)
        )
