"""The learning-rate schedule of the workers and the ranker."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

WARMUP_STEPS = 50
DECAY_FRACTION = 0.7


def compute_rate_factor(step: int, total_steps: float) -> float:
    """Warm up linearly, hold, then decay linearly to zero over the last 70% of `total_steps`.

    >>> [round(compute_rate_factor(step, 1000), 2) for step in (0, 100, 650, 1000)]
    [0.02, 1.0, 0.5, 0.0]
    """
    warmup = (step + 1) / min(WARMUP_STEPS, total_steps / 10)
    return max(min(warmup, 1.0, (1 - step / total_steps) / DECAY_FRACTION), 0.0)


class WarmupDecayLR(LambdaLR):
    """`compute_rate_factor` as a scheduler. With no positive `total_steps` it never decays."""

    def __init__(self, optimizer: Optimizer, total_steps: float) -> None:
        total_steps = total_steps if total_steps > 0 else math.inf
        super().__init__(optimizer, lambda step: compute_rate_factor(step, total_steps))

    def seek(self, step: int) -> None:
        """Set the rates of `step`. A checkpoint may have no scheduler state, or another `total_steps`."""
        self.last_epoch = step
        for group, base, factor in zip(
            self.optimizer.param_groups, self.base_lrs, self.lr_lambdas, strict=True
        ):
            group["lr"] = base * factor(step)
