"""Logged episodes, validated once and concatenated."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opecast.data.sequential.arrays import clip_outliers, read_actions, read_flags, read_numbers
from opecast.data.sequential.boundaries import Boundaries
from opecast.data.sequential.continuity import count_ages
from opecast.data.sequential.layouts import standardize_arrays
from opecast.policies.spaces import Layout
from opecast.utilities.errors import InputError

if TYPE_CHECKING:
    from opecast.policies.protocol import Policy

FORMAT, FORMAT_KEY = 1, "metadata/opecast_format"
MAX_STEPS = 20_000_000
REQUIRED_ARRAYS = ("observations", "actions", "rewards", "terminals")
# Run directories store the digest of these fields, in this order.
_DIGEST_FIELDS = (
    "observations", "actions", "rewards", "next_observations", "has_next", "terminals", "episode_starts",
    "action_log_probs",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Trajectories:
    """A row per step. A terminal stops bootstrapping; any other end of an episode is a truncation."""

    observations: np.ndarray  # (steps, observation_size) float32
    actions: np.ndarray  # (steps, action_size) float32, one-hot if discrete
    rewards: np.ndarray  # (steps,) float32
    next_observations: np.ndarray  # the row's own observation where `has_next` is False
    has_next: np.ndarray  # (steps,) bool: False where the next state is unknown, even on a terminal row
    terminals: np.ndarray  # (steps,) bool
    episode_starts: np.ndarray  # (steps,) bool
    action_log_probs: np.ndarray | None = None
    discrete: bool = False
    name: str = "trajectories"
    reference_scores: tuple[float, float] | None = None  # the returns that normalise to 0 and to 1
    notes: tuple[str, ...] = ()  # what was assumed while reading, for the report
    observation_layout: Layout | None = None  # the structure of the observations before flattening
    action_labels: np.ndarray | None = None  # (action_size, columns): the logged id of each one-hot column
    clipped_rows: tuple[int, ...] = ()  # rows of the source with an extreme value, which `notes` names

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def observation_size(self) -> int:
        return self.observations.shape[1]

    @property
    def action_size(self) -> int:
        return self.actions.shape[1]

    @property
    def episode_lengths(self) -> np.ndarray:
        return np.diff(np.flatnonzero(self.episode_starts), append=len(self))

    def digest(self) -> str:
        digest = hashlib.sha256()
        for field in _DIGEST_FIELDS:
            if (value := getattr(self, field)) is not None:
                digest.update(np.ascontiguousarray(value).data)
        return digest.hexdigest()

    def load_policies(self, sources: Any) -> "dict[str, Policy]":
        """Load policies that take this log's observations and return its actions."""
        from opecast.policies.loading import load_policies

        return load_policies(
            sources,
            self.observation_size,
            self.action_size,
            self.discrete,
            self.observations,
            observation_layout=self.observation_layout,
            action_labels=self.action_labels,
        )


def from_arrays(
    arrays: Mapping[str, Any],
    name: str = "trajectories",
    reference_scores: tuple[float, float] | None = None,
    time_limit: int | None = None,
) -> Trajectories:
    """Validate arrays in D4RL's layout. `time_limit` is the task's, for a log that has no timeouts."""
    arrays = standardize_arrays(arrays)
    if missing := [
        key for key in REQUIRED_ARRAYS if key not in arrays and (key != "terminals" or "dones" not in arrays)
    ]:
        raise InputError(
            f"it has no {' or '.join(map(repr, missing))}; {', '.join(REQUIRED_ARRAYS)} are needed"
        )
    if not 0 < len(arrays["observations"]) <= MAX_STEPS:
        raise InputError(
            f"it has {len(arrays['observations']):,} steps; between 1 and {MAX_STEPS:,} are needed"
        )
    if (
        np.shape(arrays["rewards"])[:1]
        == np.shape(arrays["actions"])[:1]
        == (len(arrays["observations"]) - 1,)
    ):
        arrays |= {
            "observations": arrays["observations"][:-1],
            "next_observations": arrays["observations"][1:],
        }
    step_count = len(arrays["observations"])
    terminals, ends = _read_end_flags(arrays, step_count)
    actions = read_actions(arrays, step_count)
    values = {"observations": read_numbers(arrays, "observations", step_count), "actions": actions.values}
    values["rewards"] = read_numbers(arrays, "rewards", step_count, 1)
    if "next_observations" in arrays:
        width = values["observations"].shape[1]
        values["next_observations"] = read_numbers(arrays, "next_observations", step_count, width)
    notes, clipped_rows = [], set()
    for key in values:
        # A coordinate that is usually near zero may have real spikes, so its range counts as at least 1.
        values[key], rows, outlier_notes = clip_outliers(key, values[key], float(key != "rewards"), terminals)
        clipped_rows.update(rows)
        notes += outlier_notes

    steps = Boundaries(
        observations=values["observations"],
        actions=values["actions"],
        rewards=values["rewards"][:, 0],
        next_observations=values.get("next_observations"),
        has_next=np.array(arrays.get("has_next", np.ones(step_count)), bool),
        terminals=terminals,
        ends=ends,
        rows=np.arange(step_count),
    )
    steps.resolve(None if "timeouts" in arrays else time_limit, explicit_episodes="has_next" in arrays)
    notes += steps.notes
    if not steps.notes and not arrays.keys() & {
        "timeouts",
        "episode_terminals",
        "next_observations",
        "dones",
    }:
        notes.append("There are no timeouts or next_observations, so only terminals end an episode.")
    if steps.next_observations is None:
        steps.next_observations = steps.observations[np.arange(len(steps.rows)) + steps.has_next]
    elif not steps.has_next.all():
        steps.next_observations = np.where(
            steps.has_next[:, None], steps.next_observations, steps.observations
        )
    log_probs = None
    if "infos/action_log_probs" in arrays:
        log_probs = read_numbers(arrays, "infos/action_log_probs", step_count, 1, finite=False)[steps.rows, 0]
        if not np.isfinite(log_probs).all():
            notes.append("Some logged action probabilities are missing or zero, so none of them was used.")
            log_probs = None
    return Trajectories(
        observations=steps.observations,
        actions=steps.actions,
        rewards=steps.rewards,
        next_observations=steps.next_observations,
        has_next=steps.has_next,
        terminals=steps.terminals,
        episode_starts=np.roll(steps.ends, 1),
        action_log_probs=log_probs,
        discrete=actions.discrete,
        name=name,
        reference_scores=reference_scores,
        notes=tuple(notes),
        observation_layout=arrays.get("observation_layout"),
        action_labels=actions.labels,
        clipped_rows=tuple(sorted(clipped_rows)),
    )


def _read_end_flags(arrays: Mapping[str, Any], step_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the terminals, and all flagged ends of episodes."""
    terminals, timeouts, last_rows = (
        read_flags(arrays, key, step_count) for key in ("terminals", "timeouts", "episode_terminals")
    )
    if "terminals" not in arrays:
        dones = read_flags(arrays, "dones", step_count)
        last_rows, terminals = last_rows | dones, dones & ~timeouts
        # `dones` is also set at the time limit, which shows as a maximum length that many episodes share.
        ages = count_ages(last_rows | timeouts)
        at_limit = dones & (ages == ages.max())
        if not timeouts.any() and ages.max() > 1 and at_limit.sum() >= max(2, 0.05 * dones.sum()):
            terminals &= ~at_limit
    # d3rlpy 1.x may flag both the last step and the row that holds its next observation.
    inner_rows = np.flatnonzero((terminals & ~last_rows)[:-1])
    if (terminals & last_rows)[inner_rows + 1].all():
        terminals[inner_rows] = False
    return terminals, terminals | timeouts | last_rows
