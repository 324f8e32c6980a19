"""The return to estimate, and discounted sums over its horizon."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# A discount factor below this counts as 0.
MIN_STEP_WEIGHT = 1e-3
# Each Bellman backup looks one step further, so bootstrapping cannot reach far in a few thousand updates.
MAX_BOOTSTRAPPED_STEPS = 101
SHORT_DISCOUNT = 0.98


def sum_discounts(discount: Tensor | float, steps: Tensor | float) -> Tensor:
    """Return Σ_{t < steps} discount^t = (1 - discount^steps) / (1 - discount). `steps` may be 0, or infinite.

    >>> sum_discounts(0.5, torch.tensor([0, 2, math.inf])).tolist()
    [0.0, 1.5, 2.0]
    """
    if not isinstance(discount, Tensor):
        discount = torch.full_like(torch.as_tensor(steps), discount, dtype=torch.float64)
    return torch.where(discount == 1, steps, (1 - discount**steps) / (1 - discount))


class Objective(NamedTuple):
    """The return Σ_{t < horizon} discount^t r_t (Sutton and Barto 2018, section 3.3). None is an infinite horizon.

    >>> Objective(0.5, None).mass, Objective(0.5, None).effective_horizon
    (2.0, 10)
    """

    discount: float
    horizon: int | None

    @property
    def steps(self) -> float:
        return math.inf if self.horizon is None else self.horizon

    @property
    def mass(self) -> float:
        """The return of a reward of 1 at every step."""
        return self.steps if self.discount == 1 else (1 - self.discount**self.steps) / (1 - self.discount)

    @property
    def effective_horizon(self) -> int:
        if self.discount == 1:
            return int(self.steps)
        decay_steps = math.log(MIN_STEP_WEIGHT) / math.log(self.discount) if self.discount else 1
        return int(min(self.steps, max(1, math.ceil(decay_steps))))

    @property
    def unit(self) -> str:
        span = "an unlimited horizon" if self.horizon is None else f"{self.horizon:,} steps"
        kind = "undiscounted return" if self.discount == 1 else f"return discounted by {self.discount:g}"
        return f"{kind} over {span}"

    def truncate_for_bootstrap(self) -> "Objective":
        """Return the objective that value-based workers solve: this one, or a shorter one if it is too long."""
        if self.mass > MAX_BOOTSTRAPPED_STEPS:
            return Objective(min(self.discount, SHORT_DISCOUNT), None)
        return self if self.discount**self.steps > MIN_STEP_WEIGHT else Objective(self.discount, None)


def compute_steady_return(rewards: Tensor, hazards: Tensor, objective: Objective) -> Tensor:
    """Return Σ_{t < horizon} (discount * (1 - hazards))^t * rewards, for a constant reward and termination rate.

    >>> compute_steady_return(torch.tensor(3.0), torch.tensor(0.5), Objective(1.0, None)).item()
    6.0
    """
    return rewards * sum_discounts(objective.discount * (1 - hazards.double().clamp(0, 1)), objective.steps)


def compute_survival(hazards: Tensor) -> Tensor:
    """Return the discrete survival function prod(1 - hazards[..., :t]) for each step t (Kaplan and Meier 1958).

    >>> compute_survival(torch.tensor([0.5, 0.5, 0.0])).tolist()
    [1.0, 0.5, 0.25]
    """
    return torch.nn.functional.pad((1 - hazards.double()).clamp_min(0).cumprod(-1)[..., :-1], (1, 0), value=1)


def compute_step_weights(hazards: Tensor, discount: float) -> Tensor:
    """Return discount**t * prod(1 - hazards[..., :t]) for each step t.

    >>> compute_step_weights(torch.tensor([0.5, 0.0]), 0.9).tolist()
    [1.0, 0.45]
    """
    times = torch.arange(hazards.shape[-1], dtype=torch.float64, device=hazards.device)
    return compute_survival(hazards) * discount**times


def compute_expected_return(rewards: Tensor, hazards: Tensor, objective: Objective) -> Tensor:
    """Return Σ_t step_weight_t * rewards_t, from each step's mean reward and termination rate on the last axis.

    Steps beyond the last one given are extrapolated at the mean rates of the second half.

    >>> compute_expected_return(torch.tensor([1.0, 2.0]), torch.zeros(2), Objective(1.0, 4)).item()
    7.0
    """
    steps = int(min(rewards.shape[-1], objective.steps))
    rewards, hazards = rewards[..., :steps].double(), hazards[..., :steps].double()
    weights = compute_step_weights(hazards, objective.discount)
    observed = (weights * rewards).sum(-1)
    if steps == objective.horizon:
        return observed
    remaining = Objective(objective.discount, objective.horizon and objective.horizon - steps)
    tail = compute_steady_return(
        rewards[..., steps // 2 :].mean(-1), hazards[..., steps // 2 :].mean(-1), remaining
    )
    return observed + weights[..., -1] * objective.discount * (1 - hazards[..., -1]) * tail
