"""The reward model: the ensemble's mean, blended with a linear model that is cross-fitted on the same folds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from sklearn.base import clone, is_classifier
from sklearn.utils.validation import has_fit_parameter

from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.folds import FOLD_COUNT, FoldSplit
from opecast.data.bandit.log import BanditLog
from opecast.estimation.bandit.ridge import GramRidge
from opecast.utilities.errors import InputError

# The linear model is used while rows x columns² is below this. It matters on small logs with many weak effects.
MAX_LINEAR_WORK, MAX_LINEAR_ROWS = 1e9, 100_000
DESIGN_FLOATS = 2**22


class EncodedLog(NamedTuple):
    """A log with its encoded `contexts`, the encoded (rows, slots) `slot_actions` to predict at, and its folds."""

    log: BanditLog
    encoding: BanditEncoding
    contexts: np.ndarray
    slot_actions: np.ndarray
    folds: FoldSplit
    seed: int


class Blend(NamedTuple):
    """The blend's (rows, slots) `means`, their squared distance from the ensemble's, and each model's share."""

    means: torch.Tensor
    disagreement: torch.Tensor
    shares: dict[str, float]


def blend_rewards(data: EncodedLog, ensemble: np.ndarray, own_model: Any = None) -> Blend:
    """Blend the models in the shares with the least cross-validated squared error, or use `own_model` alone."""
    log, encoding, means, shares = data.log, data.encoding, ensemble, {"ensemble": 1.0}
    column_count = (encoding.contexts.size + 2) * (encoding.action_size + 1)
    if own_model is not None:
        means, shares = _cross_fit(data, own_model, _concatenate_inputs), {"ensemble": 0.0, "own": 1.0}
    elif len(log) <= min(MAX_LINEAR_WORK / column_count**2, MAX_LINEAR_ROWS):
        linear = _cross_fit(data, GramRidge(), _build_interactions)
        logged = np.column_stack([ensemble[:, 0], linear[:, 0]])
        share = float(fit_shares(log.rewards, logged, log.reward_weights)[1])
        means, shares = ensemble + share * (linear - ensemble), {"ensemble": 1 - share, "linear": share}
    means = np.clip(means, log.rewards.min(), log.rewards.max())
    return Blend(torch.from_numpy(means), torch.from_numpy((means - ensemble) ** 2), shares)


def fit_shares(rewards: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the convex combination of the (rows, models) predictions with the least squared error."""
    errors = (predictions - rewards[:, None]) * (1 if weights is None else np.sqrt(weights)[:, None])
    errors = np.asarray(np.linalg.qr(errors / (np.linalg.norm(errors) or 1.0), mode="r"))
    # Any positive total gives the same proportions, so the constraint can be one more equation.
    shares = nnls(np.vstack([errors, np.ones(errors.shape[1])]), np.eye(len(errors) + 1)[-1])[0]
    return shares / shares.sum()


def _concatenate_inputs(contexts: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.hstack([actions, contexts], dtype=float)


def _build_interactions(contexts: np.ndarray, actions: np.ndarray) -> np.ndarray:
    products = (contexts[:, :, None] * actions[:, None]).reshape(len(contexts), -1)
    # Longer columns are penalised less: an action's own effect should be shrunk least.
    return np.hstack([2 * actions, actions**2, contexts, products], dtype=float)


def _cross_fit(data: EncodedLog, regressor: Any, combine_inputs: Callable[..., np.ndarray]) -> np.ndarray:
    """Return out-of-fold (rows, slots) predictions. `combine_inputs(contexts, actions)` is the design matrix."""
    action_table, weights = data.encoding.build_action_table(), data.log.reward_weights
    log, slots, (centre, scale) = data.log, data.slot_actions, data.encoding.reward_scaler

    def build_design(rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        if log.candidates is not None:
            inputs = data.encoding.scale_actions(log.candidates[rows[:, None], actions])
        else:
            inputs = actions[..., None] if log.labels is None else action_table[actions]
        contexts = np.repeat(data.contexts[rows], actions.shape[1], axis=0)
        return combine_inputs(contexts, inputs.reshape(len(contexts), -1))

    def predict_rewards(model: Any, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        parts, floats = [], len(rows) * build_design(rows[:1], actions[:1]).size
        for part in np.array_split(np.arange(len(rows)), min(len(rows), -(-floats // DESIGN_FLOATS))):
            inputs = build_design(rows[part], actions[part])
            parts.append(
                model.predict_proba(inputs) @ model.classes_
                if is_classifier(model)
                else model.predict(inputs)
            )
        return centre + scale * np.concatenate(parts, dtype=float).reshape(actions.shape)

    predictions = np.empty(slots.shape)
    for fold in range(FOLD_COUNT):
        rows = data.folds.get_rows(fold)
        others = np.concatenate(
            [data.folds.get_rows((fold + offset) % FOLD_COUNT) for offset in range(1, FOLD_COUNT)]
        )
        arguments = {}
        if weights is not None:
            others = others[weights[others] > 0]
            arguments = (
                {"sample_weight": weights[others]} if has_fit_parameter(regressor, "sample_weight") else {}
            )
        # Rounding keeps the fit the same whatever the reward's unit.
        outcomes = ((log.rewards[others] - centre) / scale).astype(np.float32).astype(float)
        try:
            model = clone(regressor).fit(build_design(others, slots[others, :1]), outcomes, **arguments)
        except (ValueError, TypeError) as error:
            raise InputError(f"The reward model could not be fitted: {error}") from error
        predictions[rows] = predict_rewards(model, rows, slots[rows])
    if not np.isfinite(predictions).all():
        raise InputError("The reward model's predictions are not all finite.")
    return predictions
