"""A small PPO (Schulman et al. 2017), which makes the demo's and the benchmark's own policies."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor, nn

from opecast.data.simulation.episodes import EpisodeRunner
from opecast.data.simulation.simulator import Simulator
from opecast.policies.distributions import compute_tanh_gaussian_log_prob
from opecast.policies.network import NetworkPolicy, network_policy

DISCOUNT, TRACE_DECAY, CLIP = 0.99, 0.95, 0.2
WIDTH, EPOCHS, BATCH = 64, 8, 500


def train_policies(env: str, seed: int, rounds: int, steps: int) -> Iterator[tuple[NetworkPolicy, float]]:
    """Yield the policy of each round of `steps` steps, with the mean return that it earned there."""
    torch.manual_seed(seed)
    with closing(Simulator(env)) as simulator:
        agent = Agent(simulator.observation_size, simulator.action_size)
        for number in range(rounds):
            policy = agent.policy()
            arrays = EpisodeRunner(simulator, {"learner": policy}).steps("learner", (seed, 2, number), steps)
            log = {key: torch.from_numpy(values) for key, values in arrays.items()}
            yield policy, float(log["rewards"].sum() / (log["terminals"] | log["timeouts"]).sum())
            agent.improve(log, learning_rate=1e-3 * (1 - number / rounds))


def select_snapshots(
    env: str, target_returns: dict[int, list[int]], rounds: int, steps: int
) -> dict[str, NetworkPolicy]:
    """Train once for each seed in `target_returns`, and keep the snapshots that have the nearest returns."""
    torch.set_num_threads(1)
    selected = {}
    for seed, returns in target_returns.items():
        snapshots = dict(enumerate(train_policies(env, seed, rounds, steps)))
        for target in returns:
            _, number = min((abs(earned - target), number) for number, (_, earned) in snapshots.items())
            selected[f"run{seed}_round{number}"] = snapshots.pop(number)[0]
    return selected


class Agent(nn.Module):
    def __init__(self, observation_size: int, action_size: int) -> None:
        super().__init__()
        self.actor, self.critic = _build_mlp(observation_size, action_size), _build_mlp(observation_size, 1)
        self.actor[-1].weight.data *= 0.01
        self.log_std = nn.Parameter(torch.full((action_size,), -0.5))
        self.optimizer = torch.optim.Adam(self.parameters(), fused=True)
        self.shift, self.scale = torch.zeros(observation_size), torch.ones(observation_size)
        self.rounds = 0

    def policy(self) -> NetworkPolicy:
        layers = [(layer.weight, layer.bias) for layer in self.actor[::2]]
        scalers = {"observation_shift": self.shift, "observation_scale": self.scale}
        return network_policy(layers, "tanh", "tanh_gaussian", log_std=(None, self.log_std), **scalers)

    def improve(self, log: dict[str, Tensor], learning_rate: float) -> None:
        self.rounds += 1
        self.shift = self.shift.lerp(log["observations"].mean(0), 1 / self.rounds)
        self.scale = self.scale.lerp(log["observations"].std(0) + 0.01, 1 / self.rounds)
        states, next_states = (
            (log[key] - self.shift) / self.scale for key in ("observations", "next_observations")
        )
        with torch.no_grad():
            values = self.critic(states)[:, 0]
            # Rewards are scaled so that values stay near 1.
            errors = (1 - DISCOUNT) * log["rewards"] - values
            errors += DISCOUNT * self.critic(next_states)[:, 0] * ~log["terminals"]
            advantages = _compute_advantages(errors, log["terminals"] | log["timeouts"])
            targets, advantages = values + advantages, (advantages - advantages.mean()) / advantages.std()
            before = self._log_prob(states, log["actions"])
        self.optimizer.param_groups[0]["lr"] = learning_rate
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(states)).split(BATCH):
                ratio = (self._log_prob(states[rows], log["actions"][rows]) - before[rows]).exp()
                gain = torch.minimum(
                    ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows]
                )
                loss = (self.critic(states[rows])[:, 0] - targets[rows]).square().mean() - gain.mean()
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()

    def _log_prob(self, states: Tensor, actions: Tensor) -> Tensor:
        return compute_tanh_gaussian_log_prob(self.actor(states), self.log_std, actions).sum(-1)


def _build_mlp(inputs: int, outputs: int) -> nn.Sequential:
    hidden = (nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def _compute_advantages(errors: Tensor, ends: Tensor) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016, Eq. 16)."""
    advantages, decays = errors.numpy().copy(), np.where(ends, 0, DISCOUNT * TRACE_DECAY)
    for row in reversed(range(len(advantages) - 1)):
        advantages[row] += decays[row] * advantages[row + 1]
    return torch.from_numpy(advantages)
