"""An episode log as the arrays that the transition ensemble and the value regressions take."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.folds import FoldSplit, split_clusters
from opecast.data.bandit.log import Target
from opecast.data.episodes.log import EpisodeLog
from opecast.functional.feature_maps import compute_principal_components, remove_linear_fit, standardize

MAX_CODE_SIZE, MAX_TARGET_INPUTS, MAX_NEXT_STATE_RESPONSES = 32, 8, 12
# The ensemble has an output for each response and each entry of the action's code.
MAX_OUTPUTS = 256
# The centres of the radial basis for a standardised continuous action.
ACTION_KNOTS = np.linspace(-2, 2, 5)


def compute_returns_to_go(log: EpisodeLog, discount: float) -> np.ndarray:
    returns = log.decisions.rewards.copy()
    for rows in reversed(log.rows_by_step[1:]):
        returns[rows - 1] += discount * returns[rows]
    return returns


@dataclass(frozen=True)
class EpisodeInputs:
    """Every array is float32 and has a row for each row of `log`. Folds keep episodes and clusters whole.

    `history` has standardised summaries of the earlier steps, where the context alone is not a Markov state.
    """

    log: EpisodeLog
    seed: int = 0
    history: np.ndarray | None = None

    @cached_property
    def folds(self) -> FoldSplit:
        clusters = self.log.decisions.cluster_codes
        return split_clusters(self.log.episode_indices if clusters is None else clusters, self.seed)

    @cached_property
    def fold_ids(self) -> np.ndarray:
        ids = np.empty(len(self.log.steps), np.int64)
        ids[self.folds.order] = np.repeat(np.arange(len(self.folds.edges) - 1), np.diff(self.folds.edges))
        # The split may divide a very large cluster, but must not divide an episode.
        return ids[self.log.first_rows][self.log.episode_indices]

    @cached_property
    def _encoded(self) -> tuple[BanditEncoding, np.ndarray]:
        # A category with many levels is described by its mean return, since single rewards may all be 0.
        decisions = replace(self.log.decisions, rewards=compute_returns_to_go(self.log, self.log.discount))
        encoding = BanditEncoding.fit([decisions])
        return encoding, encoding.encode_training_contexts(decisions, self.folds)

    @property
    def encoding(self) -> BanditEncoding:
        return self._encoded[0]

    @property
    def contexts(self) -> np.ndarray:
        return self._encoded[1]

    @cached_property
    def step_inputs(self) -> np.ndarray:
        """The step, with more resolution near the start and the horizon, where values change fastest."""
        steps, remaining = self.log.steps, self.log.horizon - 1 - self.log.steps
        return standardize(np.stack([steps, 0.6**steps, 0.6**remaining], 1))

    @cached_property
    def target_inputs(self) -> np.ndarray:
        """The targets' actions, because values and ratios jump where a target's rule does."""
        codes = [self.encode_target(target) for target in self.log.decisions.targets.values()]
        components = compute_principal_components(np.hstack([self.codes[:, :1], *codes]), MAX_TARGET_INPUTS)
        return components / max(components.std(0).max(initial=0), 1)

    @cached_property
    def states(self) -> np.ndarray:
        history = [] if self.history is None else [self.history]
        return np.hstack([self.contexts, *history, self.step_inputs, self.target_inputs])

    @cached_property
    def _action_table(self) -> np.ndarray:
        """A code for each label. It has mean 0 under the logger, so a code of 0 stands for its average action."""
        table = self.encoding.build_action_table()[
            self.encoding.get_action_codes(self.log.decisions.labels or ())
        ]
        shares = self.log.decisions.action_counts / len(self.log.steps)
        table = table - shares @ table
        variances, axes = np.linalg.eigh(table.T * shares @ table)
        is_kept = variances > 1e-9
        return table @ axes[:, is_kept][:, ::-1][:, :MAX_CODE_SIZE] / np.sqrt(variances[is_kept].sum() or 1)

    def _encode_actions(self, actions: np.ndarray) -> np.ndarray:
        if self.log.decisions.labels is not None:
            return self._action_table[actions]
        scaled = self.encoding.scale_actions(actions[:, None]).clip(-4, 4)
        return np.hstack([scaled, (scaled**2 - 1) / 4, (np.exp(-((scaled - ACTION_KNOTS) ** 2)) - 0.3) / 2])

    def encode_target(self, target: Target) -> np.ndarray:
        """Return the expectation of `codes` under `target`."""
        slots = zip(target.actions.T, target.mass.T, strict=True)
        mean = sum(self._encode_actions(actions) * mass[:, None] for actions, mass in slots)
        return np.column_stack([np.ones(len(target.mass)), mean]).astype(np.float32)

    @cached_property
    def codes(self) -> np.ndarray:
        """A constant 1, then the logged action's code. Every model is linear in these."""
        actions = self.log.decisions.actions
        return self.encode_target(Target(actions[:, None], np.ones((len(actions), 1)), None))

    @cached_property
    def responses(self) -> np.ndarray:
        """What follows a decision: returns over several time scales, the episode's end and the next context."""
        log = self.log
        returns = [compute_returns_to_go(log, log.discount * factor) for factor in (0.0, 0.7, 0.9, 1.0)]
        outcomes = np.stack([*returns, log.is_terminal & (log.steps < log.horizon - 1)], 1)
        # The regressions have linear terms of their own, so the features need only learn what those leave.
        contexts = self.contexts if self.history is None else np.hstack([self.contexts, self.history])
        changes, rows = np.zeros_like(contexts), np.flatnonzero(~log.is_last)
        changes[rows] = remove_linear_fit(contexts[rows + 1], self.states[rows])
        count = min(MAX_NEXT_STATE_RESPONSES, max(MAX_OUTPUTS // self.codes.shape[1] - outcomes.shape[1], 2))
        components = compute_principal_components(changes, count)
        return np.hstack([standardize(outcomes), components / max(components.std(0).max(initial=0), 1)])
