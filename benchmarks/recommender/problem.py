"""A simulated log whose targets have known values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Problem:
    """`arguments` are those of `opecast.assess`. `estimate_with_peer` returns each target's estimates by method."""

    frame: pd.DataFrame
    arguments: dict[str, Any]
    truths: dict[str, float]
    estimate_with_peer: Callable[[], dict[str, dict[str, float]]]


def sample_actions(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    draws = rng.random((len(probabilities), 1))
    return (probabilities.cumsum(1) < draws).sum(1).clip(max=probabilities.shape[1] - 1)


def sample_rewards(means: np.ndarray, is_binary: bool, rng: np.random.Generator) -> np.ndarray:
    return 1.0 * (rng.random(means.shape) < means) if is_binary else means + rng.normal(size=means.shape)
