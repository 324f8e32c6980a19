"""Simulated ranking tasks: a system, policies trained on it, a log by other policies, and true returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.ranking.systems import System
from opecast.policies.distributions import sample_categorical
from opecast.policies.network import network_policy
from opecast.policies.protocol import Policy

CANDIDATE_COUNT, TRUTH_EPISODE_COUNT = 10, 1500
FEATURE_COUNT, POPULATION_SIZE, ELITE_COUNT, TRIAL_COUNT = 8, 40, 10, 8
LOGIT_SCALE = 3.0
LOGGERS = ("narrow", "mixed", "random")


class Task(NamedTuple):
    log: Any
    policies: Any
    returns: dict[str, float]
    horizon: int


def simulate_episodes(system: System, act: Callable[[Tensor], Tensor], count: int) -> dict[str, Tensor]:
    """Return D4RL's arrays as (episodes, horizon, ...), and `alive`, which is False after a terminal."""
    states, alive, rows = system.reset(count), torch.ones(count, dtype=torch.bool), []
    observations = system.observe(states)
    for time in range(system.horizon):
        actions = act(observations)
        states, rewards, terminals = system.step(states, actions, time)
        next_observations = system.observe(states)
        timeouts = ~terminals & (time == system.horizon - 1)
        rows.append((observations, actions, rewards * alive, next_observations, terminals, timeouts, alive))
        observations, alive = next_observations, alive & ~terminals
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts", "alive")
    return {name: torch.stack(column, 1) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def simulate_policy(system: System, policy: Policy, count: int) -> dict[str, Tensor]:
    return simulate_episodes(
        system, lambda states: policy.act(states, torch.randn(count, system.action_size)), count
    )


class TrainingRun:
    """The cross-entropy method, on the last layer of a network with random hidden features."""

    def __init__(self, system: System, iteration_count: int = CANDIDATE_COUNT) -> None:
        self.system, size = system, system.observation_size
        self.weight = torch.cat([0.6 * torch.eye(size), torch.randn(FEATURE_COUNT, size) / size**0.5])
        self.bias = torch.cat([torch.zeros(size), torch.randn(FEATURE_COUNT)])
        self.snapshots = [0.15 * torch.randn(size + FEATURE_COUNT, system.action_size)]
        for _ in range(iteration_count):
            population = self.snapshots[-1] + 0.3 * torch.randn(POPULATION_SIZE, *self.snapshots[0].shape)
            elite = self.compute_returns(population).topk(ELITE_COUNT).indices
            self.snapshots.append(population[elite].mean(0))

    def compute_returns(self, population: Tensor) -> Tensor:
        readouts = population.repeat_interleave(TRIAL_COUNT, 0)

        def act(observations: Tensor) -> Tensor:
            outputs = ((observations @ self.weight.T + self.bias).tanh()[..., None] * readouts).sum(1)
            if self.system.discrete:
                return sample_categorical(LOGIT_SCALE * outputs, torch.randn_like(outputs))
            return outputs.tanh()

        returns = simulate_episodes(self.system, act, len(readouts))["rewards"].sum(1)
        return returns.view(-1, TRIAL_COUNT).mean(1)

    def build_policy(self, index: int, noise: float, gain: float = 1.0) -> Policy:
        """`noise` is a standard deviation before the tanh, or sets the temperature of discrete actions."""
        system, readout = self.system, gain * self.snapshots[index].T
        if system.discrete:
            readout = readout * LOGIT_SCALE / (0.5 + 3 * noise)
        layers = [(self.weight, self.bias), (readout, torch.zeros(system.action_size))]
        if not noise or system.discrete:
            return network_policy(
                layers, "tanh", ("categorical" if noise else "argmax") if system.discrete else "tanh"
            )
        log_std = torch.full((system.action_size,), noise).log()
        return network_policy(layers, "tanh", "tanh_gaussian", (None, log_std))


def build_task(create_system: Callable[[], System], seed: int, index: int) -> Task:
    """`index` selects the logger. The seed's parity selects candidates from one run or of mixed origin."""
    torch.manual_seed(seed)
    system = create_system()
    runs = [TrainingRun(system) for _ in range(2)]
    if seed % 2:
        noises, gains = (0.0, 0.1, 0.3, 0.6), 0.4 + 1.6 * torch.rand(CANDIDATE_COUNT)
        snapshots = torch.randperm(CANDIDATE_COUNT + 1).tolist()
        candidates = [
            runs[row % 2].build_policy(snapshots[row], noises[row // 2 % 4], float(gain))
            for row, gain in enumerate(gains)
        ]
    else:
        candidates = [runs[0].build_policy(row, 0.15) for row in range(CANDIDATE_COUNT)]
    loggers = {
        "narrow": [runs[0].build_policy(4, 0.25)],
        "mixed": [runs[1].build_policy(snapshot, 0.4) for snapshot in (0, 3, 7)],
        "random": [runs[1].build_policy(0, 1.0, gain=0.0)],
    }[LOGGERS[index % 3]]
    step_count = int(torch.randint(5000, 15_000, ())) // len(loggers)
    parts = []
    for logger in loggers:
        episodes = simulate_policy(system, logger, step_count // 5)
        alive = episodes.pop("alive")
        alive &= (alive.sum(1).cumsum(0) <= step_count)[:, None]
        parts.append({name: column[alive] for name, column in episodes.items()})
    log = {name: torch.cat([part[name] for part in parts]).numpy() for name in parts[0]}
    if system.discrete:
        log["actions"] = log["actions"].argmax(1)
    policies, returns = {f"policy_{row}": policy for row, policy in enumerate(candidates)}, {}
    for name, policy in policies.items():
        torch.manual_seed(seed)
        returns[name] = float(simulate_policy(system, policy, TRUTH_EPISODE_COUNT)["rewards"].sum(1).mean())
    return Task(log, policies, returns, system.horizon)
