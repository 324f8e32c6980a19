"""A simulated multi-step world: how it logs episodes, and how its true values are computed."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import softmax

# A state maps names to arrays with one entry per episode. Names that start with "_" are hidden from the log.
State = dict[str, np.ndarray]
# Returns (episodes, actions) probabilities or, for a continuous action, its mean.
Policy = Callable[[State, int], np.ndarray]


@dataclass(frozen=True)
class World:
    """`advance(state, actions, step, rng)` updates the state, and returns the rewards and which episodes end."""

    horizon: int
    episode_count: int
    start: Callable[[int, np.random.Generator], State]
    advance: Callable[[State, np.ndarray, int, np.random.Generator], tuple[np.ndarray, np.ndarray | bool]]
    logger: Policy
    targets: dict[str, Policy]
    has_propensities: bool = True
    discount: float = 1.0
    cut_off_rate: float = 0.0
    action_std: float = 0.0
    exact_values: dict[str, float] = field(default_factory=dict)
    observe: Callable[[State], State] = field(default=lambda state: state)

    def _sample_actions(self, output: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return output if self.action_std else (output.cumsum(1)[:, :-1] < rng.random((len(output), 1))).sum(1)

    def compute_value(self, target: Policy) -> float:
        """Simulate the target on a hundred times the episodes of a log."""
        rng, count = np.random.default_rng(0), 100 * self.episode_count
        state, total = self.start(count, rng), 0.0
        for step in range(self.horizon):
            rewards, ended = self.advance(state, self._sample_actions(target(state, step), rng), step, rng)
            total += self.discount**step * rewards.sum() / count
            state = {name: values[~ended] for name, values in state.items()} if np.any(ended) else state
        return float(total)

    def simulate_log(self, seed: int, count: int | None = None) -> tuple[pd.DataFrame, dict]:
        """Return the table, and the arguments of `opecast.assess` that describe it."""
        rng, ids = np.random.default_rng([seed, 1]), np.arange(count or self.episode_count)
        state, frames, outputs = self.start(len(ids), rng), [], {name: [] for name in self.targets}
        for step in range(self.horizon):
            context = {name: values for name, values in self.observe(state).items() if name[0] != "_"}
            for name, target in self.targets.items():
                outputs[name].append(target(state, step))
            output = self.logger(state, step)
            actions = self._sample_actions(output, rng)
            if self.action_std:
                noise = rng.normal(size=len(ids))
                actions = output + self.action_std * noise
                propensities = np.exp(-(noise**2) / 2) / self.action_std / (2 * np.pi) ** 0.5
            else:
                propensities = output[np.arange(len(ids)), actions]
            rewards, ended = self.advance(state, actions, step, rng)
            ended = np.broadcast_to(ended, len(ids))
            roles = {"action": actions, "reward": rewards, "propensity": propensities, "end": ended}
            frames.append(pd.DataFrame({"id": ids, "step": step, **context, **roles}))
            is_active = ~ended & (rng.random(len(ids)) >= self.cut_off_rate)
            ids, state = ids[is_active], {name: values[is_active] for name, values in state.items()}
            if not len(ids):
                break
        return pd.concat(frames, ignore_index=True), {
            "context": list(context),
            "action": "action",
            "reward": "reward",
            "episode": "id",
            "step": "step",
            "discount": self.discount,
            "terminal": "end" if self.cut_off_rate else None,
            "propensity": "propensity" if self.has_propensities else None,
            "continuous": bool(self.action_std),
            "targets": {name: np.concatenate(parts) for name, parts in outputs.items()},
        }


def choose(actions: np.ndarray, action_count: int = 2, exploration: float = 0.0) -> np.ndarray:
    return np.eye(action_count)[actions.astype(int)] * (1 - exploration) + exploration / action_count


def weigh(*logits: np.ndarray) -> np.ndarray:
    """Return the softmax of the actions' logits, of which the first is 0."""
    return softmax(np.stack(np.broadcast_arrays(0.0, *logits), 1), 1)


def sample_normals(rng: np.random.Generator, count: int, names: str) -> State:
    return {name: rng.normal(size=count) for name in names.split()}
