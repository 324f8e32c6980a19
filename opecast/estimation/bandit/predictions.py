"""The fitted models' cross-fitted predictions, which are all that estimation needs from training."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.log import Target
from opecast.functional.uncertainty import Decomposition


@dataclass(frozen=True)
class Predictions:
    """CPU tensors of shape (rows, slots). Slot 0 is the logged action, and each target's actions follow.

    Attributes:
        uncertainty: The ensemble's mean, epistemic variance and aleatoric variance.
        hardness: The three coefficients of the squared-error forecast.
        behaviour: The fitted propensity of each logged action, if the log has none.
        means: The reward model, which blends the ensemble with other models in the proportions `shares`.
        disagreement: The squared distance between `means` and the ensemble's mean.
    """

    encoding: BanditEncoding
    uncertainty: Decomposition
    hardness: Tensor
    behaviour: Decomposition | None
    means: Tensor
    disagreement: Tensor
    shares: dict[str, float]


def get_target_slots(targets: Mapping[str, Target], first: int = 1) -> dict[str, slice]:
    """Return the slots of each target's actions."""
    edges = np.cumsum([first, *(target.actions.shape[1] for target in targets.values())])
    return {name: slice(int(edges[index]), int(edges[index + 1])) for index, name in enumerate(targets)}


def average_under_target(parts: Decomposition, slots: slice, target: Target) -> Decomposition:
    """Return per-row expectations under the target's action probabilities."""
    mass = torch.tensor(target.mass)
    return Decomposition(*((part[:, slots] * mass).sum(1) for part in parts))
