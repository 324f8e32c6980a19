"""A simulated task for examples and tests: steer a point on a line to the origin, and keep it there."""

from typing import NamedTuple

import torch
from torch import Tensor

from opecast.policies.network import network_policy
from opecast.policies.protocol import Policy

HORIZON = 30
GAINS = (-0.3, 0.0, 0.2, 0.5, 1.0, 2.0)
LOGGING_GAIN = 0.4


class Example(NamedTuple):
    trajectories: dict  # D4RL's arrays
    policies: dict[str, Policy]
    returns: dict[str, float]  # true, undiscounted, over HORIZON steps


def controller(gain: float, log_std: float = -2.0) -> Policy:
    """Pushes towards the origin in proportion to the distance, and brakes."""
    layer = ([[-gain, -0.5]], [0.0])
    return network_policy([layer], "none", "tanh_gaussian", log_std=(None, [log_std]))


def simulate_episodes(policy: Policy, episodes: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Tensors of shape (episodes, HORIZON, ...). The state is a position and a velocity."""
    state = torch.rand(episodes, 2, generator=generator) * torch.tensor([2.0, 1.0]) - torch.tensor([1.0, 0.5])
    rows = []
    for _ in range(HORIZON):
        action = policy.act(state, torch.randn(episodes, 1, generator=generator))
        velocity = 0.9 * state[:, 1] + 0.2 * action[:, 0]
        next_state = torch.stack([state[:, 0] + 0.2 * velocity, velocity], dim=1)
        rows.append((state, action, (-next_state[:, 0].abs()).exp() - 0.05 * action[:, 0] ** 2, next_state))
        state = next_state
    names = ("observations", "actions", "rewards", "next_observations")
    return {name: torch.stack(column, 1) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def point_mass(episodes: int = 100, seed: int = 0) -> Example:
    """A log by a noisy controller, six other controllers, and their true returns."""
    generator = torch.Generator().manual_seed(seed)
    log = simulate_episodes(controller(LOGGING_GAIN, log_std=-0.3), episodes, generator)
    log["timeouts"] = (torch.arange(HORIZON) == HORIZON - 1).expand(episodes, -1)
    log["terminals"] = torch.zeros_like(log["timeouts"])
    policies = {f"gain_{gain:g}": controller(gain) for gain in GAINS}
    returns = {
        name: float(simulate_episodes(policy, 2000, generator.manual_seed(0))["rewards"].sum(1).mean())
        for name, policy in policies.items()
    }
    return Example({name: column.flatten(0, 1).numpy() for name, column in log.items()}, policies, returns)
