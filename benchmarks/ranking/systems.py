"""Simulated control systems, vectorised over episodes. They draw from torch's global generator."""

from dataclasses import dataclass

import torch
from torch import Tensor

Step = tuple[Tensor, Tensor, Tensor]  # the next state, the reward, and whether the episode terminates


class System:
    """Continuous actions lie in [-1, 1], and discrete ones are one-hot. The observation is a prefix of the state."""

    observation_size: int
    action_size: int
    discrete: bool
    horizon: int

    def reset(self, count: int) -> Tensor:
        raise NotImplementedError

    def step(self, states: Tensor, actions: Tensor, time: int) -> Step:
        raise NotImplementedError

    def observe(self, states: Tensor) -> Tensor:
        return states[:, : self.observation_size]


def create_false_flags(states: Tensor) -> Tensor:
    return torch.zeros(len(states), dtype=torch.bool)


@dataclass
class RandomSystem(System):
    """x' = x A + u B + tanh([x, u] W) C + noise, with random matrices and a random goal."""

    observation_size: int = 4
    action_size: int = 2
    horizon: int = 50
    discrete: bool = False
    hidden_size: int = 0
    delay: int = 0  # 70% of a command acts this many steps late
    jump_rate: float = 0.0
    sensor_noise: float = 0.0
    gain_spread: float = 0.0  # each episode has its own unobserved actuator gain
    reward: str = "quadratic"  # or "bump", "sparse", "final"
    termination: str = "none"  # or "bounds", "hazard"

    def __post_init__(self) -> None:
        size = self.size = self.observation_size + self.hidden_size
        control_size = self.control_size = 2 if self.discrete else self.action_size
        skew = torch.randn(size, size) * 0.15 / size**0.5
        self.transition = torch.linalg.matrix_exp(skew - skew.T) * (0.85 + 0.12 * torch.rand(size))
        self.control = torch.randn(control_size, size) * 0.25 / control_size**0.5
        self.projection = torch.randn(size + control_size, 12) * 1.3 / (size + control_size) ** 0.5
        self.readout = torch.randn(12, size) * 0.04
        self.commands = torch.randn(self.action_size, control_size).clamp(-1.5, 1.5)
        self.noise = 0.02 + 0.13 * float(torch.rand(()))
        self.goal, self.jump = 0.5 * torch.randn(2), 1.5 * torch.randn(size)

    def reset(self, count: int) -> Tensor:
        gains = 1 + self.gain_spread * (2 * torch.rand(count, 1) - 1)
        pending = torch.zeros(count, self.delay * self.control_size)
        return torch.cat([0.5 * torch.randn(count, self.size), gains, pending], 1)

    def observe(self, states: Tensor) -> Tensor:
        observations = super().observe(states)
        return observations + self.sensor_noise * torch.randn_like(observations)

    def step(self, states: Tensor, actions: Tensor, time: int) -> Step:
        x, gains, pending = states.tensor_split([self.size, self.size + 1], 1)
        applied = command = actions @ self.commands if self.discrete else actions
        if self.delay:
            applied = 0.3 * command + 0.7 * pending[:, : self.control_size]
            pending = torch.cat([pending[:, self.control_size :], command], 1)
        drift = (torch.cat([x, applied], 1) @ self.projection).tanh() @ self.readout
        x = x @ self.transition + gains * applied @ self.control + drift + self.noise * torch.randn_like(x)
        x = x + self.jump * (torch.rand(len(x), 1) < self.jump_rate)
        distance, effort = (x[:, :2] - self.goal).square().sum(1), 0.1 * command.square().mean(1)
        terminals = create_false_flags(x)
        if self.termination == "bounds":
            terminals = x[:, :2].abs().amax(1) > 1.5
        elif self.termination == "hazard":
            terminals = torch.rand(len(x)) < 0.15 * (2 * x[:, 1:3].norm(dim=1) - 4).sigmoid()
        if self.reward == "final":
            terminals = terminals | (time == self.horizon - 1)
        rewards = {
            "quadratic": -distance - effort,
            "bump": (-distance).exp() - effort + 0.2 + 0.1 * torch.randn(len(x)),
            "sparse": (distance < 0.15).float(),
            "final": (torch.rand(len(x)) < (-distance).exp()).float() * (time == self.horizon - 1),
        }
        return torch.cat([x, gains, pending], 1), rewards[self.reward], terminals


class Pendulum(System):
    """Swing up a pendulum whose torque is too weak to lift it directly."""

    observation_size, action_size, discrete, horizon = 3, 1, False, 100

    def reset(self, count: int) -> Tensor:
        return (2 * torch.rand(count, 2) - 1) * torch.tensor([torch.pi, 1])

    def observe(self, states: Tensor) -> Tensor:
        return torch.stack([states[:, 0].cos(), states[:, 0].sin(), states[:, 1] / 4], 1)

    def step(self, states: Tensor, actions: Tensor, time: int) -> Step:
        angle, speed = states.T
        speed = (speed + 0.75 * angle.sin() + 0.45 * actions[:, 0]).clamp(-8, 8)
        rewards = 2 * angle.cos() - 2 - 0.05 * speed**2
        return torch.stack([angle + 0.05 * speed, speed], 1), rewards, create_false_flags(states)


class CartPole(System):
    """Balance a pole under random pushes, with a reward of 1 until it falls."""

    observation_size, action_size, discrete, horizon = 4, 2, True, 120

    def reset(self, count: int) -> Tensor:
        return 0.2 * torch.rand(count, 4) - 0.1

    def observe(self, states: Tensor) -> Tensor:
        return states * torch.tensor([1, 1, 8, 1])

    def step(self, states: Tensor, actions: Tensor, time: int) -> Step:
        _, velocity, angle, speed = states.T
        force = 10 * (actions[:, 1] - actions[:, 0]) + 4 * torch.randn(len(states))
        push = (force + 0.05 * speed**2 * angle.sin()) / 1.1
        torque = (9.8 * angle.sin() - push * angle.cos()) / (2 / 3 - 0.045 * angle.cos() ** 2)
        states = states + 0.03 * torch.stack(
            [velocity, push - 0.045 * torque * angle.cos(), speed, torque], 1
        )
        return states, torch.ones(len(states)), (states[:, 0].abs() > 2.4) | (states[:, 2].abs() > 0.21)


class Grid(System):
    """Reach the far corner of a slippery grid that has holes."""

    observation_size, action_size, discrete, horizon = 2, 4, True, 40
    moves = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])

    def __init__(self) -> None:
        self.rewards = -(torch.rand(7, 7) < 0.1).float()
        self.rewards[:2, :2], self.rewards[6, 6] = 0, 3

    def reset(self, count: int) -> Tensor:
        return torch.randint(2, (count, 2)).float()

    def observe(self, states: Tensor) -> Tensor:
        return states / 3 - 1

    def step(self, states: Tensor, actions: Tensor, time: int) -> Step:
        slips = torch.rand(len(states), 1) < 0.2
        moves = torch.where(slips, self.moves[torch.randint(4, (len(states),))], actions @ self.moves)
        states = (states + moves).clamp(0, 6)
        rewards = self.rewards[states[:, 0].long(), states[:, 1].long()]
        return states, rewards - 0.02, rewards != 0


class Queues(System):
    """One server chooses among three queues with Poisson arrivals and unequal holding costs."""

    observation_size, action_size, discrete, horizon = 3, 3, True, 60

    def __init__(self) -> None:
        self.rates, self.costs = 0.3 + 0.5 * torch.rand(3), 0.3 + torch.rand(3)

    def reset(self, count: int) -> Tensor:
        return torch.randint(4, (count, 3)).float()

    def observe(self, states: Tensor) -> Tensor:
        return states / 4 - 1

    def step(self, states: Tensor, actions: Tensor, time: int) -> Step:
        served = actions * torch.randint(1, 5, (len(states), 1))
        states = ((states - served).clamp_min(0) + torch.poisson(self.rates.expand_as(states))).clamp_max(15)
        return states, -states @ self.costs, create_false_flags(states)


class Inventory(System):
    """Orders arrive two steps late and are not observed until then. Demand is lognormal, and unmet demand is lost."""

    observation_size, action_size, discrete, horizon = 1, 1, False, 60

    def reset(self, count: int) -> Tensor:
        return torch.rand(count, 3) * torch.tensor([4.0, 0, 0])

    def observe(self, states: Tensor) -> Tensor:
        return states[:, :1] / 4 - 1

    def step(self, states: Tensor, actions: Tensor, time: int) -> Step:
        stock, orders = (states[:, 0] + states[:, 1]).clamp_max(20), 2 * (actions[:, 0] + 1)
        sales = stock.minimum((0.3 + 0.8 * torch.randn(len(states))).exp())
        rewards = 3 * sales - orders - 0.2 * stock
        return torch.stack([stock - sales, states[:, 2], orders], 1), rewards, create_false_flags(states)
