"""How contexts, actions and rewards enter the ensemble. It is stored, as plain values, in each checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.bandit.folds import FoldSplit
from opecast.data.bandit.log import BanditLog
from opecast.data.tables.encoding import FeatureEncoder
from opecast.data.tables.header import quote_value
from opecast.data.tables.labels import match_labels, merge_labels
from opecast.data.tables.level_statistics import Responses, compute_residuals
from opecast.utilities.errors import InputError

# With more actions, each has a fixed random code of this length instead of a one-hot vector.
MAX_ONE_HOT_ACTIONS = 128
MIN_ROWS_PER_CODE = 100
# A category's level is described by its means for this many groups of actions.
ACTION_GROUP_COUNT = 8


@dataclass(frozen=True)
class BanditEncoding:
    """The encoders and scalers of one or more logs.

    Attributes:
        labels: The actions, or None for continuous actions.
        action_features: Encoded features, a row per label.
        action_scaler: Centres and scales, of the continuous action or of the candidates' features.
        reward_scaler: A reward is `centre + scale * output`. Bernoulli outputs are 0 or 1.
        base_rate: The fraction of Bernoulli outputs that are 1; None for the mixture likelihood.
        has_action_codes: Whether an action's identity is an input, beside its features.
    """

    contexts: FeatureEncoder
    labels: list[str] | None
    action_features: list[list[float]] | None
    action_scaler: list[list[float]] | None
    reward_scaler: list[float]
    base_rate: float | None
    has_action_codes: bool = True

    @classmethod
    def fit(cls, logs: Sequence[BanditLog]) -> "BanditEncoding":
        """One encoding for all of `logs`, so that their uncertainties can be compared."""
        labels = features = scaler = None
        if logs[0].labels is not None:
            labels = merge_labels(log.labels or () for log in logs)
            frames = [log.action_features for log in logs if log.action_features is not None]
            if len(frames) == len(logs):
                encoder = FeatureEncoder.fit(frames)
                codes = np.concatenate([match_labels(labels, log.labels or ()) for log in logs])
                encoded = np.concatenate([encoder.transform(frame) for frame in frames])
                features = encoded[np.unique(codes, return_index=True)[1]].tolist()
        if candidates := [log.candidates for log in logs if log.candidates is not None]:
            scaler = _fit_scaler(np.concatenate([array.reshape(-1, array.shape[-1]) for array in candidates]))
        elif labels is None:
            scaler = _fit_scaler(np.concatenate([log.actions for log in logs])[:, None])
        rewards = np.concatenate([log.rewards for log in logs])
        low, high = float(rewards.min()), float(rewards.max())
        if low < high and np.all((rewards == low) | (rewards == high)):
            reward_scaler, base_rate = [low, high - low], float(np.mean(rewards == high))
        else:
            reward_scaler, base_rate = [values[0] for values in _fit_scaler(rewards[:, None])], None
        responses = Responses(np.empty((0, 0)), 0)
        if any(dtype == "category" for log in logs for dtype in log.features.dtypes):
            responses = _build_responses(logs, labels)
        if all(log.propensities is not None for log in logs):
            # Known propensities need no adjustment, and an input that depends on the row's action would add bias.
            responses = responses._replace(values=responses.values[:, : responses.outcome_count])
        contexts = FeatureEncoder.fit([log.features for log in logs], responses)
        # The codes of many rarely logged actions are noise, and would give a new action an arbitrary prediction.
        is_sparse = len(features or ()) > max(MAX_ONE_HOT_ACTIONS, len(rewards) / MIN_ROWS_PER_CODE)
        return cls(contexts, labels, features, scaler, reward_scaler, base_rate, not is_sparse)

    def to_spec(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "contexts": self.contexts.to_spec()
        }

    @classmethod
    def from_spec(cls, spec: dict[str, Any]) -> "BanditEncoding":
        return cls(**{**spec, "contexts": FeatureEncoder.from_spec(spec["contexts"])})

    @property
    def has_candidates(self) -> bool:
        return self.labels is not None and self.action_scaler is not None

    @property
    def action_size(self) -> int:
        if self.action_scaler is not None:
            return len(self.action_scaler[0])
        code_size = min(len(self.labels or ()), MAX_ONE_HOT_ACTIONS) * self.has_action_codes
        return code_size + len((self.action_features or [[]])[0])

    @property
    def has_level_means(self) -> bool:
        return any(getattr(part, "statistics", None) for part in self.contexts.parts)

    def encode_in_sample_contexts(self, log: BanditLog) -> np.ndarray:
        """The contexts with level means that include each row's own reward. They must never reach an estimate."""
        return self.contexts.transform(log.features, _build_responses([log], self.labels))

    def encode_training_contexts(self, log: BanditLog, folds: FoldSplit) -> np.ndarray:
        """The contexts of the log that a model trains on. No input depends on a reward in the row's own fold."""
        if not self.has_level_means:
            return self.contexts.transform(log.features)
        fold_ids = np.empty(len(log), np.int32)
        fold_ids[folds.order] = np.repeat(np.arange(len(folds.edges) - 1), np.diff(folds.edges))
        return self.contexts.transform(
            log.features, _build_responses([log], self.labels)._replace(folds=fold_ids)
        )

    def build_action_table(self) -> np.ndarray:
        """float32 inputs for each label."""
        label_count = len(self.labels or ())
        codes = np.eye(min(label_count, MAX_ONE_HOT_ACTIONS))
        if label_count > MAX_ONE_HOT_ACTIONS:
            # The legacy generator's stream is frozen, so a stored checkpoint gets the same codes again.
            codes = np.random.RandomState(0).choice([-0.25, 0.25], (label_count, MAX_ONE_HOT_ACTIONS))
        features = np.array(self.action_features or np.empty((label_count, 0)), np.float32)
        return np.hstack([codes, features], dtype=np.float32) if self.has_action_codes else features

    def get_action_codes(self, labels: Sequence[Any]) -> np.ndarray:
        """The rows of the action table for these labels."""
        codes = match_labels(self.labels or (), labels)
        if (codes < 0).any():
            raise InputError(
                f"The model was not trained with the action {quote_value(labels[int(codes.argmin())])}."
            )
        return codes

    def scale_rewards(self, rewards: np.ndarray) -> np.ndarray:
        centre, scale = self.reward_scaler
        scaled = ((rewards - centre) / scale).astype(np.float32)
        if self.base_rate is not None and not ((scaled == 0) | (scaled == 1)).all():
            raise InputError(
                f"The model is for rewards of {centre:g} or {centre + scale:g}, and this log has others."
            )
        return scaled

    def scale_actions(self, values: np.ndarray) -> np.ndarray:
        """Continuous actions (..., 1) or candidates' features (..., features), standardised."""
        centre, scale = np.array(self.action_scaler)
        return np.nan_to_num((values - centre) / scale).clip(-1e3, 1e3).astype(np.float32)


def build_tensor_spec(
    context_size: int, action_count: int | None, binary_reward: bool = False
) -> dict[str, Any]:
    """The spec of an ensemble that is fed standardised tensors. `action_count` is None for continuous actions."""
    contexts = FeatureEncoder.fit([pd.DataFrame({f"x{index}": [-1.0, 1.0] for index in range(context_size)})])
    labels = None if action_count is None else list(map(str, range(action_count)))
    action_scaler = None if labels else [[0.0], [1.0]]
    encoding = BanditEncoding(
        contexts, labels, None, action_scaler, [0.0, 1.0], 0.5 if binary_reward else None
    )
    return {"encoding": encoding.to_spec(), "rows": None}


def _build_responses(logs: Sequence[BanditLog], labels: list[str] | None) -> Responses:
    """The reward, its products with the action, and the action itself."""
    rewards = np.concatenate([log.rewards for log in logs])
    if labels is None:
        actions = np.concatenate([log.actions for log in logs])[:, None]
    else:
        codes = np.concatenate([match_labels(labels, log.labels or ())[log.actions] for log in logs])
        actions = codes[:, None] % ACTION_GROUP_COUNT == np.arange(1, min(len(labels), ACTION_GROUP_COUNT))
    actions, rewards = (_standardise(values) for values in (actions, rewards[:, None]))
    outcomes = _standardise(compute_residuals(rewards, actions))
    return Responses(np.hstack([outcomes, _standardise(outcomes * actions), actions]), 1 + actions.shape[1])


def _standardise(values: np.ndarray) -> np.ndarray:
    return ((values - values.mean(0)) / values.std(0, float).clip(1e-300)).astype(np.float32)


def _fit_scaler(values: np.ndarray) -> list[list[float]]:
    varies = np.nanmax(values, axis=0) > np.nanmin(values, axis=0)
    return [np.nanmean(values, axis=0).tolist(), np.where(varies, np.nanstd(values, axis=0), 1.0).tolist()]
