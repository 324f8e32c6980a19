"""Running a block of episodes concurrently, so that the policy acts on a batch."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import gymnasium
import numpy as np
import torch

from opecast.data.simulation.parallel import DeadlineExceeded
from opecast.data.simulation.simulator import BATCH_SIZE, Simulator
from opecast.policies.protocol import Policy
from opecast.utilities.errors import InputError

_NOISE_CHUNK_ROWS = 250


@dataclass
class Episode:
    """`observations` has one more row than the rest."""

    environment: gymnasium.Env
    random: np.random.Generator
    observations: list[np.ndarray]
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    noise: list[np.ndarray] = field(default_factory=list)
    terminated: bool = False
    ended: bool = False


@dataclass(frozen=True)
class EpisodeRunner:
    """Runs named policies. An episode's start and noise depend on its seed alone."""

    simulator: Simulator
    policies: dict[str, Policy]
    deterministic: bool = False

    def compute_returns(
        self, name: str, seeds: Sequence[tuple[int, ...]], discount: float, deadline: float = math.inf
    ) -> list[float]:
        """The return of one episode for each seed."""
        episodes = self._run_episodes(
            name, lambda started: seeds[len(started)] if len(started) < len(seeds) else None, deadline
        )
        return [float(discount ** np.arange(len(episode.rewards)) @ episode.rewards) for episode in episodes]

    def steps(
        self, name: str, seed: tuple[int, ...], count: int, deadline: float = math.inf
    ) -> dict[str, np.ndarray]:
        """`count` steps in D4RL's layout: whole episodes, of which only the last may be truncated."""
        estimator = _StepCountEstimator(self.simulator.horizon)
        episodes = self._run_episodes(
            name,
            lambda started: (*seed, len(started)) if estimator.estimate_total(started) < count else None,
            deadline,
        )
        lengths = [len(episode.rewards) for episode in episodes]
        last_rows = np.cumsum(lengths) - 1
        ends, terminals = np.zeros((2, sum(lengths)), bool)
        ends[last_rows] = ends[count - 1] = True
        terminals[last_rows] = [episode.terminated for episode in episodes]
        arrays = {
            "observations": np.array([row for episode in episodes for row in episode.observations[:-1]]),
            "next_observations": np.array([row for episode in episodes for row in episode.observations[1:]]),
            "actions": np.array([row for episode in episodes for row in episode.actions]),
            "rewards": np.array([reward for episode in episodes for reward in episode.rewards], np.float32),
            "terminals": terminals,
            "timeouts": ends & ~terminals,
        }
        arrays = {key: values[:count] for key, values in arrays.items()}
        if not self.deterministic:
            observations, actions = (
                torch.from_numpy(arrays["observations"]),
                torch.from_numpy(arrays["actions"]),
            )
            if (log_probs := self.policies[name].log_prob(observations, actions)) is not None:
                arrays["infos/action_log_probs"] = log_probs.numpy()
        if self.simulator.discrete:
            indices, labels = arrays["actions"].argmax(1), self.simulator.action_labels
            arrays["actions"] = indices if labels is None else labels[indices]
        return arrays

    @torch.inference_mode()
    def _run_episodes(
        self, name: str, next_seed: Callable[[list[Episode]], tuple[int, ...] | None], deadline: float
    ) -> list[Episode]:
        """Start episodes while `next_seed` gives one, and run each to its end."""
        started: list[Episode] = []
        running: list[Episode] = []
        idle: list[gymnasium.Env] = []
        while True:
            while len(running) < BATCH_SIZE and (seed := next_seed(started)) is not None:
                started.append(
                    self._start_episode(
                        idle.pop() if idle else self.simulator.get_instance(len(running)), seed
                    )
                )
                running.append(started[-1])
            if not running:
                self._check_horizon_reached(started)
                return started
            any_ended = False
            while not any_ended:
                if time.monotonic() > deadline:
                    raise DeadlineExceeded
                any_ended = self._step_episodes(name, running)
            idle += [episode.environment for episode in running if episode.ended]
            running = [episode for episode in running if not episode.ended]

    def _check_horizon_reached(self, episodes: list[Episode]) -> None:
        """Refuse a horizon above a time limit that is built into the environment's own code."""
        longest = max(len(episode.rewards) for episode in episodes)
        lengths = [len(episode.rewards) for episode in episodes if not episode.terminated]
        is_time_limit = len(lengths) >= min(2, len(episodes)) and min(lengths) == longest
        if is_time_limit and longest < (self.simulator.requested_horizon or 0):
            raise InputError(
                f"{self.simulator.name} truncates its episodes after {longest:,} steps, so it cannot run for "
                f"horizon={self.simulator.horizon}. Give horizon={longest}, or raise its own limit."
            )

    def _start_episode(self, environment: gymnasium.Env, seed: tuple[int, ...]) -> Episode:
        random = np.random.default_rng(seed)
        observation, _ = environment.reset(seed=int(random.integers(2**31)))
        return Episode(environment, random, [np.array(self.simulator.flatten(observation), np.float32)])

    def _step_episodes(self, name: str, running: list[Episode]) -> bool:
        """Advance every running episode, and return whether any of them ended."""
        simulator = self.simulator
        for episode in running:
            if not episode.noise:
                noise = episode.random.standard_normal((_NOISE_CHUNK_ROWS, simulator.action_size), np.float32)
                episode.noise = list(noise * (not self.deterministic))
        actions = self.policies[name].act(
            torch.from_numpy(np.array([episode.observations[-1] for episode in running])),
            torch.from_numpy(np.array([episode.noise.pop() for episode in running])),
        )
        rows = actions.numpy().copy()
        if not np.isfinite(rows).all():
            raise InputError(
                f"Policy {name!r} returned an action that is NaN or infinite in {simulator.name}."
            )
        any_ended = False
        for episode, row, action in zip(running, rows, simulator.unflatten(rows), strict=True):
            observation, reward, terminated, truncated, _ = episode.environment.step(action)
            episode.observations.append(np.array(simulator.flatten(observation), np.float32))
            episode.actions.append(row)
            episode.rewards.append(float(reward))
            if terminated or truncated or len(episode.rewards) == simulator.horizon:
                episode.terminated, episode.ended, any_ended = bool(terminated), True, True
        return any_ended


class _StepCountEstimator:
    """Estimates the final step count of the started episodes, so that few surplus steps are simulated."""

    def __init__(self, horizon: int) -> None:
        self._horizon = horizon
        self._finished_count = self._finished_steps = 0

    def estimate_total(self, started: list[Episode]) -> float:
        while self._finished_count < len(started) and started[self._finished_count].ended:
            self._finished_steps += len(started[self._finished_count].rewards)
            self._finished_count += 1
        recent = started[self._finished_count :]
        step_count = self._finished_steps + sum(len(episode.rewards) for episode in recent)
        ages = [len(episode.rewards) for episode in recent if not episode.ended]
        ended = len(started) - len(ages)
        mean_length = step_count / ended if ended else self._horizon
        return step_count + sum(min(self._horizon - age, mean_length) for age in ages)
