"""Choosing between an estimate that needs no assumption about the reward and a more precise one that does."""

import math

import torch
from scipy.special import ndtr
from torch import Tensor

from opecast.data.bandit.log import BanditLog
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.values import estimate_value


def compute_half_width(evidence: Evidence, log: BanditLog) -> float:
    low, high = estimate_value(evidence, log).interval
    return (high - low) / 2


def compute_contrast_p_value(evidence: Evidence, contrast: Tensor) -> float:
    """Test whether two doubly robust estimates agree, given the difference of their weights (Hausman 1978).

    A disagreement of the size of `evidence.bias_std` is one that the interval already allows for.
    """
    scores = evidence.build_scores(contrast * evidence.residuals)
    # The forecast holds where a few rows have all of the weight.
    forecast = torch.sqrt((evidence.relative_weights * contrast).square() @ evidence.noise) / len(contrast)
    error = max(scores.standard_error, float(forecast), 1e-9 * evidence.reward_std, 1e-300)
    return 2 * float(ndtr(-abs(scores.mean) / math.hypot(error, evidence.bias_std)))
